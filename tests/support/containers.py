"""Podman with a store and a configuration of its own, and images made of this machine's programs. Nothing is pulled."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

BASE = "localhost/localrl-test-base:1"
"""It has a shell and file programs, and no Python."""
PROGRAMS = (
    "bash sh cat chmod chown cp dirname env find grep head id ln ls mkdir mkfifo mv rm rmdir sed seq setsid sleep "
    "stat tar touch true xargs yes"
)
CONFIGURATION = {
    # Its default network is this machine's own, so that no bridge is made and a test's loopback server can be reached.
    "CONTAINERS_CONF": """
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
netns = "host"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
tmp_dir = "{0}/tmp"
[network]
network_config_dir = "{0}/networks"
""",
    "CONTAINERS_STORAGE_CONF": """
[storage]
driver = "overlay"
graphroot = "{0}/store"
rootless_storage_path = "{0}/store"
runroot = "{0}/run"
[storage.options.overlay]
skip_mount_home = "true"
""",
    "CONTAINERS_REGISTRIES_CONF": """
[[registry]]
location = "docker.io"
blocked = true
[[registry]]
location = "localhost"
blocked = true
""",
}


class Unavailable(Exception):
    """Podman cannot run containers here."""


def call_podman(*arguments):
    return subprocess.run(["podman", *map(str, arguments)], capture_output=True, text=True, check=True).stdout


def containers():
    return call_podman("ps", "--all", "--quiet").split()


@contextmanager
def private_podman():
    if not (shutil.which("podman") and shutil.which("runc")):
        raise Unavailable("podman and runc are not both installed")
    with tempfile.TemporaryDirectory(prefix="podman-", ignore_cleanup_errors=True) as folder:
        variables = {name: f"{folder}/{name.lower()}" for name in CONFIGURATION}
        for name, text in CONFIGURATION.items():
            Path(variables[name]).write_text(text.format(folder))
        with mock.patch.dict(os.environ, variables | {"DOCKER_HOST": f"unix://{folder}/no-docker.sock"}):
            try:
                _import(BASE, _shell_files())
                call_podman("run", "--rm", "--network=none", "--memory=64m", "--pids-limit=64", BASE, "true")
            except subprocess.CalledProcessError as error:
                raise Unavailable(f"podman cannot run a container here: {error.stderr.strip()[-300:]}") from None
            try:
                yield Path(folder)
            finally:
                python_image.cache_clear()
                call_podman("rmi", "--all", "--force")


@cache
def python_image():
    """`BASE` with this Python and pytest."""
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    unused = {"site-packages", "test", "idlelib", "tkinter", "ensurepip", "lib2to3", "turtledemo", "pydoc_data"}
    parts = [path for path in library.iterdir() if path.name not in unused and not path.name.startswith("config-")]
    files = _shell_files() | {str(path): path for path in (python, *parts)}
    files |= _libraries([python, *library.glob("lib-dynload/_ctypes*"), *library.glob("lib-dynload/[bz]*")])
    asked = [python, "-I", "-c", "import site; print(site.getsitepackages()[0])"]
    site = subprocess.run(asked, capture_output=True, text=True, check=True).stdout.strip()
    for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py"):
        origin = Path(find_spec(name).origin)
        origin = origin.parent if origin.name == "__init__.py" else origin
        files[f"{site}/{origin.name}"] = origin
    links = {name: str(python) for name in ("/usr/bin/python", "/usr/bin/python3") if name != str(python)}
    _import(name := "localhost/localrl-test-python:1", files, links)
    return name


def _shell_files():
    programs = {f"/usr/bin/{name}": Path(shutil.which(name)) for name in (*PROGRAMS.split(), "awk")}
    return programs | _libraries(programs.values())


def _libraries(programs):
    listed = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    return {path: Path(path) for path in re.findall(r"(/\S+) \(0x", listed)}


def _import(name, files, links=()):
    with tempfile.NamedTemporaryFile(suffix=".tar") as stream:
        with tarfile.open(stream.name, "w", dereference=True) as archive:
            for place, source in files.items():
                archive.add(source, place, filter=lambda entry: None if ".opt-" in entry.name else entry)
            for place, target in {"/bin": "usr/bin", "/tmp": "", **dict(links)}.items():
                entry = tarfile.TarInfo(place[1:])
                entry.type, entry.linkname, entry.mode = tarfile.SYMTYPE if target else tarfile.DIRTYPE, target, 0o1777
                archive.addfile(entry)
        call_podman("import", stream.name, name)
