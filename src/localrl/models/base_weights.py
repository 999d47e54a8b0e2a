"""Which weights a base model has. An adapter records them, as on other weights it would fail in silence."""

import hashlib
from functools import cache
from pathlib import Path

from localrl.errors import InputError
from localrl.files import fingerprint, read_json
from localrl.models.source import FORMAT, TRAINING_MARK, fetch_weights, open_text_config

BaseRecord = dict[str, str | None]
"""The `digest` of a model's weights, and its `revision` if it is from the hub."""
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def base_record(model: str) -> BaseRecord:
    """It downloads the weights of a hub model, where they are not on this disk."""
    if not (files := _weight_files(model)):
        fetch_weights(model)
        files = _weight_files(model)
    digests = [_sha256(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    revision = files[0].parent.name if files and not Path(model).exists() else None
    return {"digest": fingerprint(digests), "revision": revision}


def require_own_base(adapter: Path, model: str, loaded: BaseRecord | None = None) -> None:
    """`loaded` is the base that is in memory. An adapter from another tool or release 0.1 is taken on trust."""
    mark = adapter / TRAINING_MARK
    trained_on = read_json(mark, FORMAT).get("base") if mark.is_file() else None
    if not trained_on or (loaded or base_record(model))["digest"] == trained_on["digest"]:
        return
    advice = "Put the old weights back, or name their folder with model.name."
    if revision := trained_on["revision"]:
        advice = f"Fetch them with `hf download NAME --revision {revision} --local-dir DIR`, and set model.name=DIR."
    raise InputError(f"{model} has other weights than the base that {adapter} was trained on. {advice}")


def hub_revision(model: str) -> str | None:
    """It needs no weights. A folder has none."""
    return getattr(open_text_config(model), "_commit_hash", None)


def _weight_files(model: str) -> list[Path]:
    from transformers.utils import cached_file

    folder = Path(str(cached_file(model, "config.json", local_files_only=True))).parent
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHTS)), [])


@cache
def _sha256(file: Path, size: int, modified: int) -> str:
    """The hub's cache names a large file by its SHA-256."""
    if file.parent.name == "blobs" and len(file.name) == 64:
        return file.name
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
