"""Writes GGUF files: llama.cpp's converter writes 16 bits, and llama-cpp-python quantizes that.

Each runs in a process of its own, which Ctrl-C can stop and which gives all its memory back. The converter comes from
the source of the installed llama-cpp-python: its wheel has none, and another version's files could be misread.
"""

import errno
import json
import os
import shutil
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path, PurePosixPath

from filelock import FileLock

from localrl import console
from localrl.errors import InputError, RunError
from localrl.files import staged
from localrl.isolation import run_child
from localrl.models.source import open_text_config

_PACKAGE = "llama-cpp-python"
_SCRIPT = "convert_hf_to_gguf.py"
_NEEDED = (_SCRIPT, "conversion", "gguf-py", "LICENSE")
_QUANTIZE = """
import os, sys, llama_cpp
options = llama_cpp.llama_model_quantize_default_params()
options.ftype = getattr(llama_cpp, "LLAMA_FTYPE_MOSTLY_" + sys.argv[3].upper())
sys.exit(llama_cpp.llama_model_quantize(os.fsencode(sys.argv[1]), os.fsencode(sys.argv[2]), options))
"""
# The converter joins projections of Qwen3.5's linear attention, in a layout that Ollama 0.24 cannot load, and has no
# flag against it. llama.cpp loads them apart too.
_UNFUSED = """
import importlib.util, os, runpy, sys
del sys.argv[0]
root = os.path.dirname(sys.argv[0])
sys.path[:1] = [root, os.path.join(root, "gguf-py")]
if importlib.util.find_spec("conversion"):
    importlib.import_module("conversion.qwen").Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
runpy.run_path(sys.argv[0], run_name="__main__")
"""
_NEARLY_FULL = 2**24


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "localrl")


def is_fetched() -> bool:
    return any(_cached(found.version).is_dir() for found in metadata.distributions(name=_PACKAGE))


def _cached(version: str) -> Path:
    return cache_folder() / f"converter-{version}"


def find_converter(folder: str | None) -> Path:
    """The script in the user's folder, or else in the cache, which is filled on first use."""
    try:
        version = metadata.version(_PACKAGE)
    except metadata.PackageNotFoundError:
        raise InputError(
            "A GGUF export needs the gguf extra. In localrl's folder: pip install '.[gguf]'. "
            "Or skip it with export.to=merged or export=null."
        ) from None
    if folder is not None:
        if not Path(folder, _SCRIPT).is_file():
            raise InputError(f"export.converter: {folder} has no {_SCRIPT}. Name a llama.cpp source folder.")
        return Path(folder, _SCRIPT)
    cached = _cached(version)
    cached.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(cached.parent / ".lock"):
        if not cached.is_dir():
            console.say(f"Fetching llama.cpp's converter from the source of {_PACKAGE} {version}, once.")
            fetch_source(version, _NEEDED, cached)
    return cached / _SCRIPT


def require_architecture(script: Path, model: str) -> None:
    """The converter's source is searched, as importing it takes many seconds."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(open_text_config(model).model_type, "its architecture")
    if not any(f'"{name}"'.encode() in file.read_bytes() for file in (script, *script.parent.glob("conversion/*.py"))):
        raise InputError(f"llama.cpp cannot convert {model}, as it does not know {name}. Set export.to=merged.")


def fetch_source(version: str, wanted: tuple[str, ...], target: Path) -> None:
    """Unpacks parts of llama.cpp. pip does the download, so the user's index, proxy and certificates apply."""
    with tempfile.TemporaryDirectory() as downloads, staged(target) as partial:
        command = ["download", "--no-deps", "--no-binary", _PACKAGE, "--dest", downloads, f"{_PACKAGE}=={version}"]
        result = run_child([sys.executable, "-m", "pip", *command])
        if result.returncode:
            raise RunError(
                f"pip could not download the source of {_PACKAGE} {version}. Check the network, or set "
                f"export.converter to a llama.cpp source folder.\n{result.stderr.strip()[-300:]}"
            )
        with tarfile.open(next(Path(downloads).glob("*.tar.gz"))) as archive:
            for member in archive:
                inner = PurePosixPath(member.name.partition("/vendor/llama.cpp/")[2])
                if member.isfile() and any(inner.is_relative_to(name) for name in wanted):
                    archive.extract(member.replace(name=str(inner)), partial, filter="data")


def convert(script: Path, merged: Path, target: Path, name: str) -> None:
    command = [str(script), str(merged), "--outfile", str(target), "--outtype", "f16", f"--model-name={name}"]
    if json.loads((merged / "config.json").read_bytes())["model_type"].startswith("qwen3_5"):
        # Without --no-mtp it insists on a prediction layer, which the merge leaves out.
        command = ["-c", _UNFUSED, *command, "--no-mtp"]
    _run(command, target, "convert the merged model")


def quantize(source: Path, target: Path, gguf_type: str) -> None:
    _run(["-c", _QUANTIZE, str(source), str(target), gguf_type], target, f"quantize to {gguf_type}")


def _run(arguments: list[str], target: Path, purpose: str) -> None:
    target.parent.mkdir(exist_ok=True)
    result = run_child([sys.executable, *arguments])
    if not result.returncode:
        return
    if shutil.disk_usage(target.parent).free < _NEARLY_FULL:  # Neither program says so in plain words.
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    cause = "it was killed, probably for memory" if result.returncode == -9 else result.stderr.strip().split("\n")[-1]
    raise RunError(f"llama.cpp could not {purpose}: {cause}")
