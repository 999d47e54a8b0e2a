"""Reads the few Dockerfile instructions that can be followed without building an image."""

import json
import posixpath
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from localrl.envs.terminal.jobs import WORKDIR
from localrl.files import open_text

_STOCK = re.compile(r"(?:docker\.io/)?(?:library/)?(?:ubuntu|debian|python)(?:[:@]\S+)?")
_WITHOUT_EFFECT = ("CMD", "LABEL", "EXPOSE", "MAINTAINER")
_TAKEN = re.compile(r"/(?:$|(?:bin|sbin|lib\w*|etc|dev|proc|tests|solution|logs|localrl|usr(?!/src/))(?:/|$))")


@dataclass
class Image:
    """What a task's Dockerfile sets up: the working folder, files and environment variables."""

    workdir: str = WORKDIR
    copies: list[tuple[Path, str]] = field(default_factory=list)
    """Files and folders, with their places in the work folder."""
    variables: dict[str, str] = field(default_factory=dict)


def read_dockerfile(folder: Path) -> Image:
    """With no Dockerfile, the folder's files are the work folder's. Raises ValueError for what needs an image."""
    if not (folder / "Dockerfile").is_file():
        return Image(copies=[(folder, "")])
    with open_text(folder / "Dockerfile") as stream:
        text = re.sub(r"\\[ \t]*\n", " ", re.sub(r"(?m)^\s*#.*\n?", "", stream.read()))
    image, here, copies = Image(), "/", []
    for line in filter(None, map(str.strip, text.splitlines())):
        word, *rest = line.split(maxsplit=1)
        word, argument = word.upper(), "".join(rest)
        if word in _WITHOUT_EFFECT:
            continue
        if word == "FROM" and _STOCK.fullmatch(argument.split()[-1] if argument else ""):
            continue
        if word not in ("WORKDIR", "ENV", "COPY") or "$" in argument or "--from" in argument:
            raise ValueError(f"has '{line[:60]}'")
        words = json.loads(argument) if argument.startswith("[") else shlex.split(argument)
        if word == "WORKDIR":
            image.workdir = here = posixpath.normpath(posixpath.join(here, *words))
        elif word == "ENV":
            pairs = (
                [w.partition("=")[::2] for w in words]
                if "=" in "".join(words[:1])
                else [(words[0], " ".join(words[1:]))]
            )
            image.variables |= dict(pairs)
        else:
            *sources, target = [word for word in words if not word.startswith("--")]
            copies += [(path, posixpath.join(here, target)) for source in sources for path in _matches(folder, source)]
    if _TAKEN.match(image.workdir):
        raise ValueError(f"works in {image.workdir}")
    image.copies = [(source, _place(source, target, image.workdir)) for source, target in copies]
    return image


def _matches(folder: Path, pattern: str) -> list[Path]:
    pattern = posixpath.normpath(pattern.lstrip("/") or ".")
    found = [folder] if pattern == "." else sorted(folder.glob(pattern))
    if not found or not all(path.resolve().is_relative_to(folder.resolve()) for path in found):
        raise ValueError(f"copies {pattern}, which is not in {folder.name}/")
    return found


def _place(source: Path, target: str, workdir: str) -> str:
    into_folder = target.endswith(("/", "/.")) or posixpath.normpath(target) == workdir
    place = Path(posixpath.normpath(target), source.name if source.is_file() and into_folder else "")
    if not place.is_relative_to(workdir):
        raise ValueError(f"copies to {place}, outside {workdir}")
    return place.relative_to(workdir).as_posix()
