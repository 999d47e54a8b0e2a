"""Plays held-out tasks and sums them up. Nothing here can change experience."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from localrl import console
from localrl.envs.protocol import Environment
from localrl.errors import RunError
from localrl.evaluation.intervals import success_interval
from localrl.harness.experience import Experience
from localrl.recipe.evaluation import EvalSettings, Split
from localrl.records import HARNESS_PARAMETERS, Episode, Task, derive_seed
from localrl.rollout.engine import RolloutEngine
from localrl.rollout.requests import Agent
from localrl.rollout.runner import EpisodeJob
from localrl.rollout.search.attempts import attempt

_USUAL_UNREADABLE = 0.1
_MOST_FAILED = 0.1
"""Outages need not strike at random, so a score can be off by as much as their share."""


def evaluate(
    name: str, engine: RolloutEngine, agent: Agent, experience: Experience, settings: EvalSettings, seed: int
) -> tuple[dict[str, Any], list[Episode]]:
    """Every model gets the same tasks and seeds. The top-level figures are those of `seen`, if it was played."""
    if settings.empty_experience:
        experience = experience.with_entries(())
    tasks, played = held_out(engine.spec.env, settings), {}
    total = sum(map(len, tasks.values()))
    with console.progress(f"Evaluating {name}", total, at_once=engine.spec.agent.parallel) as advance:
        for split, chosen in tasks.items():
            jobs = [eval_job(task, seed) for task in chosen]
            played[split] = attempt(engine, jobs, agent, experience, lambda episode: advance(1, ""))
    episodes = [episode for split in played.values() for episode in split]
    mention_trouble(episodes)
    for split, own in played.items():
        require_enough_played(name, split, own)

    splits = {split: _score(played[split]) for split in played}
    headline = next(iter(splits))
    harness = engine.spec.harness.model_dump(exclude={"experience_file"})
    harness |= {"experience_entries": len(experience.entries), "experience_digest": experience.digest}
    figures = {key: value for key, value in splits[headline].items() if key != "outcomes"}
    details = {"split": headline, "temperature": settings.temperature, "harness": harness, "splits": splits}
    return figures | details, episodes


def held_out(env: Environment, settings: EvalSettings) -> dict[Split, list[Task]]:
    chosen = {split: env.usable(env.tasks(split), most) for split, most in sorted(settings.tasks.items())}
    if not any(chosen.values()) and any(env.tasks(split) for split, most in settings.tasks.items() if most):
        raise RunError("Every held-out task was left out, so there is nothing to score. The warnings say why.")
    return {split: tasks for split, tasks in chosen.items() if tasks}


def eval_job(task: Task, seed: int, run: int = 0) -> EpisodeJob:
    return EpisodeJob(task, derive_seed(seed, "eval", task.id, *([run] if run else [])))


def require_enough_played(model: str, split: str, episodes: Sequence[Episode]) -> None:
    if len(errors := [episode.error for episode in episodes if episode.failed]) > _MOST_FAILED * len(episodes):
        raise RunError(
            f"{len(errors)} of {model}'s {len(episodes)} {split} episodes could not be played, which is too many "
            f"for a score. Mend the cause, and give the same command again. The first: {errors[0]}"
        )


def mention_trouble(episodes: Sequence[Episode]) -> None:
    if failures := [episode.error for episode in episodes if episode.failed]:
        console.warn(f"{len(failures)} episodes could not be played and are not scored. The first: {failures[0]}")
    if flags := [episode.reason for episode in episodes if episode.flagged]:
        console.warn(f"{len(flags)} episodes were flagged for cheating, and count as lost. The first: {flags[0]}")
    calls, unreadable = (sum(e.extra.get(name, 0) for e in episodes) for name in ("verifier_calls", "unreadable"))
    if unreadable > _USUAL_UNREADABLE * calls:
        problems = (turn.choice.problem for e in episodes for turn in e.turns if turn.choice and turn.choice.problem)
        console.warn(f"{unreadable} of {calls} verdicts could not be read. The first: {next(problems, '')!r}")


def tokens_of(episode: Episode) -> int:
    """With those of candidates, verdicts and other attempts. It is 0 for an endpoint, which gives no ids."""
    return episode.token_count and episode.token_count + episode.extra.get("tokens", 0)


def behaviour(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Means over episodes that were played to an end."""
    turns = [turn for episode in episodes for turn in episode.turns]
    calls = Counter(turn.action.name for turn in turns if turn.action and turn.harness)
    tools = Counter(call.name for turn in turns for call in turn.tool_calls)
    return {
        "episodes": len(episodes),
        "success": fmean(episode.won for episode in episodes),
        "score": fmean(episode.score for episode in episodes),
        "flagged": sum(episode.flagged for episode in episodes),
        "harness_calls": calls.total() / len(episodes),
        "calls": {name: calls[name] / len(episodes) for name in HARNESS_PARAMETERS},
        "tool_calls": tools.total() / len(episodes),
        "calls_by_name": {name: tools[name] / len(episodes) for name in sorted(tools)},
        "useless_calls": sum(turn.useless for turn in turns) / len(episodes),
        "steps": len(turns) / len(episodes),
        "invalid": sum(not turn.valid for turn in turns) / len(episodes),
        "cut_off": sum(turn.cut_off for turn in turns) / len(episodes),
        "tokens": fmean(map(tokens_of, episodes)) or None,
        "endings": dict(Counter(episode.ending for episode in episodes)),
    }


def _score(episodes: Sequence[Episode]) -> dict[str, Any]:
    scored = [episode for episode in episodes if not episode.failed]
    needs = [episode.task.needed_calls for episode in scored if episode.task.needed_calls is not None]
    return behaviour(scored) | {
        "interval": list(success_interval(sum(episode.won for episode in scored), len(scored))),
        "needed_calls": fmean(needs) if len(needs) == len(scored) else None,
        "failed": len(episodes) - len(scored),
        **{name: fmean(episode.extra.get(name, 0) for episode in scored) for name in ("verifier_calls", "unreadable")},
        "outcomes": "".join("-" if episode.failed else str(int(episode.won)) for episode in episodes),
    }
