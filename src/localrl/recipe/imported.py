"""The user's own files that a Python file imports. They are part of a recipe as much as the file that it names."""

import ast
from collections.abc import Iterator
from pathlib import Path

from localrl.files import open_text


def imported_files(path: Path) -> list[Path]:
    """Those beside it or in packages there, and what they import in turn. Nothing is run."""
    found = [path]
    for file in found:
        found += [one for one in dict.fromkeys(_named_in(file, path.parent)) if one.is_file() and one not in found]
    return sorted(found[1:])


def _named_in(file: Path, root: Path) -> Iterator[Path]:
    try:
        with open_text(file) as stream:
            tree = ast.parse(stream.read())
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
