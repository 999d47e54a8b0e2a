"""The chat templates that `model.chat_template` can name."""

from importlib.util import find_spec
from pathlib import Path

from localrl.errors import InputError, suggest
from localrl.files import read_text


def bundled_templates() -> dict[str, Path]:
    """localrl's own, and those that TRL ships. Its variants for training are not what runtimes use."""
    trl = find_spec("trl")
    assert trl and trl.origin
    folders = (Path(trl.origin).with_name("chat_templates"), Path(__file__).with_name("templates"))
    files = (file for folder in folders for file in sorted(folder.glob("*.jinja")))
    return {file.stem: file for file in files if not file.stem.endswith("_training")}


def read_template(name: str) -> str:
    """`name` is a bundled template's, or a file's absolute path."""
    bundled = bundled_templates()
    if name not in bundled and not Path(name).is_absolute():
        raise InputError(
            f"model.chat_template: '{name}' is neither a .jinja file nor a bundled template. {suggest(name, bundled)}"
        )
    if not (text := read_text(bundled.get(name, Path(name)))).strip():
        raise InputError(f"model.chat_template: {name} is empty.")
    return text
