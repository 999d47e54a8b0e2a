"""Runs the user's agent on one task, in a process of its own: a function in a file, or any command."""

import asyncio
import inspect
import json
import os
import random
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import IO, Any, Protocol

from localrl.envs.agent.descendants import Descendants
from localrl.envs.agent.exchange import MODEL
from localrl.envs.crashes import Crash, users_code
from localrl.envs.own.remote import IMPORTED, ForkServer
from localrl.envs.protocol import EnvFailure, Unresponsive
from localrl.envs.trl_form import scalar
from localrl.errors import InputError
from localrl.isolation import child
from localrl.recipe.importing import import_callable, import_file
from localrl.records import Task, clipped, derive_seed

_PARAMETERS = ("task", "base_url", "api_key", "model")
_NO_TIME_LIMIT = 10.0**6
"""An agent's clock restarts with each reply, so its session keeps the time."""
_TAIL_BYTES = 2**20
_LONGEST_ERROR = 400


@dataclass(frozen=True)
class Exit:
    """How the agent ended."""

    result: Any = None
    is_printed: bool = False
    """Whether the result is a line of output, which may hold a score or an answer."""
    crash: str = ""
    outage: str = ""
    """A failure that no reply can have caused."""


OnExit = Callable[[Exit], None]


class Program(Protocol):
    """The user's agent."""

    def start(self, task: Task, base_url: str, key: str, on_exit: OnExit) -> Callable[[], None]:
        """Another thread calls `on_exit`. What is returned kills the agent, and all that it started."""

    def close(self) -> None: ...


class Function:
    """A function in a file. The file is imported once, and each episode gets a fork of that process."""

    def __init__(self, file: str, name: str) -> None:
        module = import_file(Path(file), "env.file")
        signature = inspect.signature(import_callable(module, name, "env.function"))
        try:
            signature.bind(**dict.fromkeys(_PARAMETERS))
        except TypeError as error:
            raise InputError(f"env.function: {name} must take ({', '.join(_PARAMETERS)}): {error}.") from None
        self._server = ForkServer(file, module.__name__, name, _NO_TIME_LIMIT, _private_variables(), [__name__])

    def start(self, task: Task, base_url: str, key: str, on_exit: OnExit) -> Callable[[], None]:
        process, descendants = self._server.fork(), Descendants()
        descendants.watch(process.pid, process.kill)
        arguments = dict(zip(_PARAMETERS, (task.row, base_url, key, MODEL), strict=True))

        def run() -> None:
            try:
                on_exit(Exit(process.apply(_call, IMPORTED, arguments, derive_seed(task.id), descendants.variables)))
            except Unresponsive:
                on_exit(Exit(crash="The agent's process ended."))
            except EnvFailure as failure:
                on_exit(Exit(outage=f"The agent met an outage: {failure}"))
            except Exception as error:
                cause = error if isinstance(error, Crash) else f"{type(error).__name__}: {error}"
                on_exit(Exit(crash=f"The agent raised {cause}"))
            finally:
                descendants.kill()
                process.close()

        threading.Thread(target=run, daemon=True).start()
        return descendants.kill

    def close(self) -> None:
        self._server.close()


class Command:
    """A program that reads its task on standard input, and prints its result as its last line."""

    def __init__(self, words: list[str]) -> None:
        if not shutil.which(words[0]):
            raise InputError(f"env.command: there is no program '{words[0]}' that can be run.")
        self._words = words

    def start(self, task: Task, base_url: str, key: str, on_exit: OnExit) -> Callable[[], None]:
        variables = {"OPENAI_BASE_URL": base_url, "OPENAI_API_BASE": base_url, "OPENAI_API_KEY": key}
        with ExitStack() as files, ExitStack() as running:
            given, output, errors = (files.enter_context(tempfile.TemporaryFile()) for _ in range(3))
            given.write(json.dumps(task.row).encode() + b"\n")
            given.seek(0)
            descendants = Descendants()
            environment = os.environ | _private_variables() | variables | descendants.variables
            try:
                process = running.enter_context(
                    child(self._words, stdin=given, stdout=output, stderr=errors, env=environment)
                )
            except OSError as error:
                raise EnvFailure(f"env.command could not be started: {error}") from None
            still_open = files.pop_all()
            descendants.watch(process.pid, running.pop_all().close)

        def run() -> None:
            with still_open:
                if not (status := process.wait()):
                    on_exit(Exit(_last_line(output), is_printed=True))
                    return
                said = clipped(_last_line(errors) or _last_line(output), _LONGEST_ERROR)
                problem = f"The agent exited with status {status}. {said}".strip()
                on_exit(Exit(outage=problem) if status == os.EX_TEMPFAIL else Exit(crash=problem))

        threading.Thread(target=run, daemon=True).start()
        return descendants.kill

    def close(self) -> None:
        return


def _private_variables() -> dict[str, str]:
    """A proxy would be handed the prompts, and the OpenAI Agents SDK uploads a trace of each run by default."""
    direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
    tracing = "OPENAI_AGENTS_DISABLE_TRACING"
    variables = dict.fromkeys(("no_proxy", "NO_PROXY"), direct) if direct != "*,127.0.0.1" else {}
    return variables | {tracing: os.environ.get(tracing, "1")}


def _call(function: Callable[..., Any], arguments: dict[str, Any], seed: int, variables: dict[str, str]) -> Any:
    """In the episode's process. A result of no usable type comes back as a description in a list.

    A bool and a named score stay as they are, since neither can be taken for an answer.
    """
    os.environ.update(variables)
    random.seed(seed)
    with users_code(), ExitStack() as stack:
        stack.callback(sys.stdout.flush)  # The process is killed as soon as its result is known.
        result = function(**arguments)
        result = scalar(asyncio.run(result) if inspect.iscoroutine(result) else result)
    if isinstance(result, str):
        return result.encode(errors="replace").decode()
    if isinstance(result, dict) and result.keys() == {"score"} and isinstance(score := scalar(result["score"]), Real):
        return {"score": float(score)}
    if isinstance(result, bool):
        return result
    return float(result) if isinstance(result, Real) else None if result is None else [f"{result!r:.80}"]


def _last_line(file: IO[bytes]) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
    return file.read().decode(errors="replace").strip().rpartition("\n")[2].strip()
