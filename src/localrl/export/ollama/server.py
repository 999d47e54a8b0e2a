"""Ollama's program and its HTTP interface."""

import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx

from localrl.errors import InputError, RunError
from localrl.export.defaults import MARK
from localrl.isolation import child, run_child

_START_SECONDS = 60
_OUR_TEMPLATES = ("$hasSystem", MARK)
"""Words of our Go templates, and of the chat templates that Ollama may show in their place."""
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class OllamaError(RunError):
    """Ollama refused a model or a request."""


class Ollama:
    """A client of a running Ollama server."""

    def __init__(self, address: str, environment: dict[str, str]) -> None:
        self.address = address
        self._environment = environment

    @property
    def version(self) -> str:
        return str(httpx.get(f"{self.address}/api/version", trust_env=False).json()["version"])

    def create(self, name: str, modelfile: Path) -> None:
        create(name, modelfile, self._environment)

    def chat(self, request: dict[str, Any]) -> dict[str, Any]:
        body = request | {"stream": False}
        try:
            response = httpx.post(f"{self.address}/api/chat", json=body, timeout=3600, trust_env=False)
            answer: dict[str, Any] = response.json()
        except (httpx.HTTPError, ValueError) as error:
            raise RunError(f"Ollama stopped answering: {error}") from None
        if "error" in answer:
            # Too little memory is this machine's fault, and not the build's.
            raise (RunError if "memory" in answer["error"] else OllamaError)(answer["error"])
        return answer

    def render(self, request: dict[str, Any]) -> str:
        answer = self.chat(request | {"_debug_render_only": True})
        if "_debug_info" not in answer:
            raise RunError(f"Ollama {self.version} cannot show its prompts. Upgrade it.")
        return str(answer["_debug_info"]["rendered_template"])


def require_registrable(name: str, own_template: str | None) -> None:
    """In the user's own Ollama, at `$OLLAMA_HOST` or the usual port. `ollama create` replaces a model unasked."""
    if not shutil.which("ollama"):
        raise InputError("Registering a model needs the ollama program, which is not on the PATH.")
    if run_child(["ollama", "list"]).returncode:
        raise InputError("No Ollama is running to register the model with. Start `ollama serve`, or set OLLAMA_HOST.")
    shown = run_child(["ollama", "show", name, "--template"])
    is_own = shown.stdout.strip() == (own_template or "").strip() != ""
    if not shown.returncode and not is_own and not any(sign in shown.stdout for sign in _OUR_TEMPLATES):
        raise InputError(
            f"Ollama has a model {name} that localrl did not make. Name another, or run `ollama rm {name}`."
        )


def users_address() -> str:
    """Of the OpenAI-compatible interface of the user's own Ollama, which takes `$OLLAMA_HOST` in several forms."""
    host = os.environ.get("OLLAMA_HOST", "").strip()
    parts = urlsplit(host if "://" in host else f"//{host}")
    name = {None: "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(parts.hostname, parts.hostname or "")
    port = f":{parts.port}" if parts.port else "" if parts.scheme else ":11434"
    return f"{parts.scheme or 'http'}://{f'[{name}]' if ':' in name else name}{port}{parts.path.rstrip('/')}/v1"


def create(name: str, modelfile: Path, environment: dict[str, str] | None = None) -> None:
    result = run_child(["ollama", "create", name, "--file", str(modelfile.absolute())], environment)
    if result.returncode:
        raise OllamaError(_ESCAPES.sub("", result.stderr).rpartition("Error:")[2].strip()[-500:])


@contextmanager
def private_ollama(scratch: Path) -> Iterator[Ollama]:
    """A server on a free loopback port, whose home is a new folder in `scratch`. It never touches the user's models."""
    from tenacity import Retrying, retry_if_result, stop_after_delay, wait_fixed

    host = f"127.0.0.1:{free_port()}"
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch.absolute()) as home, Path(home, "log").open("wb") as log:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("OLLAMA_")}
        environment |= {"HOME": home, "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
        with child(["ollama", "serve"], env=environment, stdout=log, stderr=log) as server:
            until_it_answers = Retrying(
                retry=retry_if_result(lambda status: status and server.poll() is None),
                stop=stop_after_delay(_START_SECONDS),
                wait=wait_fixed(0.1),
                retry_error_callback=lambda _: 1,
            )
            if until_it_answers(lambda: run_child(["ollama", "list"], environment).returncode):
                raise RunError(f"Ollama did not start: {Path(home, 'log').read_text(errors='replace')[-300:]}")
            yield Ollama(f"http://{host}", environment)


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])
