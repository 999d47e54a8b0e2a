"""The workloads of `grpo_step.py`. Figures are comparable only while these stay as they are."""

import json
from pathlib import Path
from random import Random, SystemRandom
from typing import Any

_PLACES = ("cabinet", "drawer", "shelf", "countertop", "sidetable", "dresser", "armchair", "stoveburner")
_THINGS = ("mug", "plate", "pencil", "keychain", "soapbar", "vase", "spatula", "creditcard", "book", "candle")


class Rooms:
    """Say: go PLACE."""

    def reset(self, seed: int) -> str:
        places = ", ".join(f"a {place} {number}" for place in _PLACES for number in range(5, 0, -1))
        return f"You are in room {seed}. Looking quickly around you, you see {places}.\nYour task is to: find the pan."

    def go(self, place: str) -> str:
        """Go somewhere. No two rollouts see the same, so they share only the opening: the hardest case for a cache.

        Args:
            place: Where.
        """
        rng = SystemRandom()
        where = f"{rng.choice(_PLACES)} {rng.randint(1, 5)}"
        things = ", ".join(f"a {rng.choice(_THINGS)} {rng.randint(1, 3)}" for _ in range(4))
        return f"You arrive at {where}. On the {where}, you see {things}."

    def get_reward(self) -> float:
        return 0.0


def manifest(rng: Random) -> str:
    entries = (
        f"On day {day}, {rng.randint(2, 90)} of the {rng.choice(_THINGS)}s went to the {rng.choice(_PLACES)}."
        for day in range(1, 23)
    )
    return f"{' '.join(entries)}\nSummarise this ledger for a new colleague."


def recipe_of(workload: str, start: Path, scratch: Path) -> dict[str, Any]:
    """`start` is a run of the quickstart's SFT. Its adapter gives short commands, and a new one gives long prose."""
    model = {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_length": 2048, "token_budget": 1024}
    trained = model | {"adapter": str(start / "sft/adapter")}
    if workload == "household":
        return {
            "model": trained,
            "env": {"name": "household"},
            "agent": {"max_reply_tokens": 10, "max_invalid": 3},
            "harness": {"experience_file": str(start / "sft/experience.json")},
            "grpo": {"tasks_per_step": 4, "group_size": 6},
        }
    if workload == "long_horizon":
        return {
            "model": trained,
            "env": {"name": "tools", "file": __file__, "factory": "Rooms", "max_steps": 16},
            "agent": {"actions": "text", "max_reply_tokens": 8, "max_invalid": 16},
            "harness": {"mode": "off"},
            "grpo": {"tasks_per_step": 1, "group_size": 4},
        }
    rows = (json.dumps({"prompt": manifest(Random(seed)), "answer": "none"}) for seed in range(20))
    (scratch / "prompts.jsonl").write_text("\n".join(rows))
    return {
        "model": model,
        "env": {"name": "prompts", "tasks": str(scratch / "prompts.jsonl")},
        "agent": {"max_reply_tokens": 48},
        "grpo": {"tasks_per_step": 2, "group_size": 8},
    }
