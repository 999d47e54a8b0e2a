"""What `track` says of a project folder. It may go to an endpoint, so it leaves out all that is likely private."""

import re
import shutil
import subprocess
import tempfile
from itertools import islice
from pathlib import Path

from localrl.harness.words import keywords
from localrl.records import clipped
from localrl.runs.redaction import Redactor

_MOST_LINES = 30
_MOST_FILES = 20_000
_LONGEST_FILE = 2000
_LONGEST_SECRET = 4000
_GIT_SECONDS = 10
_PRIVATE = re.compile(
    r"(?:^|/)\."
    r"|\.(?:env|pem|key|p8|p12|pfx|ppk|jks|keystore|keytab|kdbx|gpg|ovpn|tfvars|tfstate)(?:[./~]|$)"
    r"|(?:^|/)(?:id_(?:rsa|dsa|ecdsa|ed25519)[^/]*|kubeconfig|htpasswd|netrc)$"
    r"|(?:^|/)served-[^/]*\.jsonl"
    r"|(?:^|[/_.-])(?:secrets?|credentials?|passwords?|(?:api|private)[_-]?keys?|service[_-]?account)"
    r"(?:/|(?:[_.-][^/]*)?\.(?:json|ya?ml|toml|ini|cfg|conf|txt|csv|xml|properties)$|$)",
    re.IGNORECASE,
)
"""Hidden files, those that are named like a store of keys, and our logs, which hold every user's conversations."""


def describe(folder: Path, query: str, redact: Redactor) -> str:
    """With no query, the top of the folder. Otherwise the files that it names, and the text of one that it is."""
    if not shutil.which("git"):
        return "The project is not shown, as there is no git to say which of its files are ignored."
    files, status = _files(folder), _git(folder, "status", "--short", "--branch", "--", ".")
    lines = (status or "").splitlines()
    changes = [line for line in lines if not any(_PRIVATE.search(name.strip('"')) for name in line[3:].split(" -> "))]
    if not query:
        top = sorted({name.partition("/")[0] + name.partition("/")[1] for name in files})
        git = "It is no git repository." if status is None else f"Git status:\n{_some(changes)}"
        parts = [f"The project has {len(files)} files: {_some(top, ', ') or 'none'}", git]
    elif (name := query.strip().removeprefix("./")) in files:
        parts = [f"{name}:", _start_of(folder, name, redact), *(line for line in changes[1:] if name in line)]
    else:
        wanted = set(keywords(query))
        found = sorted(((len(wanted & set(keywords(name))), name) for name in files), key=lambda pair: -pair[0])
        named = [name for shared, name in found if shared and shared == found[0][0]]
        asks_git = bool(wanted & {"git", "status", "changes", "changed", "branch"})
        changes = [line for line in changes if asks_git or wanted & set(keywords(line[3:]))]
        parts = [f"Files: {_some(named, ', ')}"] * bool(named) + [f"Git status:\n{_some(changes)}"] * bool(changes)
    return "\n".join(redact(parts))


def _files(folder: Path) -> list[str]:
    """Outside a repository, an empty one is lent to git, so that the folder's .gitignore files hold there too."""
    listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if (listed := _git(folder, *listing)) is None:
        with tempfile.TemporaryDirectory() as lent:
            _git(folder, "init", "--bare", "--template=", lent)
            junk = ("--exclude=node_modules", "--exclude=__pycache__", "--exclude=.*")
            listed = _git(folder, f"--git-dir={lent}", "--work-tree=.", *listing, *junk)
    names = (name for name in (listed or "").split("\0") if name and not _PRIVATE.search(name))
    # Git names a repository within as a folder.
    shown = (name + inner for name in names for inner in (_files(folder / name) if name.endswith("/") else [""]))
    return sorted(set(islice(shown, _MOST_FILES)))


def _start_of(folder: Path, name: str, redact: Redactor) -> str:
    """It is cut after it is redacted, as half of a key would not be known as one."""
    path = folder / name
    if path.resolve() != folder.resolve() / name or not path.is_file():
        return "[a link, or no longer a file]"
    try:
        with path.open("rb") as stream:
            data = stream.read(_LONGEST_FILE + _LONGEST_SECRET)
    except OSError as error:
        return f"[{error.strerror}]"
    if b"\0" in data:
        return "[not text]"
    is_part = len(data) == _LONGEST_FILE + _LONGEST_SECRET
    text: str = redact((re.sub(rb"\S{1,200}\Z", b"", data) if is_part else data).decode(errors="replace"))
    return text[:_LONGEST_FILE].rstrip() + "\n[it goes on]" * (is_part or len(text) > _LONGEST_FILE)


def _git(folder: Path, *arguments: str) -> str | None:
    """It takes no lock, and starts no monitor that the repository's configuration names."""
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-c", "color.status=false", *arguments]
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, timeout=_GIT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if result.returncode else result.stdout.decode(errors="replace")


def _some(lines: list[str], between: str = "\n") -> str:
    more = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    return between.join([*(clipped(line, 200) for line in lines[:_MOST_LINES]), *more])
