"""Pushes an export to the Hugging Face Hub. There too, localrl replaces only what it wrote and nobody has edited."""

import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import httpx

from localrl import console
from localrl.errors import InputError, RunError
from localrl.export import manifest
from localrl.export.manifest import BuildEntry, Manifest
from localrl.files import digest, read_json, read_text, write_json, write_text
from localrl.harness.experience import Experience
from localrl.recipe import yaml_io
from localrl.runs.redaction import Redactor

_CARD, _SECOND_CARD = "README.md", "MODEL_CARD.md"
_FAILURES = (ValueError, OSError, RuntimeError, httpx.HTTPError)


class Repository:
    """A model repository as it is now. Opening it refuses one that no export may be pushed to."""

    def __init__(self, name: str, allow_public: bool) -> None:
        from huggingface_hub import HfApi
        from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

        self.name, self._api = name, HfApi()
        try:
            validate_repo_id(name)
            if "/" not in name:
                raise ValueError("Write USER/NAME.")
            token = self._api.whoami().get("auth", {}).get("accessToken", {})
            info = self._api.model_info(name, files_metadata=True) if self._api.repo_exists(name) else None
            self._commit = info.sha if info else None
            self._files = {file.rfilename: file for file in (info.siblings if info else None) or ()}
            self._pushed = self._download(manifest.NAME, _ledger_in) if manifest.NAME in self._files else {}
        except _FAILURES as error:
            raise InputError(
                f"Cannot push to {name}. It needs a valid name, and `hf auth login`. {_cause(error)}"
            ) from None
        if token.get("role") == "read":
            raise InputError(
                f"Cannot push to {name} with a read-only token. Run `hf auth login` with one that can write."
            )
        if self._files.keys() - {".gitattributes", _CARD} and not self._pushed.get("builds"):
            raise InputError(
                f"{name} holds other files, whose weights could be loaded in place of these. Name a new one."
            )
        if info and not info.private and not allow_public:
            raise InputError(
                f"{name} is public, and an export holds the model's experience and system prompt. "
                "To publish them, add export.allow_public=true."
            )

    def require_model(self, identity: str | None) -> None:
        """`identity` is None for an adapter that is yet to be trained."""
        if any(build.get("adapter_digest") != identity for build in self._pushed.get("builds", ())):
            raise InputError(f"{self.name} holds another model. Name a new repository.")

    def push(self, local: Manifest, builds: Sequence[BuildEntry], card: Callable[[Sequence[BuildEntry]], str]) -> None:
        """One commit, which takes the place of the last push."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        try:
            with tempfile.TemporaryDirectory() as scratch:
                card_name = _CARD if self._is_free(_CARD) else _SECOND_CARD
                content = _content(local, builds, card, card_name, Path(scratch))
                stale = sorted(self._files.keys() & self._pushed.get("files", {}).keys() - content.keys())
                for name in sorted(content.keys() - {manifest.NAME}):
                    if not self._is_free(name) and self._digest(name) != digest(content[name]):
                        raise InputError(
                            f"{name} in {self.name} is not as localrl pushed it. "
                            "Delete it there, or name a new repository."
                        )
                operations: list[Any] = [CommitOperationAdd(name, path) for name, path in content.items()]
                operations += [CommitOperationDelete(name) for name in stale if self._is_free(name)]
                created = self._api.create_repo(self.name, private=True, exist_ok=True)
                self._api.create_commit(
                    created.repo_id, operations, commit_message="Add an export from localrl", parent_commit=self._commit
                )
        except _FAILURES as error:
            raise RunError(_cause(error)) from None
        kept = f" Its {_CARD} is not localrl's, so the card is {card_name}." if card_name != _CARD else ""
        console.say(f"Pushed to {created.url}{kept}")

    def _is_free(self, name: str) -> bool:
        return name not in self._files or self._digest(name) == self._pushed.get("files", {}).get(name)

    def _digest(self, name: str) -> str:
        """The hub lists the SHA-256 of large files, of which our digests are the start."""
        large = self._files[name].lfs
        return str(large.sha256[:16] if large else self._download(name, digest))

    def _download(self, name: str, read: Callable[[Path], Any]) -> Any:
        with tempfile.TemporaryDirectory() as cache:
            return read(Path(self._api.hf_hub_download(self.name, name, revision=self._commit, cache_dir=cache)))


def _ledger_in(path: Path) -> dict[str, Any]:
    try:
        return read_json(path, manifest.FORMAT)
    except InputError:
        return {}


def _content(
    local: Manifest,
    builds: Sequence[BuildEntry],
    card: Callable[[Sequence[BuildEntry]], str],
    card_name: str,
    scratch: Path,
) -> dict[str, Path]:
    """By its name on the hub, each file. The first merged or FP8 build goes to the root, where runtimes look.

    Files that a person added are left out. The model's own files go as they were checked, and the rest is redacted.
    """
    root = next((entry for entry in builds if entry["format"] in ("merged", "fp8")), None)
    placed = [entry | {"path": "."} if entry is root else entry for entry in builds]
    redact, content = Redactor(), dict[str, Path]()
    for entry, there in zip(builds, placed, strict=True):
        written = local.written(path := local.folder / entry["path"])  # Release 0.1 listed none.
        for file in (file for file in manifest.files_of(path) if not written or local.name_of(file) in written):
            content[Path(there["path"], file.relative_to(path)).as_posix()] = file
    texts = [name for name in content if Path(name).name == "Modelfile"] + [*local.written(local.folder / "harness")]
    for name in (name for name in texts if (local.folder / name).is_file()):
        _copy_redacted(local.folder / name, scratch / name, redact)
        content[name] = scratch / name
    if (experience := scratch / "harness/experience.json").is_file():
        Experience.load(experience).publish(experience)  # Anew, as Markdown's escapes could hide a secret's form.
    else:
        content.pop("harness/experience.md", None)
    write_text(content.setdefault(card_name, scratch / card_name), redact(card(placed)))
    files = {name: digest(path) for name, path in content.items()}
    write_json(scratch / manifest.NAME, manifest.FORMAT, {"builds": redact(placed), "files": files})
    return content | {manifest.NAME: scratch / manifest.NAME}


def _copy_redacted(source: Path, target: Path, redact: Redactor) -> None:
    """Data is redacted value by value, so that it still parses."""
    text = read_text(source)
    if source.suffix == ".json":
        text = json.dumps(redact(json.loads(text)), indent=2) + "\n"
    else:
        text = yaml_io.dump(redact(yaml_io.parse(text, str(source)))) if source.suffix == ".yaml" else redact(text)
    write_text(target, text)


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
