"""Plays training tasks through the server, which logs them as it would any client's."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from localrl import console
from localrl.errors import RunError
from localrl.files import staged
from localrl.records import Task, derive_seed
from localrl.rollout.agents.expert import ExpertAgent
from localrl.rollout.engine import RolloutEngine
from localrl.rollout.requests import Completion, CompletionError, CompletionRequest
from localrl.rollout.runner import EpisodeJob
from localrl.rollout.spec import EpisodeSpec
from localrl.serve.env_client import EnvClient
from localrl.serve.log import Log
from localrl.serve.requests import Feedback, Request, checked
from localrl.serve.responses import completion
from localrl.serve.service import Service

BATCH = 64


def batches(folder: Path, tasks: int) -> list[Path]:
    return [folder / f"batch-{number + 1:04d}" for number in range(-(-tasks // BATCH))]


def gather(
    service: Service, engine: RolloutEngine, tasks: Sequence[Task], temperature: float, seed: int, folder: Path
) -> None:
    """Each task starts at the lowest tier and climbs until it is won, which shows the router the tier that it needs."""

    def complete(body: dict[str, Any]) -> dict[str, Any]:
        return completion(service.reply(checked(Request, body)))

    with console.progress("Gathering", len(tasks)) as advance:
        for number, path in enumerate(batches(folder, len(tasks))):
            batch = list(enumerate(tasks[number * BATCH : (number + 1) * BATCH], number * BATCH))
            jobs = [EpisodeJob(task, derive_seed(seed, index)) for index, task in batch]
            if not path.is_dir():
                with staged(path) as scratch:
                    service.log = Log(scratch, service.redact.keys_only)  # A task must be learned as it is.
                    for member in service.router.models:
                        client = EnvClient(complete, f"tier{member.tier}", model=member.name, temperature=temperature)
                        jobs = _play(service, client, engine, jobs)
            advance(len(batch), "")


def _play(service: Service, client: EnvClient, engine: RolloutEngine, jobs: list[EpisodeJob]) -> list[EpisodeJob]:
    """Returns those that were not won."""
    episodes = client.play(engine, jobs)
    if episodes and all(episode.failed for episode in episodes):
        raise RunError(f"No task could be played through the server. The first: {episodes[0].error}")
    for episode in episodes:
        if last := client.last_ids.get(id(episode)):  # Also one that broke off, or its start would be learned.
            service.take(Feedback(id=last, score=float(episode.won), comment=f"{episode.task.id}: {episode.ending}"))
    return [job for job, episode in zip(jobs, episodes, strict=True) if not episode.won]


class ServedExpert:
    """A scripted expert as a model of the pool. It keeps no state, so it plays the episode again up to each turn."""

    def __init__(self, spec: EpisodeSpec) -> None:
        self._spec = spec

    def reply(self, requests: Sequence[CompletionRequest]) -> list[Completion | CompletionError]:
        return [self._reply(request) for request in requests]

    def _reply(self, request: CompletionRequest) -> Completion | CompletionError:
        turns, expert = request.episode.turns, ExpertAgent(self._spec)
        again = replace(request.episode, turns=[], max_steps=self._spec.env.max_steps)
        seed = derive_seed(again.opening)
        for turn in turns:
            expert.reply([CompletionRequest([], (), seed, again, turn.shown)])
            again.turns.append(turn)
        return expert.reply([CompletionRequest([], (), seed, again, request.shown)])[0]
