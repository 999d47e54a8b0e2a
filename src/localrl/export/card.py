"""The model card, and the harness that the scores on it belong to."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader

from localrl import console
from localrl.errors import InputError
from localrl.export.manifest import BuildEntry, Manifest, runtime_command
from localrl.export.presets import plain_name
from localrl.export.source import ExportSource
from localrl.files import is_sealed, sealed, write_json, write_text
from localrl.recipe import yaml_io
from localrl.recipe.exported import exported_recipe
from localrl.recipe.lookup import bundled_folder
from localrl.recipe.paths import path_settings
from localrl.records import titled
from localrl.rollout.spec import EpisodeSpec

FORMAT = 1


def write_card(source: ExportSource, builds: Sequence[BuildEntry], manifest: Manifest, scratch: Path) -> None:
    folder = manifest.folder
    (harness := scratch / "harness").mkdir(parents=True)
    if source.engine:
        _write_harness(source, source.engine.spec, harness)
    if source.engine or (folder / "harness").is_dir():
        manifest.place(harness, folder / "harness", keeps_edits=True)
        if not any((folder / "harness").iterdir()):
            (folder / "harness").rmdir()
    if edited_card(folder) is None:
        write_text(folder / "README.md", sealed(card_text(source, builds, folder), "card"))
    else:
        console.warn(
            f"{folder / 'README.md'} has been edited, so it is not brought up to date. Delete it for a new one."
        )


def edited_card(folder: Path) -> str | None:
    """Its text, which is empty for a link or a folder of that name that has none."""
    path = folder / "README.md"
    whole = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return whole if os.path.lexists(path) and (path.is_symlink() or not is_sealed(whole, "card")) else None


def card_text(source: ExportSource, builds: Sequence[BuildEntry], folder: Path | None = None) -> str:
    """`folder` is the export, whose harness says what can be run with no recipe."""
    jinja = Environment(loader=FileSystemLoader(bundled_folder("export") / "templates"), keep_trailing_newline=True)
    jinja.trim_blocks = jinja.lstrip_blocks = True
    jinja.filters["fenced"] = _fenced
    base = source.recipe.model.name
    first = {entry["format"]: entry for entry in reversed(builds)}
    playable = next((first[name]["path"] for name in ("gguf", "merged", "fp8") if name in first), ".")
    runnable = (first.get("ollama"), first.get("gguf"), first.get("fp8") or first.get("merged"))
    return jinja.get_template("card.md.jinja").render(
        name=plain_name(base),
        hub_base=None if Path(base).is_absolute() else base,
        recipe=source.recipe,
        spec=source.engine.spec if source.engine else None,
        stage=source.stage,
        advice=_advice(source),
        scores=source.scores if source.stage in source.scores else {},
        builds=builds,
        commands=[runtime_command(one, one["path"], source.max_length) for one in runnable if one],
        target=shlex.quote(playable),
        carried=_carried_recipe(folder) if folder and source.engine else None,
    )


def _carried_recipe(folder: Path) -> dict[str, Any] | None:
    """What a reader's localrl takes from the export, unless it asks for a recipe."""
    try:
        return exported_recipe(folder / "harness" / "recipe.yaml")
    except InputError:
        return None


def _write_harness(source: ExportSource, spec: EpisodeSpec, folder: Path) -> None:
    """These files may be published, so they name no folder of the user's, and never turn the sandbox off."""
    recipe = source.recipe
    prompts = {"system": spec.system, "actions": recipe.agent.actions, "thinking": recipe.agent.thinking}
    tools = list(spec.actions.offered)
    write_json(folder / "prompts.json", FORMAT, prompts | {"tools": tools, "after_task": _advice(source)})
    source.experience.publish(folder / "experience.json")
    kept = recipe.model_dump(include={"seed", "env", "agent", "harness"})
    private = ("data", "sandbox", "command", "url", "grader")
    kept["env"] = {key: value for key, value in kept["env"].items() if key not in private}
    for setting in path_settings({"env": kept["env"]}):
        if setting.is_content:
            setting.set(f"./{Path(setting.value).name}")
    kept["harness"] |= {"experience_file": "experience.json", "consolidator": None}
    if recipe.harness.verify and recipe.harness.verify.by in ("endpoint", "adapter"):
        kept["harness"] |= {"verify": None, "attempts": None}
    kept["eval"] = recipe.eval.model_dump(exclude={"harnesses", "runs", "ablate"}) if recipe.eval else {}
    name = plain_name(recipe.model.name) if Path(recipe.model.name).is_absolute() else recipe.model.name
    kept |= {"model": {"name": name, "max_length": recipe.model.max_length}}
    write_text(folder / "recipe.yaml", yaml_io.dump(kept))


def _advice(source: ExportSource) -> dict[str, str]:
    """By kind of task, what follows the task's text."""
    kept = source.experience.scaffolds.items() if source.recipe.harness.scaffolds else ()
    return {kind: titled({"scaffold": one.scaffold.text}) for kind, one in kept if one.scaffold}


def _fenced(text: str) -> str:
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{fence}text\n{text}\n{fence}"
