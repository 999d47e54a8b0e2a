"""Measures `localrl serve`, in a process of its own and through the official client.

python benchmarks/serving.py latency        # against an endpoint that answers at once
python benchmarks/serving.py play RUN       # a finished run's seen tasks, beside its evaluation
"""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import openai

from localrl.evaluation.intervals import success_interval
from localrl.evaluation.scores import eval_job, held_out
from localrl.recipe.evaluation import EvalSettings
from localrl.recipe.loading import load_recipe
from localrl.runs.folder import RunFolder
from localrl.runtime.loading import Runtime
from localrl.serve.env_client import EnvClient

CALLS, WARM_UP = 300, 20
ANSWER = {"role": "assistant", "content": "Done."}


@contextmanager
def started(*arguments: str) -> Iterator[openai.OpenAI]:
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            address = next(found[1] for line in process.stderr if (found := re.match(r"Serving .*at (\S+)", line)))
            yield openai.OpenAI(base_url=address, api_key="none", max_retries=0)
        finally:
            process.kill()


def serving(*arguments: str) -> Any:
    return started("-m", "localrl.cli", "serve", *arguments, "--port", "0")


async def upstream() -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while not reader.at_eof():
            try:
                head = await reader.readuntil(b"\r\n\r\n")
            except asyncio.IncompleteReadError:
                return
            length = re.search(rb"(?i)content-length: (\d+)", head)
            streams = json.loads(await reader.readexactly(int(length[1] if length else 0))).get("stream")
            body = json.dumps({"choices": [{"delta" if streams else "message": ANSWER, "finish_reason": "stop"}]})
            kind = "text/event-stream" if streams else "application/json"
            body = f"data: {body}\n\ndata: [DONE]\n\n" if streams else body
            writer.write(
                f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )

    server = await asyncio.start_server(answer, "127.0.0.1", 0)
    print(f"Serving at http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", file=sys.stderr, flush=True)
    await server.serve_forever()


def timed(client: openai.OpenAI, turns: int, stream: bool) -> str:
    """Each call goes on from the one before, in conversations of `turns` replies, with 1,000 characters a message."""
    times, messages = list[float](), list[Any]()
    for number in range(WARM_UP + CALLS):
        messages = [*(messages if number % turns else ()), {"role": "user", "content": f"{number:09d} " * 100}]
        started = time.perf_counter()
        # The client's own method spends longer on checking a long history than the server does on it.
        send = partial(client.post, "/chat/completions", body={"model": "m", "messages": messages, "stream": stream})
        send(cast_to=bytes)
        times.append(1000 * (time.perf_counter() - started))
        messages.append(ANSWER)
    return f"{median(times[WARM_UP:]):.1f} ({quantiles(times[WARM_UP:], n=20)[-1]:.1f})"


def latency() -> None:
    cases = [(1, False), (1, True), (50, False)]
    print("Milliseconds, median (95th percentile): one turn | one turn, streamed | 50 turns")
    with started(__file__, "upstream") as direct, tempfile.TemporaryDirectory() as folder:
        print("direct:", " | ".join(timed(direct, *case) for case in cases))
        for name, options in (("served", []), ("--log", ["--log", folder]), ("--workspace", ["--workspace", folder])):
            with serving(f"{direct.base_url}#m", *options) as client:
                print(f"{name}:", " | ".join(timed(client, *case) for case in cases))


def play(run: RunFolder) -> None:
    recipe, scored = load_recipe(run.recipe), run.summary().eval[run.trained_stages()[-1]]
    with Runtime(recipe) as runtime, serving(str(run.path)) as client:
        tasks = held_out(runtime.engine.spec.env, recipe.eval or EvalSettings())["seen"]
        jobs = [eval_job(task, recipe.seed) for task in tasks]

        def complete(body: dict[str, Any]) -> dict[str, Any]:
            return dict(client.chat.completions.create(model="localrl", **body).model_dump())

        episodes = EnvClient(complete, "benchmark").play(runtime.engine.one_at_a_time(), jobs)
    wins, calls = sum(e.won for e in episodes), sum(e.extra.get("served_calls", 0) for e in episodes)
    for name, success, (low, high), mean in (
        ("eval", scored["success"], scored["interval"], scored["harness_calls"]),
        ("served", wins / len(jobs), success_interval(wins, len(jobs)), calls / len(jobs)),
    ):
        print(f"{name}: {success:.1%} ({low:.1%} to {high:.1%}) of {len(jobs)}, with {mean:.2f} harness calls")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["upstream"]:
            asyncio.run(upstream())
        case ["latency"]:
            latency()
        case ["play", path]:
            play(RunFolder(Path(path)))
        case _:
            sys.exit(__doc__)
