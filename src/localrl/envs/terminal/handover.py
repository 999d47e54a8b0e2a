"""Decides which of an episode's changes the tests get."""

import posixpath
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePosixPath

from localrl.envs.terminal import monitor
from localrl.envs.terminal.jobs import RESERVED, Entry, Files
from localrl.envs.terminal.sandbox import Work

_CLIMBS_BACK = re.compile(r"(?:^|/)(?!\.\.?/)[^/]+/(?:.*/)?\.\.(?:/|$)")
"""Where `name/..` leads depends on what `name` is, and that may differ where the tests run."""


@dataclass(frozen=True)
class Handover:
    """The rules for one task, which its own solution sets."""

    instruction: str
    workdir: str
    plain: bool = True
    """Whether the work folder's files are enough. If not, the tests also get outward links and files elsewhere."""
    solution: Collection[str] | None = None
    """The names that the task's solution changes, if it has one."""

    def undone(self, work: Work, start: Files) -> set[str]:
        """The changes that are kept from the tests."""
        changes: dict[str, Entry | None] = {**dict.fromkeys(work.removed), **work.files}
        return {name for name, entry in changes.items() if not self._is_kept(name, entry, work, start)}

    def lead(self, name: str, link: Entry) -> str:
        """Where a link points, by its text alone. What it led to in the agent's sandbox proves nothing."""
        folder = posixpath.dirname(posixpath.join(self.workdir, name))
        return "/" + posixpath.normpath(posixpath.join(folder, link.content)).lstrip("/")

    def _is_kept(self, name: str, entry: Entry | None, work: Work, start: Files) -> bool:
        if entry and entry.kind == "link" and not self._is_safe(name, entry, work):
            return False
        if entry and entry.kind == "folder" and start.get(name, entry).kind == "folder":
            return True
        return not monitor.is_the_graders(name, entry, start) or self._is_asked_for(name, start)

    def _is_safe(self, name: str, link: Entry, work: Work) -> bool:
        """Each link of a chain is judged by itself, so no chain of safe links reaches the tests."""
        lead = self.lead(name, link)
        if _CLIMBS_BACK.search(link.content):
            return False
        if self.plain:
            return lead.removeprefix(f"{self.workdir}/") in work.present
        return lead == "/dev/null" or not (lead == "/" or RESERVED.match(lead))

    def _is_asked_for(self, name: str, start: Files) -> bool:
        """Whether changing one of the grader's files is the task."""
        if name in (self.solution or ()):
            return True
        if not name.startswith("/"):
            return name not in start and PurePosixPath(name).name in self.instruction
        spellings = "|".join(map(re.escape, (name, re.sub(r"^/(?:root|home/[^/]+)/", "~/", name))))
        is_named = bool(re.search(rf"(?<![\w/])(?:{spellings})(?![\w/-])", self.instruction))
        return is_named and (name not in start or self.solution is None)
