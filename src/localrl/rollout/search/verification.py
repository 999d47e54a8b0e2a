"""Samples several completions for one request, and lets a verifier pick the one that is played. After Mid-Harness."""

import json
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any

from localrl.chat.actions import InvalidAction, WithheldAction
from localrl.harness.verifier import tournament
from localrl.harness.verifier.questions import Form, Question, Scores
from localrl.recipe.harness import VerifySettings
from localrl.records import ACT, FINAL, HARNESS_PARAMETERS, Action, Choice, Duel, Episode, clipped, derive_seed
from localrl.rollout.requests import (
    Completion,
    CompletionError,
    CompletionRequest,
    Completions,
    Requesting,
    cost_of,
    outages,
    shrink_to_fit,
)
from localrl.rollout.spec import EpisodeSpec

_LONGEST_PROBLEM = 200


def verified(
    request: CompletionRequest, spec: EpisodeSpec
) -> Requesting[tuple[Completion | CompletionError, Choice | None]]:
    """The loop's `Selector`. The first candidate is the ordinary reply, and is played unless another beats it."""
    settings = spec.harness.verify
    if settings is None or settings.candidates == 1:
        return (yield [request])[0], None
    others = [
        replace(request, seed=derive_seed(request.seed, "candidate", number), temperature=settings.temperature)
        for number in range(1, settings.candidates)
    ]
    completions = yield [request] if settings.only_irreversible else [request, *others]
    if isinstance(usual := completions[0], CompletionError):
        return usual, None
    if settings.only_irreversible:
        if _is_harmless(usual, spec, settings):
            return usual, None
        completions += yield others

    request.episode.spend(outages=outages(completions))
    replies = [completion for completion in completions if isinstance(completion, Completion)]
    distinct: dict[str, tuple[Action, Completion]] = {}
    for reply in replies:
        if action := _action_in(reply, spec):
            distinct.setdefault(_identity(action), (action, reply))
    actions = [action for action, _ in distinct.values()]
    choice = yield from Verification(request.episode, request.shown, spec, request.seed).choose(actions)
    played = list(distinct.values())[choice.chosen][1] if distinct else usual
    rejected = (reply for reply in replies if reply is not played)
    request.episode.spend(tokens=sum(len(reply.tokens.reply) if reply.tokens else reply.billed for reply in rejected))
    return played, replace(choice, candidates=actions)


class Verification:
    """A verifier's choice among candidate actions or episodes. Its cost is charged to the episode."""

    def __init__(self, episode: Episode, shown: dict[str, str], spec: EpisodeSpec, seed: int) -> None:
        assert spec.harness.verify
        self._episode = episode
        self._shown = shown
        self._settings = spec.harness.verify
        self._instructions = spec.task_instructions(episode)
        self._seed = seed
        self._choice = Choice()
        self._completions: Completions = []

    def choose(self, candidates: Sequence[Action] | Sequence[Episode]) -> Requesting[Choice]:
        """They are shown in a seeded random order, as verifiers favour a position."""
        choice, method, count = self._choice, self._settings.method, len(candidates)
        if count < 2:
            return choice
        order = Random(derive_seed(self._seed, "order")).sample(range(count), count)
        if method == "listwise":
            ((scores, _),) = yield from self._judge("list", candidates, [order])
            values = [scores[order.index(index)] if scores else 0.0 for index in range(count)]
        elif method == "pointwise":
            verdicts = yield from self._judge("point", candidates, [[index] for index in range(count)])
            # An unscored usual reply has not been shown to be worse than any other.
            values = [scores[0] if scores else -1.0 for scores, _ in verdicts] if verdicts[0][0] else [0.0]
        else:
            pairs = tournament.all_pairs(order) if method == "pairs" else tournament.ring(order)
            yield from self._duel(candidates, pairs)
            if method == "pivots":
                pivots = tournament.ranked(tournament.win_rates(count, choice.duels))[: self._settings.pivots]
                yield from self._duel(candidates, tournament.against_pivots(order, pivots, choice.duels))
            values = tournament.win_rates(count, choice.duels)
        choice.chosen = tournament.ranked(values)[0]
        self._episode.spend(tokens=cost_of(self._completions), verifier_calls=choice.calls)
        self._episode.spend(unreadable=choice.unreadable, outages=outages(self._completions))
        return choice

    def question(self, form: Form, candidates: Sequence[Any], indexes: Sequence[int], chars: int) -> CompletionRequest:
        settings = self._settings
        question = Question(form, settings.reasoning, [candidates[index] for index in indexes])
        return CompletionRequest(
            question.messages(self._episode, self._shown, self._instructions, chars),
            (),
            derive_seed(self._seed, "verdict", *indexes),
            self._episode,
            role="verifier",
            temperature=0.0,
            max_tokens=settings.max_tokens if settings.reasoning else 1,
            question=question,
        )

    def _duel(self, candidates: Sequence[Any], pairs: list[tournament.Pair]) -> Requesting[None]:
        verdicts = (yield from self._judge("duel", candidates, pairs)) if pairs else []
        for (first, second), (scores, text) in zip(pairs, verdicts, strict=True):
            self._choice.duels.append(Duel(first, second, (scores[0], scores[1]) if scores else None, text))

    def _judge(
        self, form: Form, candidates: Sequence[Any], showings: Sequence[Sequence[int]]
    ) -> Requesting[list[tuple[Scores | None, str]]]:
        """A verdict that is cut off may have been about to say something else."""
        settings = self._settings
        completions = yield from shrink_to_fit(
            lambda chars: [self.question(form, candidates, indexes, chars) for indexes in showings], settings.max_chars
        )
        verdicts: list[tuple[Scores | None, str]] = []
        for indexes, completion in zip(showings, completions, strict=True):
            if isinstance(completion, CompletionError):
                verdicts.append((None, completion.error or "The question is too long for the verifier."))
                continue
            text = completion.message["content"]
            question = Question(form, settings.reasoning, [candidates[index] for index in indexes])
            verdicts.append((None if completion.cut_off and settings.reasoning else question.read(text), text))
        unread = [text for scores, text in verdicts if scores is None]
        self._completions += completions
        self._choice.calls += len(completions)
        self._choice.unreadable += len(unread)
        self._choice.problem = self._choice.problem or clipped(next(iter(unread), ""), _LONGEST_PROBLEM)
        return verdicts


def _action_in(reply: Completion, spec: EpisodeSpec) -> Action | None:
    try:
        return None if reply.cut_off else spec.actions.read_all(reply.message)[0]
    except (InvalidAction, WithheldAction):
        return None


def _is_harmless(reply: Completion, spec: EpisodeSpec, settings: VerifySettings) -> bool:
    """A reply with no action only loses a step."""
    action = _action_in(reply, spec)
    harmless = {name.lower() for name in (*spec.harness_actions, *spec.env.reversible, *settings.reversible)}
    return action is None or (action.name != FINAL and action.verb in harmless)


def _identity(action: Action) -> str:
    """Case and spacing mean nothing in a text command. In a tool's arguments they may."""
    if action.name in (ACT, *HARNESS_PARAMETERS):
        return " ".join(action.text.lower().rstrip(".").split())
    return json.dumps([action.name, action.argument if action.name == FINAL else action.arguments], sort_keys=True)
