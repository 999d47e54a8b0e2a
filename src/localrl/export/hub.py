"""Pushes an export to the Hugging Face Hub."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import httpx

from localrl import console
from localrl.errors import InputError, RunError
from localrl.export import ledger
from localrl.export.ledger import Entry


def require_access(repo: str) -> None:
    from huggingface_hub import HfApi
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(repo)
        if "/" not in repo:
            raise ValueError("Write USER/NAME.")
        token = HfApi().whoami().get("auth", {}).get("accessToken", {})
        files = set(HfApi().list_repo_files(repo)) if HfApi().repo_exists(repo) else set()
    except (ValueError, OSError, httpx.HTTPError) as error:
        raise InputError(
            f"Cannot push to {repo}. It needs a valid name, and `hf auth login`. {_cause(error)}"
        ) from None
    if token.get("role") == "read":
        raise InputError(f"Cannot push to {repo} with a read-only token. Run `hf auth login` with one that can write.")
    if files - {".gitattributes", "README.md"} and ledger.NAME not in files:
        raise InputError(f"{repo} holds other files, whose weights could be loaded in place of these. Name a new one.")


def push(repo: str, folder: Path, builds: Sequence[Entry], card: Callable[[Sequence[Entry]], str]) -> None:
    """One commit. The first merged or FP8 build goes to the root, where transformers and vLLM look for a model."""
    from huggingface_hub import CommitOperationAdd, HfApi

    root = next((entry for entry in builds if entry["format"] in ("merged", "fp8")), None)
    placed = [entry | {"path": "."} if entry is root else entry for entry in builds]
    content: dict[str, Path | bytes] = {
        "README.md": card(placed).encode(),
        ledger.NAME: json.dumps({"format": ledger.FORMAT, "builds": placed}, indent=2).encode(),
    }
    moves = {entry["path"]: there["path"] for entry, there in zip(builds, placed, strict=True)} | {"harness": "harness"}
    for here, there in moves.items():
        for file in ledger.files_of(folder / here):
            content[Path(there, file.relative_to(folder / here)).as_posix()] = file
    try:
        api = HfApi()
        created = api.create_repo(repo, private=True, exist_ok=True)
        operations = [CommitOperationAdd(name, data) for name, data in content.items()]
        api.create_commit(created.repo_id, operations, commit_message="Add an export from localrl")
    except (OSError, RuntimeError, httpx.HTTPError) as error:
        raise RunError(f"The builds are in {folder}, but pushing them failed. {_cause(error)}") from None
    console.say(f"Pushed to {created.url}")


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
