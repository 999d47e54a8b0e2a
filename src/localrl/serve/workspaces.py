"""Workspaces that are files in a project's folder. Each is read before it is used, so an edit counts at once."""

import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path

from localrl.envs.protocol import Perceive
from localrl.errors import InputError
from localrl.files import files_in, staged, write_text
from localrl.harness.belief import Belief
from localrl.harness.experience import Experience
from localrl.harness.progress import Progress
from localrl.harness.workspace import Workspace
from localrl.recipe.harness import HarnessSettings
from localrl.records import Action, Turn, clipped
from localrl.redaction import Redactor
from localrl.serve import project
from localrl.serve import workspace_files as forms

_LONGEST_NOTE = 1000
_BELIEF, _PROGRESS = "belief.json", "progress.md"


class Home:
    """`PROJECT/.localrl`."""

    def __init__(self, folder: Path, learned: Experience, redact: Redactor) -> None:
        """`learned` is a run's experience, which the files add to."""
        if not folder.is_dir():
            raise InputError(f"--workspace: there is no folder at {folder}.")
        self.project, self.path = folder, folder / ".localrl"
        self.redact, self._redact_all = redact.keys_only, redact
        self.lock = threading.RLock()
        self._notes = self.path / "experience" / "notes.md"
        self._learned = self._experience = learned
        self._stamps: object = None
        self._own: dict[Path, int | None] = {}
        try:
            for path, text in ((self.path / ".gitignore", "*\n"), (self._notes, forms.NOTES_HEADING)):
                if not path.exists():
                    write_text(path, text)
        except OSError as error:
            raise InputError(f"--workspace: cannot write in {self.path}: {error.strerror}.") from None
        self.experience()

    def experience(self) -> Experience:
        with self.lock:
            files = [path for path in files_in(self._notes.parent) if path.suffix.lower() in (".md", ".txt")]
            if (stamps := [(path, path.stat().st_mtime_ns, path.stat().st_size) for path in files]) != self._stamps:
                entries = [*self._learned.entries, *(note for path in files for note in forms.read_notes(path))]
                self._experience = self._learned.with_entries({entry.key: entry for entry in entries}.values())
                self._stamps = stamps
            return self._experience

    def describe(self, query: str) -> str:
        return project.describe(self.project, query, self._redact_all)

    def note(self, scope: str, text: str) -> None:
        """It only ever appends."""
        line = forms.note_line(scope, self.redact(text)[:_LONGEST_NOTE]).encode()
        with self.lock:
            self._notes.parent.mkdir(parents=True, exist_ok=True)
            with self._notes.open("a+b") as stream:
                stream.seek(0)
                if line not in (before := stream.read()):
                    stream.write(line if before.endswith(b"\n") or not before else b"\n" + line)

    def write(self, path: Path, data: bytes | None) -> None:
        """None removes it. A file that has been edited stays known as that."""
        untouched = not path.is_file() or not self.is_edited(path)
        if data is None:
            path.unlink()
        else:
            with staged(path) as scratch:
                scratch.write_bytes(data)
        self._own[path] = hash(data) if untouched else None

    def is_edited(self, path: Path) -> bool:
        return self._own.get(path) != hash(path.read_bytes())

    def point_at(self, folder: Path) -> None:
        link, target = self.path / "latest", folder.relative_to(self.path)
        with suppress(OSError):  # Not every file system has links.
            if not link.is_symlink() or link.readlink() != target:
                link.unlink(missing_ok=True)
                link.symlink_to(target)


class FileWorkspace(Workspace):
    def __init__(self, settings: HarnessSettings, perceive: Perceive, home: Home, conversation: str) -> None:
        super().__init__(settings, home.experience(), perceive)
        self._home = home
        self._folder = home.path / "conversations" / conversation
        self._written: dict[Path, tuple[bytes | None, bytes]] = {}
        """What a file held before this request, and what it was given last."""

    def has_files(self) -> bool:
        return (self._folder / _BELIEF).is_file()

    def branch_from(self, conversation: str) -> None:
        """It takes over the files that a person has edited. The others have gone on past the fork."""
        with self._home.lock:
            for path in (self._folder.with_name(conversation) / name for name in (_BELIEF, _PROGRESS)):
                if path.is_file() and self._home.is_edited(path):
                    self._folder.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, self._folder / path.name)

    def undo(self) -> None:
        """After a failure, so that a retry does not find subgoals that the client never heard of."""
        with self._home.lock, suppress(OSError):
            for path, (before, last) in self._written.items():
                if path.read_bytes() == last:
                    self._home.write(path, before)

    def begin(self, opening: str) -> None:
        with self._on_disk():
            super().begin(self._home.redact(opening))
            self.belief.goal = clipped(self.belief.goal, _LONGEST_NOTE)

    def observe(self, action: Action, observation: str) -> None:
        """Belief keeps only the start of a text, in which a key would no longer be known as one."""
        redact = self._home.redact
        with self._on_disk():
            super().observe(Action(action.name, redact(action.arguments)), redact(observation))

    def call(self, action: Action, in_view: Sequence[Turn]) -> tuple[str, bool]:
        if action.name == "note":
            self._home.note(self.belief.scope, action.argument)
        self._experience = self._home.experience()
        with self._on_disk():
            answer, useless = super().call(action, in_view)
        return self._with_project(answer, action.argument) if action.name == "track" else answer, useless

    def shown(self) -> dict[str, str]:
        with self._on_disk():
            parts = super().shown()
        return parts | {"belief": self._with_project(parts["belief"], "")} if "belief" in parts else parts

    def _with_project(self, known: str, query: str) -> str:
        """Nothing else lets a model read its progress without changing it."""
        progress = self.progress.summary() if self.progress != Progress() and not query else ""
        seen = self._home.describe(query)
        is_blank = known in (Belief().track(query), "")
        return "\n".join(filter(None, ["" if is_blank and seen else known, progress, seen]))

    @contextmanager
    def _on_disk(self) -> Iterator[None]:
        """A file is written only if the block changes what it holds, so a person's layout stays."""
        belief, progress, redact = self._folder / _BELIEF, self._folder / _PROGRESS, self._home.redact
        with self._home.lock:
            self.belief = forms.read_belief(belief) if belief.is_file() else self.belief
            self.progress = forms.read_progress(progress) if progress.is_file() else self.progress
            before = deepcopy((self.belief, self.progress))
            yield
            if self.belief != before[0] or not belief.is_file():
                self._write(belief, forms.belief_text(redact(asdict(self.belief))))
            if self.progress != before[1] or not progress.is_file():
                self._write(progress, forms.progress_text(Progress(**redact(asdict(self.progress))), progress))
            self._home.point_at(self._folder)

    def _write(self, path: Path, text: str) -> None:
        before = path.read_bytes() if path.is_file() else None
        self._home.write(path, text.encode())
        self._written[path] = self._written.get(path, (before,))[0], text.encode()
