"""The model card, and the harness that the scores on it belong to."""

import re
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader

from localrl import console
from localrl.export.ledger import Entry
from localrl.export.presets import plain_name
from localrl.export.subject import Subject
from localrl.files import fingerprint, remove, staged, write_json, write_text
from localrl.recipe import yaml_io
from localrl.recipe.lookup import bundled_folder
from localrl.recipe.paths import path_settings
from localrl.records import titled

FORMAT = 1
_SEAL = "\n<!-- localrl rewrites this card until it is edited: "


def write_card(subject: Subject, builds: Sequence[Entry], folder: Path) -> None:
    if edited_card(folder) is None:
        text = card_text(subject, builds)
        write_text(folder / "README.md", f"{text}{_SEAL}{fingerprint(text)} -->\n")
    else:
        console.warn(
            f"{folder / 'README.md'} has been edited, so it is not brought up to date. Delete it for a new one."
        )
    if subject.driver:
        with staged(folder / "harness") as partial:
            _write_harness(subject, partial)
    else:
        remove(folder / "harness")


def edited_card(folder: Path) -> str | None:
    path = folder / "README.md"
    whole = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    text, _, seal = whole.rpartition(_SEAL)
    return whole if whole and seal != f"{fingerprint(text)} -->\n" else None


def card_text(subject: Subject, builds: Sequence[Entry]) -> str:
    jinja = Environment(loader=FileSystemLoader(bundled_folder("export") / "templates"), keep_trailing_newline=True)
    jinja.trim_blocks = jinja.lstrip_blocks = True
    jinja.filters["fenced"] = _fenced
    base = subject.recipe.model.name
    return jinja.get_template("card.md.jinja").render(
        name=plain_name(base),
        hub_base=None if Path(base).is_absolute() else base,
        recipe=subject.recipe,
        rules=subject.driver.rules if subject.driver else None,
        stage=subject.stage,
        advice=_advice(subject),
        scores=subject.scores if subject.stage in subject.scores else {},
        builds=builds,
        paths={entry["format"]: entry["path"] for entry in reversed(builds)},
    )


def _write_harness(subject: Subject, folder: Path) -> None:
    """These files may be published, so they name no folder of the user's, and never turn the sandbox off."""
    assert subject.driver
    recipe, rules = subject.recipe, subject.driver.rules
    prompts = {"system": rules.system, "actions": recipe.agent.actions, "thinking": recipe.agent.thinking}
    write_json(
        folder / "prompts.json",
        FORMAT,
        prompts | {"tools": list(rules.actions.offered), "after_task": _advice(subject)},
    )
    subject.experience.publish(folder / "experience.json")
    kept = recipe.model_dump(include={"seed", "env", "agent", "harness"})
    kept["env"] = {key: value for key, value in kept["env"].items() if key not in ("data", "sandbox")}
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


def _advice(subject: Subject) -> dict[str, str]:
    """By kind of task, what follows the task's text."""
    kept = subject.experience.scaffolds.items() if subject.recipe.harness.scaffolds else ()
    return {kind: titled({"scaffold": one.scaffold.text}) for kind, one in kept if one.scaffold}


def _fenced(text: str) -> str:
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{fence}text\n{text}\n{fence}"
