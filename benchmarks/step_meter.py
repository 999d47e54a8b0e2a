"""Measures one GRPO step in the same way, whichever trainer takes it."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from localrl.models.devices import now
from localrl.records import Episode, Tokens
from localrl.rollout.runner import EpisodeRunner


class Meter:
    """Measures the time and the work of each phase of a step."""

    def __init__(self, model: Any) -> None:
        """Tokens are counted where they are embedded, so padding counts, and a recomputed layer does not."""
        self.seconds: dict[str, float] = {}
        self.tokens: Counter[str] = Counter()
        self._phase = "warm-up"
        self._in_env: list[tuple[float, float]] = []
        model.get_input_embeddings().register_forward_pre_hook(
            lambda _, ids: self.tokens.update({self._phase: ids[0].numel()})
        )
        resume = EpisodeRunner.resume

        def timed(runner: EpisodeRunner, reply: Any) -> None:
            started = time.perf_counter()
            resume(runner, reply)
            self._in_env.append((started, time.perf_counter()))

        EpisodeRunner.resume = timed  # type: ignore[method-assign,assignment]

    def start(self) -> None:
        """Loading is no part of a step, in time or in peak memory."""
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        before, self._phase, started = self._phase, name, now()
        yield
        self._phase, self.seconds[name] = before, now() - started

    def result(self, episodes: list[Episode], total: float) -> dict[str, Any]:
        """The environment's time is that in which any game was running. It may overlap with sampling."""
        in_env, until = 0.0, 0.0
        for start, end in sorted(self._in_env):
            in_env, until = in_env + max(end - max(start, until), 0), max(until, end)
        rollout = self.seconds["rollout"]
        return {
            "seconds": {
                "step": total,
                "rollout": rollout - in_env,
                "environment": in_env,
                "update": total - rollout,
            },
            "tokens": {
                "rollout": self.tokens["rollout"],
                "update": self.tokens["update"],
                "least": 2 * distinct(episodes),
            },
            "turns": sum(len(episode.turns) for episode in episodes) / len(episodes),
            "peak_gib": _peak() / 2**30,
        }


def sequences(turns: Iterable[Tokens]) -> Iterator[list[int]]:
    """Each turn's prompt and reply."""
    ids: list[int] = []
    for turn in turns:
        ids = ids[: turn.kept] + turn.added + turn.reply
        yield ids


def distinct(episodes: list[Episode]) -> int:
    """The distinct prefixes that predict a token. Each must be computed once to sample, and once to train."""
    nodes: dict[tuple[int, int], int] = {}
    for ids in (ids for episode in episodes for ids in sequences(episode.tokens())):
        node = -1
        for token in ids[:-1]:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def _peak() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
