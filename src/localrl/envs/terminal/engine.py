"""Podman or Docker, through the command line that they share."""

import json
import os
import platform
import secrets
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

from localrl import console
from localrl.envs.protocol import EnvFailure
from localrl.envs.terminal.jobs import ImageSource
from localrl.errors import InputError
from localrl.files import fingerprint

_LABEL = "localrl.episode"
_SECONDS = 300.0
_SAID = 400
_PROXIES = ("http_proxy", "https_proxy", "ftp_proxy")
"""Podman hands these variables to builds and containers, unless it is told not to."""


class Engine:
    """The first container engine that works here. It removes the containers that a killed run has left."""

    def __init__(self, allow_network: bool = False) -> None:
        logins = [name for name, value in os.environ.items() if name.lower() in _PROXIES and "@" in value]
        self._shares_proxy = allow_network or not logins
        self._prefix = f"localrl-{fingerprint(platform.node(), Path('/proc/self/ns/pid').readlink())[:8]}-"
        problems = []
        for self.program in filter(shutil.which, ("podman", "docker")):
            try:
                names = self.containers()
            except EnvFailure as failure:
                problems.append(f" {failure}")
                continue
            for name in names:
                owner = name.removeprefix(self._prefix).partition("-")[0]
                if name.startswith(self._prefix) and owner.isdigit() and not psutil.pid_exists(int(owner)):
                    self.remove(name)
            if self.program == "podman" and not self._shares_proxy:
                console.warn(
                    f"{logins[0]} holds a login, so tasks' builds and tests get no proxy. "
                    "To give it to them, set env.allow_network=true."
                )
            return
        raise InputError(
            "A task with a Dockerfile or a docker_image runs in a container, and no container engine works here. "
            f"Install Podman (apt install podman) or Docker.{''.join(problems)}"
        )

    def containers(self) -> list[str]:
        """The names of localrl's containers, whichever run started them."""
        return self.call("ps", "--all", "--filter", f"label={_LABEL}", "--format", "{{.Names}}").split()

    def image(self, source: ImageSource) -> dict[str, Any]:
        """Builds or pulls an image, and returns the engine's description of it."""
        name = source.name
        if source.context:
            name = f"localhost/localrl-task:{fingerprint(str(source.context.resolve()))}"
            options = []
            if self.program == "podman":  # Its own format ignores SHELL.
                options = ["--format", "docker", f"--http-proxy={str(self._shares_proxy).lower()}"]
            file, context = str((source.context / "Dockerfile").resolve()), str(source.context.resolve())
            self.call("build", *options, "--force-rm", "--tag", name, "--file", file, context, seconds=source.seconds)
        else:
            with suppress(EnvFailure):
                return self._inspect(name)
            self.call("pull", "--", name := qualified(name), seconds=source.seconds)
        return self._inspect(name)

    def run_command(self, image: str, options: Sequence[str], network: bool) -> tuple[str, list[str]]:
        """A new container's name, and the arguments that run bash in it. It is removed when bash ends."""
        name = f"{self._prefix}{os.getpid()}-{secrets.token_hex(6)}"
        arguments = ["run", "--rm", "--interactive", "--name", name, "--label", _LABEL, "--pull", "never"]
        arguments += ["--log-driver", "none", "--init=false", "--no-healthcheck", "--stop-signal", "SIGKILL"]
        arguments += [] if network else ["--network", "none"]
        if self.program == "podman":
            arguments += ["--pid", "private", f"--http-proxy={str(network and self._shares_proxy).lower()}"]
        return name, [*arguments, *options, "--entrypoint", "bash", image]

    def remove(self, name: str) -> None:
        with suppress(EnvFailure):  # It may have removed itself.
            self.call("rm", "--force", name)

    def call(
        self, *arguments: str, given: bytes = b"", output: IO[bytes] | None = None, seconds: float = _SECONDS
    ) -> str:
        """What the engine prints, unless that goes to `output`."""
        title, pipe = f"{self.program} {arguments[0]}", subprocess.PIPE
        with subprocess.Popen([self.program, *arguments], stdin=pipe, stdout=output or pipe, stderr=pipe) as process:
            try:
                printed, errors = process.communicate(given, seconds)
            except subprocess.TimeoutExpired:
                process.terminate()  # So that a build removes its working container.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(10)
                process.kill()
                raise EnvFailure(f"{title} had not ended after {seconds:g} seconds.") from None
        if process.returncode:
            raise EnvFailure(f"{title} failed: {last_words(errors)}")
        return os.fsdecode(printed or b"")

    def _inspect(self, name: str) -> dict[str, Any]:
        return dict(json.loads(self.call("image", "inspect", "--", name))[0])


def qualified(image: str) -> str:
    """Docker takes a name with no registry to be on Docker Hub, and Podman has to be told."""
    first, slash, _ = image.partition("/")
    return image if slash and (first == "localhost" or "." in first or ":" in first) else f"docker.io/{image}"


def last_words(errors: bytes) -> str:
    return " ".join(errors.decode(errors="replace").split())[-_SAID:]
