"""Workspaces that are files in a project's folder. Each is read before it is used, so an edit counts at once."""

import codecs
import re
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import lru_cache
from pathlib import Path

from localrl.envs.protocol import Perceive
from localrl.errors import InputError
from localrl.files import files_in, fingerprint, staged, write_text
from localrl.harness.belief import Belief
from localrl.harness.experience import Experience
from localrl.harness.workspace import Progress
from localrl.recipe.harness import HarnessSettings
from localrl.records import Action, Turn, clipped
from localrl.runs.redaction import Redactor
from localrl.serve import project
from localrl.serve import workspace_files as forms
from localrl.serve.notes import LONGEST_NOTE, MOST_INDEXES, ServedWorkspace, with_notes

_BELIEF, _PROGRESS, _NOTES = "belief.json", "progress.md", "experience/notes.md"
_UTF_16 = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


class WorkspaceStore:
    """The workspace files in `PROJECT/.localrl`. Each named user has a folder of the same form within it."""

    def __init__(self, folder: Path, learned: Experience, redact: Redactor) -> None:
        """`learned` is a run's experience, which the files add to."""
        if not folder.is_dir():
            raise InputError(f"--workspace: there is no folder at {folder}.")
        self.project, self.path = folder, folder / ".localrl"
        self.redact, self.redact_all = redact.keys_only, redact
        self.lock = threading.RLock()
        self._learned = learned
        self._indexed = lru_cache(MOST_INDEXES)(self._read)
        self._own: dict[Path, int | None] = {}
        try:
            for path, text in ((self.path / ".gitignore", "*\n"), (self.path / _NOTES, forms.NOTES_HEADING)):
                if not path.exists():
                    write_text(path, text)
        except OSError as error:
            raise InputError(f"--workspace: cannot write in {self.path}: {error.strerror}.") from None
        self.experience("")

    def folder_of(self, user: str) -> Path:
        name = f"{re.sub('[^A-Za-z0-9]', '_', user[:40])}-{fingerprint(user)}"
        return self.path / "users" / name if user else self.path

    def experience(self, user: str) -> Experience:
        """The files that a person has put beside the topmost notes.md are for every user."""
        topmost, own = self.path / _NOTES, self.folder_of(user) / _NOTES
        with self.lock:
            paths = {*files_in(topmost.parent)} - {topmost} | {*files_in(own.parent)}
            files = sorted(path for path in paths if path.suffix.lower() in (".md", ".txt"))
            return self._indexed(tuple((path, path.stat().st_mtime_ns, path.stat().st_size) for path in files))

    def _read(self, stamped: tuple[tuple[Path, int, int], ...]) -> Experience:
        return with_notes(self._learned, [note for path, _, _ in stamped for note in forms.read_notes(path)])

    def note(self, user: str, scope: str, text: str) -> None:
        """It only ever appends."""
        path, line = self.folder_of(user) / _NOTES, forms.note_line(scope, self.redact(text)[:LONGEST_NOTE])
        with self.lock:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a+b") as stream:
                stream.seek(0)
                encoding = _UTF_16.get((data := stream.read())[:2], "utf-8")
                before = data.decode(encoding, errors="replace")
                if line.rstrip() not in before.splitlines():
                    gap = forms.NOTES_HEADING if not before else "" if before.endswith("\n") else "\n"
                    stream.write((gap + line).encode(encoding))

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
        with suppress(OSError):  # Not every file system has links, and a person's file of that name stays.
            if link.is_symlink() and link.readlink() != target:
                link.unlink()
            link.symlink_to(target)


class FileWorkspace(ServedWorkspace):
    """A workspace kept in files. Keys are redacted on the way in, so what a person wrote is never rewritten."""

    def __init__(
        self, settings: HarnessSettings, perceive: Perceive, store: WorkspaceStore, user: str, conversation: str
    ) -> None:
        super().__init__(settings, perceive, store, user)
        self._files = store
        self._folder = store.folder_of(user) / "conversations" / conversation
        self._has_own_goal = False
        self._written: dict[Path, tuple[bytes | None, bytes]] = {}
        """What a file held before this request, and what it was given last."""

    def has_files(self) -> bool:
        return (self._folder / _BELIEF).is_file()

    def branch_from(self, conversation: str) -> None:
        """It takes over the files that a person has edited. The others have gone on past the fork."""
        with self._files.lock:
            for path in (self._folder.with_name(conversation) / name for name in (_BELIEF, _PROGRESS)):
                if path.is_file() and self._files.is_edited(path):
                    self._folder.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, self._folder / path.name)

    def undo(self) -> None:
        """After a failure, so that a retry does not find subgoals that the client never heard of."""
        with self._files.lock, suppress(OSError):
            for path, (before, last) in self._written.items():
                if path.read_bytes() == last:
                    self._files.write(path, before)

    def begin(self, opening: str) -> None:
        with self._on_disk():
            own = self.belief.goal
            super().begin(self._files.redact(opening))
            self.belief.goal = own if self._has_own_goal else clipped(self.belief.goal, LONGEST_NOTE)

    def observe(self, action: Action, observation: str) -> None:
        """Belief keeps only the start of a text, in which a key would no longer be known as one."""
        redact = self._files.redact
        with self._on_disk():
            super().observe(Action(action.name, redact(action.arguments)), redact(observation))

    def call(self, action: Action, in_view: Sequence[Turn]) -> tuple[str, bool]:
        with self._on_disk():
            answer, useless = super().call(Action(action.name, self._files.redact(action.arguments)), in_view)
        answer = self._with_project(answer, action.argument) if action.name == "track" else answer
        return self._files.redact(answer), useless

    def shown(self) -> dict[str, str]:
        with self._on_disk():
            parts = super().shown()
        parts |= {"belief": self._with_project(parts["belief"], "")} if "belief" in parts else {}
        return {title: self._files.redact(text) for title, text in parts.items()}

    def _with_project(self, known: str, query: str) -> str:
        """Nothing else lets a model read its progress without changing it."""
        goal = f"Goal: {self.belief.goal}" if self._has_own_goal and not query else ""
        progress = self.progress.summary() if self.progress != Progress() and not query else ""
        seen = project.describe(self._files.project, query, self._files.redact_all)
        is_blank = known in (Belief().track(query), "")
        return "\n".join(filter(None, [goal, "" if is_blank and seen else known, progress, seen]))

    @contextmanager
    def _on_disk(self) -> Iterator[None]:
        """A file is written only if the block changes what it holds, so a person's layout stays."""
        belief, progress = self._folder / _BELIEF, self._folder / _PROGRESS
        with self._files.lock:
            if belief.is_file():
                self.belief, self._has_own_goal = forms.read_belief(belief)
            self.progress = forms.read_progress(progress) if progress.is_file() else self.progress
            before = deepcopy((self.belief, self.progress))
            yield
            if self.belief != before[0] or not belief.is_file():
                # The result of a command such as `get token` is known as a key only by its subject.
                new = self.belief.facts.items() - before[0].facts.items()
                self.belief.facts |= {name: self._files.redact({name: fact}).popitem()[1] for name, fact in new}
                self._write(belief, forms.belief_text(self.belief, self._has_own_goal))
            if self.progress != before[1] or not progress.is_file():
                self._write(progress, forms.progress_text(self.progress, progress))
            self._files.point_at(self._folder)

    def _write(self, path: Path, text: str) -> None:
        before = path.read_bytes() if path.is_file() else None
        self._files.write(path, text.encode())
        self._written[path] = self._written.get(path, (before,))[0], text.encode()
