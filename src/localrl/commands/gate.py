"""`localrl data gate`."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from localrl.data.gates.gate import Gates
from localrl.data.gates.judging import GateJudge
from localrl.data.held_out import openings
from localrl.data.transcripts import as_written, read_rows
from localrl.envs.registry import open_environment
from localrl.errors import InputError
from localrl.files import require_new
from localrl.recipe.improving import GateSettings
from localrl.recipe.loading import resolve
from localrl.recipe.stages import NO_TRAINING
from localrl.rows.columns import QUESTIONS
from localrl.rows.row import lowered
from localrl.runtime.targets import named_recipe

_PROMPTS = (*(name for name in QUESTIONS if name not in ("instruction", "input")), "instruction", "text")
"""An instruction may be the same in every row, so it comes late. An `input` is added to whichever is found."""


def gate(
    source: str, out: Path, overrides: Sequence[str], recipe_name: str | None, keep_out: Sequence[str]
) -> dict[str, Any]:
    place = require_new(out, source)
    raw = named_recipe(recipe_name) if recipe_name else {"model": {"name": "none"}}
    recipe = resolve(raw | NO_TRAINING | {"export": None, "serve": {}}, overrides)
    next(read_rows(source), None)
    judge, held_out = judge_for(recipe.gates), {name: text for file in keep_out for name, text in _prompts_in(file)}
    if recipe.env:
        with closing(open_environment(recipe.env, recipe.agent.actions == "text")) as env:
            held_out |= openings(env)
    return Gates(recipe.gates, held_out, judge).run([source], place) | {"path": str(out if out.exists() else place)}


def judge_for(settings: GateSettings) -> GateJudge | None:
    if settings.judge is None:
        return None
    from localrl.rollout.agents.endpoint import EndpointAgent

    agent = EndpointAgent(settings.judge, key_setting="gates.judge.api_key_env")
    agent.require_answer("gates.judge")
    return GateJudge(agent, settings.judge.model, settings.max_chars)


def _prompts_in(source: str) -> Iterable[tuple[str, str]]:
    """A row's prompt, or else its first user message."""
    for row in read_rows(source):
        fields = lowered(row.value) if isinstance(row.value, dict) else {}
        text = next((fields[name] for name in _PROMPTS if isinstance(fields.get(name), str)), None)
        try:
            if row.problem:
                raise ValueError(row.problem)
            if text is not None and isinstance(fields.get("input"), str):
                text = f"{text}\n{fields['input']}"
            elif text is None:
                listed = fields.get("prompt")
                messages = as_written(row if listed is None else replace(row, value=listed)).messages
                text = next(message["content"] for message in messages if message["role"] == "user")
        except (ValueError, StopIteration) as error:
            raise InputError(f"--keep-out: {row.place} has no prompt. {error}") from None
        yield row.place, text
