"""What a build does when a request says nothing: it samples, and thinks or not, as it did when it was scored."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MARK = "{# localrl: as the model was trained #}"
_GENERATION = "generation_config.json"
_WHOLE_DISTRIBUTION = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_FIXED_DATE = re.compile(r'set date_string = "[\w ]+"')


def sampling(temperature: float) -> dict[str, Any]:
    """For `generation_config.json`. vLLM reads the temperature, and not `do_sample`."""
    return {"do_sample": temperature > 0, "temperature": temperature} | (_WHOLE_DISTRIBUTION if temperature else {})


def set_default_thinking(folder: Path, thinks: bool) -> None:
    """In a model folder's templates. A request can still ask for the other mode."""
    default = f"{{% if enable_thinking is not defined %}}{_set_thinking(thinks)}{{% endif %}}"
    for path in folder.rglob("*.jinja"):
        if "enable_thinking" in path.read_text(encoding="utf-8"):
            _prepend(path, [default])


@contextmanager
def own_files(merged: Path, names: Iterable[str]) -> Iterator[Path]:
    """A merged folder less what a person has added to it. Its weights are links, and the rest is a copy."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            (path := Path(scratch, merged.name, name)).parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".safetensors":
                path.symlink_to((merged / name).absolute())
            else:
                shutil.copyfile(merged / name, path)
        yield Path(scratch, merged.name)


def fit_to_llama_cpp(folder: Path, thinks: bool) -> None:
    """For a copy that is to be converted. In llama.cpp, and so in Ollama, a default is not enough.

    It turns thinking on wherever a template has a place for it, gives templates today's date, and has a top-k, a top-p
    and a min-p of its own.
    """
    generation = json.loads((folder / _GENERATION).read_bytes()) | _WHOLE_DISTRIBUTION
    (folder / _GENERATION).write_text(json.dumps(generation), encoding="utf-8")
    for path in folder.rglob("*.jinja"):
        template = path.read_text(encoding="utf-8")
        lines = [_set_thinking(False)] if "enable_thinking" in template and not thinks else []
        if "strftime_now" not in template:
            lines += [f"{{% {statement} %}}" for statement in _FIXED_DATE.findall(template)[:1]]
        if lines:
            _prepend(path, lines)


def _set_thinking(thinks: bool) -> str:
    return f"{{% set enable_thinking = {str(thinks).lower()} %}}"


def _prepend(path: Path, statements: list[str]) -> None:
    """Chat templates are rendered with `trim_blocks`, so the line break after a statement writes nothing."""
    path.write_bytes("".join([MARK, *statements, "\n"]).encode() + path.read_bytes())
