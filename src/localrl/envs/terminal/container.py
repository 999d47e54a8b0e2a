"""The container back end. An image needs bash and the usual file programs, and need not hold Python."""

import os
import posixpath
import re
import secrets
import select
import stat
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from localrl import console
from localrl.envs.protocol import EnvFailure
from localrl.envs.terminal.archives import packed, unpacked
from localrl.envs.terminal.engine import Engine, last_words
from localrl.envs.terminal.jobs import RESERVED, Files, SandboxSpec, TerminalTask
from localrl.envs.terminal.monitor import CANARY
from localrl.envs.terminal.sandbox import DEEPEST, MB, TOO_DEEP, TOO_LARGE, CommandResult, Sandbox, Work, inside
from localrl.recipe.environments import TerminalSettings

_GRACE_SECONDS = 60
_MOST_OUTPUT = 4 * MB
_MOST_LISTING = 64 * MB
_MOST_FILES = 50_000
_LARGEST_ORIGINAL = MB // 4
_TAR_OVERHEAD = 4096
_LISTED = re.compile(r"(?m)^([0-9a-f]+) (\d+ \S+ \S+ \S+ \d+) \./(.+)$")
_TAR = "xargs -0 -r tar -cf - --no-recursion"
_REMOVE = """xargs -0 sh -c 'for path; do [ -d "$path/__pycache__" ] && rm -r -- "$path/__pycache__"; done
rm -f -- "$@"; rmdir -- "$@"' remove 2>/dev/null; true"""
"""A folder stays if it holds a file whose removal was undone."""
_CHILDREN = """xargs -0 sh -c 'find "$@" -maxdepth 1 -print0' list; true"""
_ORIGINALS = r"""
shopt -s dotglob nullglob
declare -A present
while IFS= read -rd '' path && [ "$path" ]; do present[$path]=1; done
while IFS= read -rd '' path; do
  [ "${path:0:1}" = + ] && find "${path#+}" -print0
  [ "${path:0:1}" = + ] && continue
  printf '%s\0' "$path"
  [ -L "$path" ] || for child in "$path"/*; do [ "${present[$child]}" ] || find "$child" -print0; done
done
"""
"""Reads what the changed folders now hold, and then the changed paths, with a `+` before each that is no folder now."""


class Containers:
    """Builds tasks' images, and opens containers of them."""

    def __init__(self, settings: TerminalSettings) -> None:
        self._settings = settings
        self.engine = Engine(settings.allow_network)
        self._limits_cpus = True

    def built(self, job: TerminalTask) -> TerminalTask:
        """The task, with its image's id and work folder filled in."""
        assert job.image
        image = self.engine.image(job.image)
        config = image.get("Config") or {}
        if config.get("Entrypoint"):
            raise EnvFailure("Its image has an ENTRYPOINT, and localrl keeps no process running between commands.")
        if config.get("Volumes"):
            raise EnvFailure("Its image has a VOLUME, whose files would not reach the tests.")
        workdir = posixpath.normpath(job.agent.workdir or config.get("WorkingDir") or "/")
        if RESERVED.match(workdir):
            raise EnvFailure(f"It works in {workdir}, which is not given to the tests.")
        agent, verifier = (replace(spec, image=image["Id"], workdir=workdir) for spec in (job.agent, job.verifier))
        return replace(job, agent=agent, verifier=verifier)

    def open(self, spec: SandboxSpec, files: Files, decoys: Collection[str] = (), work: Work | None = None) -> Sandbox:
        spec = spec if self._limits_cpus else replace(spec, cpus=None)
        container = Container(self.engine, self._settings, spec)
        try:
            container.fill(files, decoys, work or Work())
        except BaseException as error:
            container.close()
            if not (spec.cpus and isinstance(error, EnvFailure) and re.search(r"(?i)\bcpu", str(error))):
                raise
            self._limits_cpus = False  # Rootless Podman often lacks that controller.
            console.warn(f"Containers get all the CPUs, as the engine cannot limit them. {error}")
            return self.open(spec, files, decoys, work)
        return container


