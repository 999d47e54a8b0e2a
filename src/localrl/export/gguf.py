"""GGUF files: llama.cpp's converter writes 16 bits, and llama-cpp-python quantizes that.

Each runs in a process of its own, which Ctrl-C can stop and which gives all its memory back.
"""

import errno
import json
import os
import shutil
import sys
from pathlib import Path

from localrl.errors import RunError
from localrl.isolation import run_child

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
