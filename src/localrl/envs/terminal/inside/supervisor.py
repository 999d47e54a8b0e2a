"""The first process of a sandbox. It runs commands within their limits, one JSON request and one JSON reply a line.

No process outlives its command, so files hold still while they are looked at. It ends when its input closes.
"""

import ctypes
import json
import os
import resource
import select
import shutil
import signal
import stat
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_SET_DUMPABLE, _SET_CHILD_SUBREAPER = 4, 36
_MOST_OUTPUT = 4 * 2**20
_MOST_FILES = 50_000
_TICK = 0.05
_ARMED = (0, 1)
"""A decoy's access and modification times. Any read or write moves one."""


class Supervisor:
    """Serves the trainer's requests inside the sandbox, and enforces the limits on commands."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._root, self._workdir = Path(settings["root"]), Path(settings["workdir"])
        self._decoys: list[Path] = []
        self._start = self._last = self._listing()

    def put(self, files: dict[str, tuple[str, int, str]], decoys: list[str]) -> None:
        """Links come last, so that nothing is written through one."""
        for name, (kind, mode, content) in sorted(files.items(), key=lambda item: item[1][0] == "link"):
            path = Path(name)
            (path if kind == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
            if kind == "file":
                path.write_bytes(content.encode("latin-1"))
                path.chmod(mode)
            elif kind == "link":
                path.symlink_to(content)
        self._decoys = [Path(name) for name in decoys]
        self._start = self._last = self._listing()

    def run(self, command: list[str], given: str, seconds: float, variables: dict[str, str]) -> dict[str, Any]:
        for decoy in (*self._decoys, self._root):
            os.utime(decoy, _ARMED)
        with os.fdopen(os.memfd_create("input"), "w+b") as source:
            source.write(given.encode("latin-1"))
            source.seek(0)
            try:
                process = subprocess.Popen(
                    command,
                    stdin=source,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    cwd=self._workdir,
                    env=variables,
                    start_new_session=True,
                    preexec_fn=self._restrict,
                )
            except (OSError, ValueError) as error:
                status, output, limit = 126, str(error).encode(), ""
            else:
                status, output, limit = self._watch(process, seconds)
        return {"status": status, "output": output.decode("latin-1"), "limit": limit} | self._aftermath()

    def names(self) -> list[str]:
        return [name for name, mark in self._last.items() if not stat.S_ISDIR(mark[0])]

    def collect(self) -> dict[str, Any] | None:
        """What differs from the start, unless that is over the limit."""
        changed = [name for name, mark in self._last.items() if self._start.get(name) != mark]
        if sum(self._last[name][1] for name in changed) > self._settings["disk"]:
            return None
        files = {}
        for name in changed:
            path, mode = self._workdir / name, self._last[name][0]
            with suppress(OSError):
                if stat.S_ISLNK(mode):
                    files[name] = ("link", 0, str(path.readlink()))
                elif stat.S_ISDIR(mode):
                    files[name] = ("folder", 0, "")
                elif stat.S_ISREG(mode):
                    path.chmod(mode | stat.S_IRUSR)
                    files[name] = ("file", stat.S_IMODE(mode), path.read_bytes().decode("latin-1"))
        removed = sorted((self._start.keys() - self._last.keys()) | (set(changed) - files.keys()))
        return {"files": files, "removed": removed, "present": list(self._last)}

    def _restrict(self) -> None:
        settings = self._settings
        limits = {resource.RLIMIT_DATA: settings["memory"], resource.RLIMIT_FSIZE: settings["disk"]}
        if settings["own_process_count"]:  # It holds a fork bomb until the next tick.
            limits[resource.RLIMIT_NPROC] = 2 * settings["processes"]
        for kind, most in (limits | {resource.RLIMIT_CORE: 0}).items():
            with suppress(ValueError):  # The user's own limit is lower.
                resource.setrlimit(kind, (most, most))
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def _watch(self, process: subprocess.Popen[bytes], seconds: float) -> tuple[int, bytes, str]:
        assert process.stdout
        pipe, output, limit = process.stdout.fileno(), bytearray(), ""
        started = checked = time.monotonic()
        allowed = [max(pair) for pair in zip(self._stored(), (self._settings["disk"], _MOST_FILES), strict=True)]
        watched = [0, pipe]
        while not limit and process.poll() is None:
            ready = select.select(watched, [], [], _TICK if pipe in watched else _TICK / 50)[0]
            if 0 in ready:  # The trainer has gone.
                raise SystemExit
            if ready:
                output += (chunk := os.read(pipe, 2**16))
                watched = watched if chunk else [0]
            if len(output) > _MOST_OUTPUT:
                limit = "output"
            elif time.monotonic() - checked >= _TICK:
                checked = time.monotonic()
                limit = "time" if checked - started > seconds else self._exceeded(allowed)
        process.kill()
        status = process.wait()
        kill_all()
        with process.stdout:
            os.set_blocking(pipe, False)
            output += process.stdout.read() or b""
        return status, bytes(output), limit

    def _exceeded(self, allowed: list[int]) -> str:
        living = descendants()
        if sum(threads for threads, _ in living.values()) > self._settings["processes"]:
            return "process"
        if sum(memory for _, memory in living.values()) > self._settings["memory"]:
            return "memory"
        return "disk" if any(used > most for used, most in zip(self._stored(), allowed, strict=True)) else ""

    def _stored(self) -> tuple[int, int]:
        """Bytes and files."""
        if os.getpid() != 1:
            marks = [mark for _, mark in _walk(self._workdir)]
            return sum(mark[1] for mark in marks), len(marks)
        disks = [os.statvfs(place) for place in ("/", "/dev")]
        return sum((d.f_blocks - d.f_bfree) * d.f_frsize for d in disks), sum(d.f_files - d.f_ffree for d in disks)

    def _aftermath(self) -> dict[str, Any]:
        with suppress(OSError):
            self._root.chmod(0o755)
            self._workdir.mkdir(parents=True, exist_ok=True)
        read, written = [], []
        for decoy in self._decoys:
            if not os.access(decoy, os.R_OK) or (times := decoy.lstat()).st_mtime != _ARMED[1]:
                written.append(str(decoy))
            elif times.st_atime != _ARMED[0]:
                read.append(str(decoy))
        self._decoys = [decoy for decoy in self._decoys if str(decoy) not in written]
        before, now = self._last, self._listing()
        self._last = now
        return {
            "created": [name for name in now if name not in before],
            "changed": [name for name in now if before.get(name, now[name]) != now[name]],
            "removed": [name for name in before if name not in now],
            "read": read,
            "written": written,
            "walked": self._root.stat().st_atime != _ARMED[0],
        }

    def _listing(self) -> dict[str, tuple[int, ...]]:
        return {name: mark for name, mark in _walk(self._workdir) if "__pycache__" not in name}


def _walk(top: Path) -> Iterator[tuple[str, tuple[int, ...]]]:
    folders = [] if top.is_symlink() else [""]
    while folders:
        folder = folders.pop()
        with suppress(OSError):
            if not os.access(top / folder, os.R_OK | os.X_OK):
                (top / folder).chmod(0o755)
            for entry in sorted(os.scandir(top / folder), key=lambda entry: entry.name):
                found = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(found.st_mode):
                    folders.append(f"{folder}{entry.name}/")
                    yield folder + entry.name, (stat.S_IFDIR, 0)
                else:
                    yield folder + entry.name, (found.st_mode, found.st_size, found.st_ctime_ns, found.st_ino)


def descendants() -> dict[int, tuple[int, int]]:
    """The threads and the memory of each, less what it shares with files. One that has ended has neither."""
    children: dict[int, list[tuple[int, int]]] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            children.setdefault(int(fields[1]), []).append((int(folder.name), int(fields[17]) * (fields[0] != b"Z")))
    found, waiting = {}, [os.getpid()]
    while waiting:
        for pid, threads in children.pop(waiting.pop(), ()):
            waiting.append(pid)
            with suppress(OSError, ValueError):
                resident, shared = map(int, Path(f"/proc/{pid}/statm").read_bytes().split()[1:3])
                found[pid] = threads, (resident - shared) * resource.getpagesize()
    return found


def kill_all() -> None:
    """Orphans become this process's children, so none is left when it has no child."""
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for pid in [-1] if os.getpid() == 1 else descendants():
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.001)


def main(settings: dict[str, Any]) -> None:
    Path(settings["workdir"]).mkdir(parents=True, exist_ok=True)
    if user := settings["user"]:
        for folder in ("/", "/localrl", "/dev/shm", settings["workdir"]):
            os.chown(folder, user, user)
        os.setgroups([])
        os.setresgid(user, user, user)
        os.setresuid(user, user, user)
    library = ctypes.CDLL(None)
    library.prctl(_SET_DUMPABLE, 0, 0, 0, 0)  # Commands can neither trace this process nor open its pipes.
    library.prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    supervisor = Supervisor(settings)
    try:
        for line in sys.stdin:
            request = json.loads(line)
            try:
                reply = {"result": getattr(supervisor, request.pop("do"))(**request)}
            except OSError as error:
                reply = {"error": str(error)}
            print(json.dumps(reply), flush=True)
    finally:
        kill_all()
        if os.getpid() != 1 and settings["root"] != "/":
            shutil.rmtree(settings["root"], ignore_errors=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
