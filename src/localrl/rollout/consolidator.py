"""Lets a model edit experience after a batch."""

from collections.abc import Sequence

from localrl import console
from localrl.harness.edits import Review
from localrl.harness.experience import Experience
from localrl.recipe.harness import ConsolidatorSettings
from localrl.records import Episode, derive_seed
from localrl.rollout.requests import Agent, CompletionError, CompletionRequest, shrink_to_fit
from localrl.rollout.scheduler import run_requests
from localrl.rollout.spec import EpisodeSpec

_WARN_EVERY = 10


class Consolidator:
    """Shows a model a batch of episodes, and applies the edits to experience that it proposes."""

    def __init__(self, spec: EpisodeSpec, settings: ConsolidatorSettings) -> None:
        self.last: dict[str, int | str] = {}
        """Of the latest batch: the number of `edits`, and why they were `refused` if so."""
        self._spec = spec
        self._settings = settings
        self._refusals = 0

    def edit(self, agent: Agent, experience: Experience, batch: Sequence[Episode]) -> Experience:
        """Whatever goes wrong with the completion, the store stays as it was."""
        self.last = {"edits": 0}
        review = Review.of(experience, batch, self._spec.env.perceive, self._settings)
        try:
            if review.episodes:
                experience, self.last["edits"] = review.apply(self._edits(agent, review), self._spec.harness.capacity)
        except ValueError as problem:
            self.last["refused"], self._refusals = str(problem), self._refusals + 1
            if self._refusals % _WARN_EVERY == 1:
                console.warn(f"No edit of the consolidator's was applied ({self._refusals} times so far): {problem}")
        return experience

    def _edits(self, agent: Agent, review: Review) -> str:
        seed, episode = derive_seed("consolidator", review.experience.generation), review.episodes[0][1]

        def requests(chars: int) -> list[CompletionRequest]:
            limit = self._settings.max_tokens
            return [CompletionRequest(review.question(chars), (), seed, episode, role="consolidator", max_tokens=limit)]

        ((completion,),) = run_requests(agent, [shrink_to_fit(requests, self._settings.max_chars)], 1)
        if isinstance(completion, CompletionError):
            too_long = "the question is too long for it. Lower its episodes, entries or max_tokens."
            raise ValueError(completion.error or too_long)
        if completion.cut_off:
            raise ValueError("its completion was cut off. Raise its max_tokens.")
        return str(completion.message["content"])
