"""Decides which changes to a recipe a run can be resumed with."""

import re
from pathlib import Path
from typing import Any

from localrl.files import digest, fingerprint
from localrl.recipe.environments import has_legacy_prompts
from localrl.recipe.importing import imported_files
from localrl.recipe.paths import path_settings
from localrl.recipe.schema import Recipe, keys_marked
from localrl.recipe.section import MAY_CHANGE, PROMPT_ADDITION
from localrl.recipe.sft import FitSettings
from localrl.recipe.stages import TRAINING_STAGES
from localrl.records import flattened

_CONTENT, _IMPORTS = "content ", ".imports"
_MAY_CHANGE = keys_marked(MAY_CHANGE)

_AFFECT_DEMONSTRATIONS = (
    "seed",
    "env",
    "harness",
    "agent.actions",
    "agent.max_invalid",
    "sft.teacher",
    "sft.demonstrations",
    "sft.scaffolds",
    "sft.mixture",
)

_VERIFIER_TRAINING = tuple(f"verifier.{name}" for name in (*FitSettings.model_fields, "max_tokens", "reasoning"))


def identity(recipe: Recipe) -> dict[str, Any]:
    """The settings by dotted key. Files stand as digests, so that editing one is a change and moving it is not."""
    raw, imports = recipe.model_dump(), {}
    for setting in path_settings(raw):
        if _within(setting.key, "serve", "improve"):  # No run reads them, and logs grow.
            continue
        if setting.is_content and setting.value.endswith(".py") and (files := imported_files(Path(setting.value))):
            imports[setting.key + _IMPORTS] = f"{_CONTENT}{fingerprint([digest(file) for file in files])}"
        if setting.is_content:
            setting.set(_digest(Path(setting.value)))
        elif setting.mark.content:
            setting.set(_digest(Path(setting.value, setting.mark.content)))
    return flattened(raw) | imports


def evaluation_identity(recipe: Recipe, own_verifier: Path | None) -> dict[str, Any]:
    """What decides an evaluation's episodes, besides the model and the experience."""
    parts = ("seed", "env", "agent", "harness", "model.max_length", "eval.temperature")
    skipped = (*_MAY_CHANGE, "harness.experience_file", "harness.verify.adapter")
    settings = {key: value for key, value in identity(recipe).items() if _within(key, *parts) and key not in skipped}
    for key in ("agent.preserve_thinking", "agent.ollama_form", "env.system"):
        if not settings.get(key):  # Episodes that were stored before the setting existed still count.
            settings.pop(key, None)
    if (verify := recipe.harness.verify) and verify.by == "adapter":
        settings["verifier"] = _digest(Path(verify.adapter or str(own_verifier), "adapter_model.safetensors"))
    return settings


def with_newer_defaults(old: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """A setting that is newer than a run counts as having been at its default there."""
    sections, chosen = {key.rpartition(".")[0] for key in old}, flattened(recipe.model_dump(exclude_defaults=True))
    defaults = {key: value for key, value in flattened(recipe.model_dump()).items() if key not in chosen}
    defaults |= dict.fromkeys(keys_marked(PROMPT_ADDITION) & {*chosen, *defaults}, "")  # That run added nothing.
    if has_legacy_prompts({key.removeprefix("env."): old[key] for key in old if key.startswith("env.")}):
        defaults["env.legacy_prompts"] = True
    if "env.allow_network" not in old and old.get("env.test_seconds") == 60 and "env.test_seconds" in defaults:
        old = old | {"env.test_seconds": defaults["env.test_seconds"]}  # Release 0.1's default was 60.
    tops = {key.partition(".")[0] for key in old}
    newer = (key for key in defaults if key.rpartition(".")[0] in sections or key.partition(".")[0] not in tops)
    return {key: defaults[key] for key in newer} | old


def changed_keys(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Imports that come or go change the file that has them, and release 0.1 recorded none."""
    keys = (key for key in old.keys() | new.keys() if not key.endswith(_IMPORTS) or (key in old and key in new))
    return sorted(key for key in keys if old.get(key) != new.get(key))


def is_edit(old: Any, new: Any) -> bool:
    """Whether a setting's two values are the contents of files."""
    return all(str(value).startswith(_CONTENT) for value in (old, new))


def blamed_code(recipe: Recipe, error: str) -> set[str]:
    """The settings of the Python files that an error names, by file or function. They may be mended."""
    keys = set()
    for setting in path_settings(recipe.model_dump()):
        if (file := Path(setting.value)).suffix == ".py" and file.is_file():
            functions = [getattr(recipe.env, "verdict", None) or "get_reward"]
            functions = functions if setting.key == "env.file" else setting.key.split(".")[2:3]
            functions = [] if setting.key == "grpo.advantage.file" else functions  # Its errors name the file.
            names = map(re.escape, (*functions, *(one.name for one in (file, *imported_files(file)))))
            keys |= {setting.key, setting.key + _IMPORTS} if re.search(rf"\b({'|'.join(names)})\b", error) else set()
    return keys


def may_change(key: str) -> bool:
    return key in _MAY_CHANGE


def affects_training(key: str) -> bool:
    return not may_change(key) and not _within(
        key, "eval", "export", "serve", "gates", "improve", "grpo.server", "harness.verify", "harness.attempts"
    )


def affects_verifier_data(key: str) -> bool:
    return affects_training(key) and not _within(key, *_VERIFIER_TRAINING)


def is_pinned(key: str, reached: str | None) -> bool:
    """Whether the work saved up to the stage `reached` depends on a setting. A later stage's can still be changed."""
    if reached is None or not affects_training(key):
        return False
    if reached == "demonstrations":
        return _within(key, *_AFFECT_DEMONSTRATIONS)
    later = TRAINING_STAGES[TRAINING_STAGES.index(reached) + 1 :]
    return not _within(key, *later) and (reached, key) != ("sft", "agent.max_reply_tokens")


def open_to_change(stored: dict[str, Any], settings: dict[str, Any], done: int) -> set[str]:
    """What may change after `done` steps of GRPO: their number, and its settings that are newer than the run."""
    newer = {key for key in settings if key.rpartition(".")[0] == "grpo" and key not in stored}
    return newer | ({"grpo.steps"} if settings.get("grpo.steps", 0) >= done else set())


def _within(key: str, *sections: str) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def _digest(path: Path) -> str:
    return f"{_CONTENT}{digest(path)}"
