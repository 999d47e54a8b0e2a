"""Builds bubblewrap's arguments, which decide what a sandbox sees of this machine."""

import os
import platform
import re
import shutil
import site
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from localrl.errors import InputError

PYTHON = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
_SYSTEM = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
_SETTINGS = ("/etc/alternatives", "/etc/ld.so.cache")
_UNSHARED = ("--unshare-net", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try")
_COUNTS_BY_NAMESPACE = (5, 14)
ADVICE = (
    "Install bubblewrap (apt install bubblewrap), and allow it user namespaces. "
    "In a machine or container that you can throw away, env.sandbox=unsafe-none runs commands without it."
)


@dataclass(frozen=True)
class Confinement:
    """One way to run a command in a sandbox on this machine."""

    arguments: list[str]
    """Empty where there is no sandbox."""
    packages: list[str]
    """Where the sandbox sees this Python's packages."""
    changes_user: bool = False
    counts_processes: bool = False
    """Whether the kernel's process limit counts this sandbox's alone."""


def unconfined() -> Confinement:
    return Confinement([], _packages())


def confinements(workdir: str, disk: int, hidden: list[Path]) -> list[Confinement]:
    """The ways that may work, best first. No limit on processes binds root, so root first tries to become nobody."""
    program = shutil.which("bwrap")
    if program is None:
        raise InputError(f"env.name=terminal runs the model's commands in a sandbox, and there is no bwrap. {ADVICE}")
    options = _options(program)
    size = ["--size", str(disk)] if "--size" in options else []  # Without it, the supervisor's watch is the limit.
    packages = {folder: f"/localrl/packages/{number}" for number, folder in enumerate(_packages())}
    common = [program, *_UNSHARED, "--as-pid-1", "--new-session", "--hostname", "sandbox", "--cap-drop", "ALL"]
    common += [*size, "--tmpfs", "/", "--proc", "/proc", "--dev", "/dev", *_mounts(packages, hidden), "--dir", workdir]
    no_nesting = ["--disable-userns"] if "--disable-userns" in options else []
    kernel = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    inside = list(packages.values())
    as_user = [*common, "--unshare-user", "--uid", "1000", "--gid", "1000"]
    ways = [Confinement(as_user + more, inside, False, kernel >= _COUNTS_BY_NAMESPACE) for more in (no_nesting, [])]
    if os.geteuid() == 0:
        capabilities = [word for name in ("SETUID", "SETGID", "CHOWN") for word in ("--cap-add", f"CAP_{name}")]
        ways.insert(0, Confinement(common + capabilities, inside, True, True))
    return ways


def _mounts(packages: dict[str, str], hidden: list[Path]) -> list[str]:
    """Programs and libraries, read-only. The tasks and localrl hold solutions, and are covered if they lie there."""
    tops = dict.fromkeys(["/", "/usr", "/usr/local", str(Path(sys.base_prefix).resolve()), str(PYTHON.parents[1])])
    arguments, bound = ["--dir", "/localrl"], dict(packages)
    for path in (Path(top, name) for top in tops for name in _SYSTEM):
        if path.is_symlink():
            arguments += ["--dir", str(path.parent), "--symlink", str(path.readlink()), str(path)]
        elif path.is_dir() and not any(path.is_relative_to(place) for place in bound.values()):
            bound[str(path)] = str(path)
    bound |= {path: path for path in _SETTINGS if Path(path).exists()}
    for source, place in bound.items():
        arguments += [word for parent in Path(place).parents[-2::-1] for word in ("--dir", str(parent))]
        arguments += ["--ro-bind", source, place]
    for secret in (path.resolve() for path in (*hidden, Path(__file__).parents[2])):
        for source, place in bound.items():
            if secret.is_relative_to(real := Path(source).resolve()):
                seen = str(place / secret.relative_to(real))
                arguments += (
                    ["--tmpfs", seen, "--remount-ro", seen] if secret.is_dir() else ["--ro-bind", os.devnull, seen]
                )
    return arguments


def _packages() -> list[str]:
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    return [folder for folder in dict.fromkeys(folders) if Path(folder).is_dir()]


@cache
def _options(program: str) -> list[str]:
    return subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout.split()
