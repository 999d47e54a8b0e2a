"""From a file, a folder or the name of a dataset on the Hugging Face Hub to rows."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from localrl import console
from localrl.errors import InputError
from localrl.files import files_in, open_text, read_json, write_json
from localrl.recipe.paths import is_hub_data
from localrl.rows.csv_files import csv_rows
from localrl.rows.json_files import json_rows
from localrl.rows.parquet_files import parquet_rows
from localrl.rows.row import Row
from localrl.rows.workbooks import workbook_rows

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj", ".csv", ".tsv", ".parquet", ".xlsx", ".xlsm")
FORMAT = 1


def files_of(source: str) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_dir():
        files = [file for file in files_in(path) if file.name.lower().removesuffix(".gz").endswith(_SUFFIXES)]
        files = [file for file in files if not file.name.startswith("~$")]  # Excel's lock on an open workbook.
        if not files:
            raise InputError(f"{path} holds no file that ends in {', '.join(_SUFFIXES)}.")
        return files
    if path.is_file():
        return [path]
    if is_hub_data(source) and not path.exists():
        return _hub_files(source)
    raise InputError(f"There is no file or folder at {path}.")


def rows_of(path: Path) -> Iterator[Row]:
    try:
        with path.open("rb") as stream:
            magic = stream.read(4)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if magic == b"PAR1" or path.suffix.lower() == ".parquet":
        return parquet_rows(path)
    if magic == b"\xd0\xcf\x11\xe0":
        raise InputError(f"{path} is an old or password-protected Office file. Save it as CSV or as plain .xlsx.")
    if magic == b"PK\x03\x04" or path.suffix.lower() in (".xlsx", ".xlsm"):
        return workbook_rows(path)
    return csv_rows(path) if _is_csv(path) else json_rows(path)


def _is_csv(path: Path) -> bool:
    name = path.name.lower().removesuffix(".gz")
    if name.endswith(_SUFFIXES):
        return name.endswith((".csv", ".tsv"))
    with open_text(path) as stream:
        return not stream.read(4096).lstrip().startswith(("{", "["))


def _hub_files(source: str) -> list[Path]:
    """`owner/name`, `owner/name:split` or `owner/name:config:split`. If the hub fails, a cached copy is read."""
    name, *parts = source.split(":")
    config, split = [None, *parts][-2:] if parts else (None, "train")
    assert split is not None
    try:
        files = _downloaded(name, config, split)
    except InputError:
        raise
    except Exception as error:  # The two libraries and their HTTP client raise a dozen unrelated kinds.
        with suppress(Exception):
            files = _listed(name, config, split) or _from_arrow(name, config, split)
            console.say(f"The hub did not give {source}, so the cached copy is read.")
            return files
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"There is no file or folder {source}, and it cannot be read from the hub: {cause}") from None
    with suppress(OSError):  # The cache may be read-only.
        write_json(_folder(name, config, split) / "files.json", FORMAT, {"files": list(map(str, files))})
    return files


def _downloaded(name: str, config: str | None, split: str) -> list[Path]:
    """The files are read by our own readers, as Arrow would force the tools of all rows into one type."""
    import datasets
    from huggingface_hub import HfFileSystem, hf_hub_download

    if (splits := datasets.load_dataset_builder(name, config).config.data_files) is None:
        raise ConnectionError("it is out of reach, and the cache lacks this split.")
    if split not in splits:
        raise InputError(f"{name} has no split '{split}'. It has: {', '.join(map(str, splits))}.")
    places: list[Any] = [HfFileSystem().resolve_path(address) for address in splits[split]]
    return [Path(hf_hub_download(p.repo_id, p.path_in_repo, repo_type="dataset", revision=p.revision)) for p in places]


def _listed(name: str, config: str | None, split: str) -> list[Path]:
    """The files of the last whole download. The cache alone does not say whether a split has further shards."""
    listing = _folder(name, config, split) / "files.json"
    files = list(map(Path, read_json(listing, FORMAT)["files"])) if listing.is_file() else []
    return files if all(file.is_file() for file in files) else []


def _from_arrow(name: str, config: str | None, split: str) -> list[Path]:
    """What `datasets.load_dataset` has cached for another program."""
    from datasets.packaged_modules.cache.cache import Cache

    cached = Cache(repo_id=name, dataset_name=name.partition("/")[2], config_name=config, version="auto", hash="auto")
    cached.as_dataset(split).to_parquet(file := _folder(name, config, split) / "rows.parquet")
    return [file]


def _folder(name: str, config: str | None, split: str) -> Path:
    from huggingface_hub import cached_assets_path

    return cached_assets_path("localrl", name, f"{config or 'default'}.{split}")
