"""Copies the repository's address from pyproject.toml into each notebook's badge and first cell."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def repository() -> str:
    address: str = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["urls"]["Repository"]
    return address.rstrip("/")


def pointed_at(address: str, notebook: str) -> str:
    """`notebook` is the file's text, in which quotes are escaped."""
    notebook = re.sub(r'(?<=REPOSITORY = \\")[^\\]+', address, notebook)
    return re.sub(r"(?<=google\.com/github/)\S+?(?=/blob/)", address.removeprefix("https://github.com/"), notebook)


if __name__ == "__main__":
    for path in ROOT.glob("notebooks/*.ipynb"):
        path.write_text(pointed_at(repository(), path.read_text(encoding="utf-8")), encoding="utf-8")
