"""The recipe in an export's `harness` folder, read as data: it gives no code, file, address, key or sandbox setting."""

from pathlib import Path
from typing import Any

from localrl.errors import InputError
from localrl.files import read_json
from localrl.recipe.environments import kind_of
from localrl.recipe.loading import read_raw

_PLAIN = {
    "model": "name max_length",
    "env": "name max_steps validation_tasks houses seed admissible_commands generated held_out pass_score withheld "
    "view_lines output_chars",
    "agent": "actions thinking preserve_thinking ollama_form max_reply_tokens max_invalid parallel wait_for_games",
    "harness": "mode belief progress experience without window older check_before_finishing nudge_after skills "
    "scaffolds capacity results verify attempts",
    "eval": "tasks temperature empty_experience",
}
"""The settings that an export may give. A new setting is left out until it is known to be harmless."""
_FORMAT = 1


def exported_recipe(path: Path) -> dict[str, Any]:
    """It has no `env` where that was only prompts with no instructions, which a model can be served without."""
    stored = read_raw(path)
    sections = {name: stored[name] for name in _PLAIN if isinstance(stored.get(name), dict)}
    raw: dict[str, Any] = {
        name: {key: own[key] for key in _PLAIN[name].split() if key in own} for name, own in sections.items()
    }
    env, harness = sections.get("env", {}), raw.setdefault("harness", {})
    if isinstance(verify := harness.get("verify"), dict) and (verify.get("endpoint") or verify.get("adapter")):
        raise _needs_trust(path, "a verifier")
    instructed = (prompts := path.with_name("prompts.json")).is_file() and read_json(prompts, _FORMAT).get("system")
    if env.get("name") == "prompts" and not instructed and harness.setdefault("mode", "off") == "off":
        raw["env"] = None
    elif env and (not kind_of(env).is_builtin or env.get("tasks") or env.get("unseen_tasks")):
        raise _needs_trust(path, "its author's own code or tasks")
    if (experience := path.with_name("experience.json")).is_file():
        harness["experience_file"] = str(experience)
    return raw | {"seed": stored.get("seed", 0)}


def _needs_trust(path: Path, what: str) -> InputError:
    return InputError(
        f"This export's recipe names {what}, and localrl runs nothing on an export's word. Name the run with "
        f"--recipe RUN. Or read the recipe and the files that it names, and if you trust them, add --recipe {path}"
    )
