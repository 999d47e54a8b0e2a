"""Gives a task several episodes: retries from a summary, and a verifier's pick of the best.

Neither looks at what hidden tests said, which an agent at work would not know.
"""

from collections.abc import Callable, Sequence

from localrl.harness.context import summary_question
from localrl.harness.experience import Experience
from localrl.harness.transcript import plain
from localrl.recipe.harness import AttemptSettings
from localrl.records import Episode, derive_seed
from localrl.rollout.engine import RolloutEngine
from localrl.rollout.requests import Agent, Completion, CompletionRequest, Requesting, cost_of, outages, shrink_to_fit
from localrl.rollout.runner import EpisodeJob
from localrl.rollout.scheduler import run_requests
from localrl.rollout.search.verification import Verification
from localrl.rollout.spec import EpisodeSpec


def attempt(
    engine: RolloutEngine,
    jobs: Sequence[EpisodeJob],
    agent: Agent,
    experience: Experience,
    on_end: Callable[[Episode], None],
) -> list[Episode]:
    """For each job the episode that counts, with the cost of the others. The first is what it would be without them."""
    spec, settings = engine.spec, engine.spec.harness.attempts
    if settings is None:
        return list(map(_failed_if_outage, engine.play(jobs, agent, experience, on_end)))
    count, counted = settings.best_of, list[Episode]()
    for start in range(0, len(jobs), spec.agent.parallel):
        some = jobs[start : start + spec.agent.parallel]
        seeded = [job._replace(seed=derive_seed(job.seed, n) if n else job.seed) for job in some for n in range(count)]
        tries = _with_retries(engine, seeded, agent, experience, settings)
        picks = [_best(tries[count * i : count * (i + 1)], spec, job.seed) for i, job in enumerate(some)]
        for episode in run_requests(engine.with_verifier(agent) if count > 1 else agent, picks, spec.agent.parallel):
            counted.append(_failed_if_outage(episode))
            on_end(episode)
    return counted


def _failed_if_outage(episode: Episode) -> Episode:
    """With some of its candidates or verdicts missing, it was not played under the harness that is being scored."""
    if (count := episode.extra.get("outages")) and episode.is_counted:
        episode.ending, episode.error = "failed", f"{count} requests for a candidate, a verdict or a summary failed."
    return episode


def _with_retries(
    engine: RolloutEngine, jobs: list[EpisodeJob], agent: Agent, experience: Experience, settings: AttemptSettings
) -> list[Episode]:
    """Only a win that the environment announced ends the retries. So does cheating, which gets no second try."""
    episodes, spec = engine.play(jobs, agent, experience), engine.spec
    for retry in range(settings.retries):
        again = [index for index, episode in enumerate(episodes) if episode.is_counted and not episode.told_won]
        seeds = [derive_seed(jobs[index].seed, "retry", retry) for index in again]
        routines = [_summary(episodes[index], spec, settings, seed) for index, seed in zip(again, seeds, strict=True)]
        summaries = zip(again, seeds, run_requests(agent, routines, spec.agent.parallel), strict=True)
        retries = [EpisodeJob(jobs[index].task, seed, {"last try": summary}) for index, seed, summary in summaries]
        for index, episode in zip(again, engine.play(retries, agent, experience), strict=True):
            _charge(episode, episodes[index])
            episodes[index] = episode
    return episodes


def _summary(episode: Episode, spec: EpisodeSpec, settings: AttemptSettings, seed: int) -> Requesting[str]:
    def requests(chars: int) -> list[CompletionRequest]:
        question = summary_question(episode, spec.task_instructions(episode), chars)
        return [CompletionRequest(question, (), seed, episode, max_tokens=settings.summary_tokens)]

    (completion,) = completions = yield from shrink_to_fit(requests, settings.max_chars)
    episode.spend(tokens=cost_of(completions), outages=outages(completions))
    return plain(completion.message["content"].strip()) if isinstance(completion, Completion) else ""


def _best(tries: list[Episode], spec: EpisodeSpec, seed: int) -> Requesting[Episode]:
    """Tries that did and saw the same are one candidate. One that cheats decides the task."""
    distinct: dict[str, Episode] = {}
    deciding = [episode for episode in tries if episode.flagged] or [episode for episode in tries if episode.failed]
    for episode in deciding[:1] or tries:
        distinct.setdefault(repr([(turn.action, turn.observation) for turn in episode.turns]), episode)
    best = (candidates := list(distinct.values()))[0]
    if len(candidates) > 1:
        choice = yield from Verification(best, {}, spec, derive_seed(seed, "best")).choose(candidates)
        best = candidates[choice.chosen]
    for other in tries:
        if other is not best:
            _charge(best, other)
    return best


def _charge(episode: Episode, other: Episode) -> None:
    episode.spend(**other.extra)
    episode.spend(tokens=other.token_count, episodes=1)
