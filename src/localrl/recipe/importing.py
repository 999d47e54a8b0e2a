"""Imports the Python files that a recipe names, and finds the user's other files that those import."""

import ast
import importlib.util
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from localrl.errors import InputError
from localrl.files import digest, fingerprint, read_text
from localrl.recipe.lookup import bundled_folder

_imported: dict[Path, tuple[str, ModuleType]] = {}


def import_file(path: Path, key: str) -> ModuleType:
    """`key` is the setting that names it. A file is imported once, and again if it has been edited."""
    if path.suffix != ".py":
        raise InputError(f"{key}: {path} is not a Python file.")
    content = digest(path)
    if path not in _imported or _imported[path][0] != content:
        try:
            _imported[path] = content, import_as(path, _name_for(path))
        except (Exception, SystemExit) as error:
            raise InputError(f"{key}: importing {path} raised {type(error).__name__}: {error}") from None
    return _imported[path][1]


def import_as(path: Path, name: str) -> ModuleType:
    """It can import the files beside it, which never hide an installed package."""
    if str(path.parent) not in sys.path and not _is_bundled(path):
        sys.path.append(str(path.parent))
    code = compile(read_text(path), path, "exec", dont_inherit=True)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(code, vars(module))
    return module


def import_callable(module: ModuleType, name: str, key: str, kind: str = "function") -> Callable[..., Any]:
    found: Callable[..., Any] | None = getattr(module, name, None)
    if found is None or not callable(found):
        own = [one for one, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        listed = f" It defines {', '.join(own)}." if own else ""
        raise InputError(f"{key}: {module.__file__} has no {kind} named '{name}'.{listed}")
    return found


def imported_files(path: Path) -> list[Path]:
    """Those beside it or in packages there, and what they import in turn. Nothing is run."""
    found = [path]
    for file in found:
        found += [one for one in dict.fromkeys(_named_in(file, path.parent)) if one.is_file() and one not in found]
    return sorted(found[1:])


def _named_in(file: Path, root: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(read_text(file))
    except (SyntaxError, ValueError):  # Importing it will say more.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names, folder = [alias.name for alias in node.names], root
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
            folder = file.parents[min(node.level, len(file.parents)) - 1] if node.level else root
        else:
            continue
        for parts in (name.strip(".").split(".") for name in names):
            for module in (folder.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)):
                yield from (module.with_suffix(".py"), module / "__init__.py")


def _name_for(path: Path) -> str:
    """Its own, so that a file beside it gets the same classes by importing it, unless another module has that."""
    name = path.stem
    if name.isidentifier() and not _is_bundled(path):
        if name in sys.modules:
            holder = getattr(sys.modules[name], "__file__", None)
        else:
            holder = spec.origin if (spec := importlib.util.find_spec(name)) else str(path)
        if holder == str(path):
            return name
    return f"localrl_{fingerprint(str(path))}"


def _is_bundled(path: Path) -> bool:
    return path.parent == bundled_folder("reward_fns")
