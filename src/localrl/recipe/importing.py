"""Imports the Python files that a recipe names."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from localrl.errors import InputError


def import_file(path: Path, key: str) -> ModuleType:
    """`key` is the setting that names it."""
    spec = importlib.util.spec_from_file_location(f"localrl_{key.replace('.', '_')}", path)
    if spec is None or spec.loader is None:
        raise InputError(f"{key}: {path} is not a Python file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"{key}: importing {path} raised {type(error).__name__}: {error}") from None
    return module


def import_callable(module: ModuleType, name: str, key: str, kind: str = "function") -> Callable[..., Any]:
    found: Callable[..., Any] | None = getattr(module, name, None)
    if found is None or not callable(found):
        raise InputError(f"{key}: {module.__file__} has no {kind} named '{name}'.")
    return found
