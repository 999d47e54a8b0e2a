"""What the marks on settings make of them."""

import pytest

from localrl import InputError
from localrl.recipe.loading import load_recipe
from localrl.recipe.paths import path_settings
from localrl.runs.identity import affects_training


def test_paths_are_found_in_lists_in_named_entries_and_in_changes_to_the_harness():
    raw = {
        "model": {"name": "a/b", "quantization": "nf4"},
        "sft": {"data": ["one.jsonl", "two.jsonl"], "curriculum": {"router": "router.json"}},
        "grpo": {"rewards": {"mine": {"file": "mine.py", "price": "1"}}},
        "eval": {"harnesses": {"other": {"mode": "off", "verify": {"adapter": "judge"}}}},
        "export": {"to": ["gguf", "mine.yaml"]},
    }
    found = [setting.value for setting in path_settings(raw)]
    assert found == ["a/b", "one.jsonl", "two.jsonl", "router.json", "mine.py", "judge", "mine.yaml"]


def test_a_mark_holds_wherever_its_section_is_used():
    assert not any(map(affects_training, ["sft.teacher.timeout", "grpo.judge.endpoint.api_key_env", "env.workers"]))
    assert all(map(affects_training, ["sft.teacher.model", "grpo.learning_rate", "env.max_steps"]))


def test_a_limit_allows_its_own_value_and_no_more():
    assert load_recipe("quickstart", ["model.lora_rank=4096"]).model.lora_rank == 4096
    with pytest.raises(InputError, match=r"model\.lora_rank.*4,096"):
        load_recipe("quickstart", ["model.lora_rank=4097"])
