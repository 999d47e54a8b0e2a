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

from localrl.envs.protocol import EnvFailure
from localrl.envs.terminal.jobs import ImageSource
from localrl.errors import InputError
from localrl.files import fingerprint

_LABEL = "localrl.episode"
_SECONDS = 300.0
_SAID = 400


class Engine:
    """The first container engine that works here. It removes the containers that a killed run has left."""

    def __init__(self) -> None:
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
                if owner.isdigit() and not psutil.pid_exists(int(owner)):
                    self.remove(name)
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
            options = ["--format", "docker"] if self.program == "podman" else []  # Its own format ignores SHELL.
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
        if self.program == "podman":  # By default it hands on the user's proxy variables, which may hold a password.
            arguments += ["--pid", "private", f"--http-proxy={str(network).lower()}"]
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
