"""Shrinks a recipe to a smoke run. The model, the context length and the builds stay, as they are what may fail."""

from localrl.recipe.schema import Recipe

_MOST = {
    "env": {"validation_tasks": 2},
    "sft": {"demonstrations": 8, "accumulation": 2},
    "distill": {"steps": 2, "tasks_per_step": 2, "test_tasks": 2},
    "grpo": {"steps": 2, "tasks_per_step": 2, "group_size": 4, "updates_per_step": 2, "validate_every": 2},
    "verifier": {"tasks": 8, "test_tasks": 2, "accumulation": 2},
    "eval": {"runs": 2},
    "export": {"play": 1, "check_tokens": 512},
    "trackers": {},
}
_SET: dict[str, dict[str, object]] = {
    "sft": {"max_steps": 4, "checkpoint_every": 2},
    "distill": {"checkpoint_every": 1},
    "grpo": {"checkpoint_every": 1},
    "verifier": {"max_steps": 2, "checkpoint_every": 2},
    # A smoke run changes the model less than quantization does, and is not worth publishing.
    "export": {"enforce_kl": False, "ollama_name": None, "hub_repo": None},
    "trackers": {"wandb": None},
}
_MOST_TASKS = 2


def smoke_recipe(recipe: Recipe) -> Recipe:
    raw = recipe.model_dump()
    for name, limits in _MOST.items():
        if section := raw[name]:
            section |= {key: min(section[key], most) for key, most in limits.items() if section[key]}
            section |= _SET.get(name, {})
    if raw["env"] and raw["env"]["validation_tasks"] is None:
        raw["env"]["validation_tasks"] = _MOST_TASKS
    if raw["eval"]:
        raw["eval"]["tasks"] = {split: min(count, _MOST_TASKS) for split, count in raw["eval"]["tasks"].items()}
    return Recipe.model_validate(raw)
