"""Which weights a base model has. An adapter records them, as on other weights it would fail in silence."""

import hashlib
from functools import cache
from pathlib import Path

from localrl.errors import InputError
from localrl.files import fingerprint, read_json
from localrl.models.source import FORMAT, TRAINING_MARK, fetch_weights, open_text_config

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def base_record(model: str) -> dict[str, str | None]:
    """The `digest` of a model's weights, and its `revision` if it is from the hub. The weights are on this disk."""
    from transformers.utils import cached_file

    folder = Path(str(cached_file(model, "config.json", local_files_only=True))).parent
    files = next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHTS)), [])
    digests = [_sha256(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return {"digest": fingerprint(digests), "revision": None if Path(model).exists() else folder.name}


def require_own_base(adapter: Path, model: str) -> None:
    """An adapter that another tool or release 0.1 trained has no record, and is taken on trust."""
    mark = adapter / TRAINING_MARK
    if not (trained_on := read_json(mark, FORMAT).get("base") if mark.is_file() else None):
        return
    _fetch_once(model)
    if base_record(model)["digest"] == trained_on["digest"]:
        return
    advice = "Put the old weights back, or name their folder with model.name."
    if revision := trained_on["revision"]:
        advice = f"Fetch them with `hf download NAME --revision {revision} --local-dir DIR`, and set model.name=DIR."
    raise InputError(f"{model} has other weights than the base that {adapter} was trained on. {advice}")


def hub_revision(model: str) -> str | None:
    """It needs no weights. A folder has none."""
    return getattr(open_text_config(model), "_commit_hash", None)


_fetch_once = cache(fetch_weights)


@cache
def _sha256(file: Path, size: int, modified: int) -> str:
    """The hub's cache names a large file by its SHA-256."""
    if file.parent.name == "blobs" and len(file.name) == 64:
        return file.name
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
