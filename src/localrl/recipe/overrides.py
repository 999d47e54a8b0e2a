"""`key=value` arguments."""

from typing import Any

from localrl.errors import InputError
from localrl.recipe import yaml_io
from localrl.recipe.explain import default_at
from localrl.recipe.section import written_out


def apply_override(raw: dict[str, Any], override: str) -> None:
    """Sets one dotted key in place. The value is YAML, and `null` removes a reward."""
    key, equals, text = override.partition("=")
    *parents, last = names = key.strip().split(".")
    if not equals or not all(names):
        raise InputError(f"'{override}' is not an override. Write key=value, such as grpo.steps=20.")
    if not text.strip():
        raise InputError(f"{key} has no value. To unset it, write {key}=null.")
    value = yaml_io.parse(text, f"The value of {key}")
    node = raw
    for depth, name in enumerate(parents, 1):
        if node.get(name) is None:
            # Changing one entry of a default mapping must not drop the others.
            node[name] = default_at(parents[:depth])
        elif parents[:depth] in (["eval", "tasks"], ["grpo", "rewards"]):
            node[name] = written_out(node[name])
        if not isinstance(node[name], dict):
            raise InputError(f"Cannot set {key}: {'.'.join(parents[:depth])} is not a section.")
        node = node[name]
    if value is None and parents == ["grpo", "rewards"] and last in node:
        del node[last]
    else:
        node[last] = value
