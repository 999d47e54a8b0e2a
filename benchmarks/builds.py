"""Scores a run's adapter and its exports on the same 300 tasks, through real Ollama and llama-server.

    python benchmarks/builds.py runs/quickstart

Both programs must be on the PATH. Each score is kept in RUN/served, so that it resumes.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx

import localrl
from localrl.evaluation.intervals import paired_difference
from localrl.export.ollama.server import free_port, private_ollama

TASKS = ["eval.tasks={seen: 144, unseen: 156}", "eval.temperature=0"]
Scores = dict[str, Any]


@contextmanager
def llama_server(gguf: Path, *options: str) -> Iterator[str]:
    port = free_port()
    command = ["llama-server", "--model", str(gguf), "--host", "127.0.0.1", "--port", str(port), *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                assert server.poll() is None, "llama-server did not start"
                with suppress(httpx.TransportError):
                    if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def in_llama_server(run: Path, gguf: Path) -> Scores:
    with llama_server(gguf, "--ctx-size", "4096") as address:
        return localrl.evaluate(address, [*TASKS, "agent.parallel=4"], recipe=run)


def in_ollama(run: Path) -> Scores:
    with private_ollama(run / "served") as ollama:
        ollama.create("agent", run / "export/ollama/Modelfile")
        return localrl.evaluate(f"{ollama.address}/v1", [*TASKS, "agent.parallel=1"], recipe=run)


def main(run: Path) -> None:
    builds = localrl.export_model(run, ["export.to=q8_0,q4_k_m,fp8,ollama", "export.play=0"])["builds"]
    for build in builds:
        figures = f"KL {build['kl']:.2g} (the base's {build['kl_base']:.3g}), top-1 {build['top1']:.1%}"
        print(f"{build['name']}: {build['bytes'] / 1e6:.0f} MB, {figures}, merge base {build['merge_base']}")
    q8, q4 = (run / "export" / build["path"] for build in builds[:2])
    players: dict[str, Callable[[], Scores]] = {
        "adapter": partial(localrl.evaluate, run, [*TASKS, "eval.models=[grpo]"]),
        "q8_0 in Ollama": partial(in_ollama, run),
        "q8_0 in llama-server": partial(in_llama_server, run, q8),
        "q4_k_m in llama.cpp": partial(localrl.evaluate, q4, TASKS, recipe=run),
        "fp8 in transformers": partial(localrl.evaluate, run / "export/fp8", TASKS),
    }
    (run / "served").mkdir(exist_ok=True)
    trained: list[int] = []
    for name, score in players.items():
        path = run / "served" / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(score()))
        (figures_by_split,) = (model["splits"] for model in json.loads(path.read_text()).values())
        wins = [int(outcome) for split in figures_by_split.values() for outcome in split["outcomes"]]
        trained = trained or wins
        splits = ", ".join(f"{split} {figures['success']:.1%}" for split, figures in figures_by_split.items())
        gap = "{:+.1%} ({:+.1%} to {:+.1%})".format(*paired_difference(wins, trained))
        changed = sum(mine != its for mine, its in zip(wins, trained, strict=True))
        print(f"{name}: {sum(wins) / len(wins):.1%} of {len(wins)} ({splits}), {gap}, {changed} changed", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