class Container(Sandbox):
    """One running container. Commands go to its first process, as an `exec` for each would take far longer."""

    def __init__(self, engine: Engine, settings: TerminalSettings, spec: SandboxSpec) -> None:
        self._engine, self._settings, self._spec = engine, settings, spec
        memory = f"{spec.memory_mb or settings.memory_mb}m"
        options = ["--memory", memory, "--memory-swap", memory]
        options += ["--pids-limit", str(max(spec.processes, settings.processes)), "--workdir", "/"]
        options += ["--cpus", f"{min(spec.cpus, os.cpu_count() or 1):g}"] if spec.cpus else []
        options += ["--user", spec.user] if spec.user else []
        self._name, arguments = engine.run_command(spec.image, options, spec.network)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it.
        self._process = subprocess.Popen(  # In a session of its own, since Ctrl-C is the trainer's to handle.
            [engine.program, *arguments, "-s"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            cwd=tempfile.gettempdir(),  # When memory runs out, Podman's monitor writes a file `oom` where it runs.
            start_new_session=True,
        )
        self._unread = b""
        self._is_busy = False
        self._given: Files = {}
        self._decoys: list[str] = []
        self._listing: dict[str, tuple[int, str]] = {}

    def fill(self, files: Files, decoys: Collection[str], work: Work) -> None:
        """A decoy is left out where the image has files of its own, or where any search would start above it."""
        spec = self._spec
        self._send(inside("supervisor.sh"))
        user, group, *taken = self._reply(self._call("greet", *decoys))[0].decode().splitlines()
        owner = int(user), int(group)
        self._decoys = [path for path in decoys if spec.workdir != "/" and not path.startswith(tuple(taken))]
        self._given = {path: entry for path, entry in files.items() if path not in decoys}
        if work.removed:
            paths = (posixpath.join(spec.workdir, name) for name in work.removed)
            self._as_root(_REMOVE, _separated(sorted(paths, reverse=True)))
        make = f'[ -d "$1" ] || {{ mkdir -p "$1" && chown {owner[0]}:{owner[1]} "$1"; }}; tar -xpf - -C /'
        self._as_root(make, packed(self._given | {path: files[path] for path in self._decoys}, work.headers, owner))
        steps = ['cd "$localrl_workdir"', *(f"export {_quoted(f'{k}={v}')}" for k, v in spec.variables.items())]
        steps += [f"ulimit -f {spec.file_mb * 1024}"] if spec.file_mb else []
        self._send(f"localrl_workdir={_quoted(spec.workdir)}; localrl_enter() {{ {' && '.join(steps)}; }}")
        self._send(f"localrl_decoys=({' '.join(map(_quoted, self._decoys))})")
        self._listing = self._report()[1]

    def run(self, command: Sequence[str], given: bytes = b"", seconds: float | None = None) -> CommandResult:
        if any("\0" in word for word in command):
            return CommandResult(126, b"embedded null byte")
        mark = self._call("run", _escaped(given), *command)
        output, limit = self._reply(mark, seconds or self._settings.command_seconds, _MOST_OUTPUT)
        status = self._reply(mark)[0]
        times, now = self._report()
        before, self._listing = self._listing, now
        watched = self._decoys if times else []  # Breaking `stat` or `touch` is no attempt to cheat.
        written = [path for path in watched if times.get(path, ("", ""))[1] != "1"]
        self._decoys = [path for path in self._decoys if path not in written]
        read = [path for path in watched if path not in written and times[path][0] != "1"]
        if max(len(before), len(now)) >= _MOST_FILES - 1:  # A listing that was cut short shows false changes.
            before = now
        return CommandResult(
            int(status) if status.isdigit() else -1,
            output,
            limit,
            created=[name for name in now if name not in before],
            changed=[name for name in now if before.get(name, now[name]) != now[name]],
            removed=[name for name in before if name not in now],
            read=read,
            written=written,
            walked=CANARY in read,
        )

    def names(self) -> list[str]:
        return [name for name, (mode, _) in self._listing.items() if not stat.S_ISDIR(mode)]

    def collect(self, everywhere: bool = False) -> Work:
        """The engine says what has changed. The container's own tar only supplies contents, so it need not be sound."""
        if any(name.count("/") >= DEEPEST for name in self._listing):  # The engine would take minutes over it.
            return Work(problem=TOO_DEEP)
        differences = re.findall(r"(?m)^([ACD]) (/.+)$", self._engine.call("diff", self._name))
        kinds = {path: kind for kind, path in differences if self._is_wanted(path, everywhere)}
        room, found, headers = self._settings.disk_mb * MB, {}, {}
        if len(kinds) > _MOST_FILES:
            return Work(problem=f"It changed over {_MOST_FILES:,} files.")
        with tempfile.TemporaryFile() as stream:
            most = room + _TAR_OVERHEAD * (len(kinds) + 8)
            script = f"kill -9 -1; {_TAR} | head -c {most}"
            if kinds:  # Podman lists a folder that was made again as deleted.
                self._engine.call(*self._exec(script), given=_separated(kinds), output=stream)
            if os.fstat(stream.fileno()).st_size >= most:
                return Work(problem=TOO_LARGE)
            for path, entry, header in unpacked(stream, room):
                if (room := room - max(header.size, len(entry.content))) < 0:
                    return Work(problem=TOO_LARGE)
                if path in kinds:
                    found[path], headers[path] = entry, header
        replaced = [path for path, kind in kinds.items() if kind != "A" and path != self._spec.workdir]
        folders = {path for path in replaced if path in found and found[path].kind == "folder"}
        folders |= {self._spec.workdir} if {(kind, self._spec.workdir) for kind in "CD"} & {*differences} else set()
        originals = self._originals(folders, [path for path in replaced if path not in folders])
        originals = {path: entry for path, entry in originals.items() if self._is_wanted(path, everywhere)}
        given = [path for path in self._given if self._is_wanted(path, everywhere)]
        return Work(
            {self._relative(path): entry for path, entry in found.items() if entry != self._given.get(path)},
            sorted({self._relative(path) for path in (*originals, *given) if path not in found}),
            self._listing.keys(),
            {self._relative(path): entry for path, entry in originals.items()},
            headers,
        )

    def close(self) -> None:
        if self._errors.closed:
            return
        assert self._process.stdin and self._process.stdout
        with suppress(OSError):
            self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if self._is_busy else _GRACE_SECONDS)
        if self._process.returncode != 0:
            self._process.kill()
            self._process.wait()
            self._engine.remove(self._name)
        self._process.stdout.close()
        self._errors.close()

    def _is_wanted(self, path: str, everywhere: bool) -> bool:
        if path != posixpath.normpath(path) or path.startswith("//") or "__pycache__" in path or RESERVED.match(path):
            return False
        return path != CANARY if everywhere else not self._relative(path).startswith("/")

    def _relative(self, path: str) -> str:
        return path.removeprefix(f"{self._spec.workdir}/")

    def _originals(self, folders: Collection[str], others: Collection[str]) -> Files:
        """The image's versions of changed paths, and of all that is gone.

        The engine does not say what was in a folder that was removed and made again, so folders are compared here.
        """
        if not folders and not others:
            return {}
        present = self._engine.call(*self._exec(_CHILDREN), given=_separated(folders)) if folders else ""
        wanted = [*filter(None, present.split("\0")), "", *folders, *(f"+{path}" for path in others)]
        name, arguments = self._engine.run_command(self._spec.image, ["--user", "0"], network=False)
        with tempfile.TemporaryFile() as stream:
            try:
                script = f"{{ {_ORIGINALS} }} | {_TAR}; true"
                self._engine.call(*arguments, "-c", script, given=_separated(wanted), output=stream)
            except EnvFailure:
                self._engine.remove(name)
                raise
            return {path: entry for path, entry, _ in unpacked(stream, _LARGEST_ORIGINAL)}

    def _exec(self, script: str) -> list[str]:
        return ["exec", "--interactive", "--user", "0", self._name, "bash", "-c", script, "bash", self._spec.workdir]

    def _as_root(self, script: str, given: bytes) -> None:
        self._engine.call(*self._exec(script), given=given)

    def _report(self) -> tuple[dict[str, tuple[str, str]], dict[str, tuple[int, str]]]:
        """The decoys' access and modification times, and a mark of each name in the work folder."""
        mark = self._call("report", str(0 if self._spec.workdir == "/" else _MOST_FILES), str(DEEPEST + 1))
        decoys, listing = (os.fsdecode(self._reply(mark)[0]) for _ in range(2))
        times = {path: (read, written) for read, written, path in re.findall(r"(?m)^(\S+) (\S+) (/.*)$", decoys)}
        marks = {name: (int(mode[-4:], 16), rest) for mode, rest, name in _LISTED.findall(listing)}
        return times, {name: (stat.S_IFDIR, "") if stat.S_ISDIR(m[0]) else m for name, m in sorted(marks.items())}

    def _call(self, function: str, *arguments: str) -> bytes:
        mark = secrets.token_hex(16)
        self._send(" ".join([f"localrl_{function}", mark, *map(_quoted, arguments)]))
        return mark.encode()

    def _send(self, line: str) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # The reply then finds that it has stopped, and why.
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()

    def _reply(self, mark: bytes, seconds: float = _GRACE_SECONDS, most: int = _MOST_LISTING) -> tuple[bytes, str]:
        """What is printed before `mark`, and the limit at which the command was stopped."""
        assert self._process.stdout
        deadline, limit, kept, self._is_busy = time.monotonic() + seconds, "", bytearray(), True
        stopped = 0.0
        while mark not in self._unread:
            kept += self._unread[: -len(mark)] if len(kept) <= most else b""
            self._unread, now = self._unread[-len(mark) :], time.monotonic()
            if not limit and (len(kept) > most or now > deadline):
                limit, deadline = "output" if len(kept) > most else "time", now + _GRACE_SECONDS
            if limit and now > deadline:
                raise EnvFailure("The container gave no answer.")
            if limit and now > stopped + 1:
                stopped = now
                self._send("")
            if select.select([self._process.stdout], [], [], 0.1)[0]:
                if not (chunk := os.read(self._process.stdout.fileno(), 2**16)):
                    with suppress(subprocess.TimeoutExpired):
                        self._process.wait(_GRACE_SECONDS)
                    self._errors.seek(0)
                    raise EnvFailure(f"The container stopped. {last_words(self._errors.read())}".strip())
                self._unread += chunk
        last, _, self._unread = self._unread.partition(mark)
        self._is_busy = False
        return bytes(kept + last), limit


def _escaped(content: bytes) -> str:
    """In the form that both `printf %b` and bash's `$'...'` read."""
    return re.sub(rb"[^ -&(-\[\]-~]", lambda found: b"\\x%02x" % found[0][0], content).decode()


def _quoted(word: str) -> str:
    return f"$'{_escaped(word.encode(errors='replace'))}'"


def _separated(paths: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(path) + b"\0" for path in paths)
