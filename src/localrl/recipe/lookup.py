"""Finds the recipes, reward functions and export presets that ship with localrl, or a user's own."""

from pathlib import Path
from typing import Literal

from localrl.errors import InputError, suggest

Kind = Literal["recipes", "reward_fns", "export"]
_SUFFIX = {"recipes": ".yaml", "reward_fns": ".py", "export": ".yaml"}
_NOUN = {"recipes": "recipe", "reward_fns": "reward function", "export": "export preset"}


def bundled_folder(kind: Kind) -> Path:
    package = Path(__file__).parents[1]
    in_wheel = package / "_bundled"
    return (in_wheel if in_wheel.is_dir() else package.parents[1]) / kind


def bundled(kind: Kind) -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled_folder(kind).glob(f"*{_SUFFIX[kind]}"))}


def find(kind: Kind, name: str) -> Path:
    """The file at the path `name`, or else the bundled file of that name."""
    path = Path(name).expanduser()
    if path.is_file():
        return path.absolute()
    known = bundled(kind)
    if name in known:
        return known[name]
    if path.is_dir():
        raise InputError(f"{name} is a folder. Name a {_SUFFIX[kind]} file in it.")
    if path.suffix in (_SUFFIX[kind], ".yml") or len(path.parts) > 1:
        raise InputError(f"The file {name} does not exist.")
    raise InputError(f"No bundled {_NOUN[kind]} is named '{name}'. {suggest(name, known)}")
