"""The rows of the user's tasks, and the prompt of each."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from localrl import console
from localrl.chat.wire import from_wire
from localrl.envs.own.logs import as_task_row, conversation_in, has_follow_ups, log_id
from localrl.envs.task_rows import each_row, read_rows
from localrl.errors import InputError
from localrl.files import fingerprint
from localrl.recipe.environments import McpSettings, OwnAgentSettings, PromptsSettings, ToolsSettings
from localrl.records import Message, Task
from localrl.rows.columns import QUESTIONS, SYSTEM, earlier_turns, whole_question
from localrl.rows.row import Row, lowered, messages_unpacked

_LONGEST_PROMPT = 10**6
"""In characters. Tokenizing takes about 70 bytes for each."""


class TaskRows(dict[str, list[Row]]):
    """The rows of `env.tasks` and of `env.unseen_tasks`, by those names. Logged conversations have become tasks."""

    def __init__(
        self,
        settings: PromptsSettings | ToolsSettings | OwnAgentSettings | McpSettings,
        runs_tools: bool,
        as_prompt: bool = True,
    ) -> None:
        """`as_prompt` gives a logged conversation a `prompt` column too."""
        sources = {"env.tasks": settings.tasks, "env.unseen_tasks": settings.unseen_tasks}
        super().__init__({key: read_rows(source, key) if source else [] for key, source in sources.items()})
        self._log_ids: dict[int, str] = {}
        """By the `id` of the row."""
        for key, rows in self.items():
            self._read_logs(key, rows, as_prompt, needs_answers=not (settings.grader or settings.verdict))
            fields = (lowered(row.value) for row in rows if isinstance(row.value, dict))
            if not runs_tools and (count := sum(bool(one.get("tools")) for one in fields)):
                console.warn(
                    f"{key}: the `tools` of {count} rows are not shown to the model, as nothing could run them. "
                    "To train with tools, use env.name=agent, tools or mcp."
                )

    def tasks(self, make: Callable[[Row], Task]) -> tuple[list[Task], list[Task]]:
        def named(row: Row) -> Task:
            task = make(row)
            return replace(task, id=self._log_ids.get(id(row), task.id))

        tasks, unseen = (each_row(rows, key, named) for key, rows in self.items())
        return tasks, unseen

    def _read_logs(self, key: str, rows: list[Row], as_prompt: bool, needs_answers: bool) -> None:
        longer, bad, kept = 0, 0, []
        for row in rows:
            if messages := conversation_in(row, as_prompt):
                row, is_bad = as_task_row(row, messages, as_prompt)
                bad += is_bad
                if is_bad and needs_answers:
                    continue
                self._log_ids[id(row)] = "" if row.problem else log_id(messages)
                longer += has_follow_ups(messages)
            kept.append(row)
        if bad:
            marked = f"{key}: {bad} conversations are marked as bad, so their replies are not answers."
            remedy = "To use them as tasks, give them an `answer`, or set env.grader."
            if not kept:
                raise InputError(f"{marked} No other is left. {remedy}")
            console.warn(f"{marked} They are left out. {remedy}" if needs_answers else marked)
        rows[:] = kept
        if longer:
            console.warn(
                f"{key}: in {longer} conversations the user speaks again after the first reply. A task ends before "
                "that reply, so its answer, which is the last one, may depend on what the task does not say."
            )


def prompted_task(row: Row, needs_prompt: bool) -> Task:
    """Its `prompt` column, whatever that was called, is text or messages that end with the user's."""
    fields = lowered(row.value)
    columns = {name: value for name, value in row.value.items() if name.strip().lower() != "prompt"}
    kind = str(fields.get("kind") or "").strip() or "task"
    if needs_prompt:
        prompt = _whole_prompt(fields)
        return Task(f"row-{_name_of(prompt)}", kind, row=columns | {"prompt": prompt})
    own = {"prompt": _limited(_prompt(fields["prompt"]))} if "prompt" in fields else {}
    # To a class, rows with one prompt may be different tasks.
    return Task(f"row-{_name_of(fields)}", kind, row=columns | own)


def asked_task(row: Row) -> Task:
    """For a class, with the prompt that `prompted_task` finds where there is no column of that name."""
    task = prompted_task(row, needs_prompt=False)
    return task if "prompt" in task.row else replace(task, row=task.row | {"prompt": _whole_prompt(lowered(row.value))})


def _whole_prompt(fields: dict[str, Any]) -> str | list[Message]:
    if not (name := next((name for name in QUESTIONS if name in fields), None)):
        raise ValueError(f"it has none of the columns {', '.join(QUESTIONS)}. It has: {', '.join(fields)}")
    if name == "instruction" and "prompt" in fields:
        raise ValueError("it has both an 'instruction' and a 'prompt'. Remove or rename the one that is not asked")
    prompt = _prompt(fields[name])
    if isinstance(prompt, str):
        prompt = whole_question(name, prompt, {column: value for column, value in fields.items() if column != name})
    if not messages_of(prompt)[-1]["content"].strip():
        raise ValueError("its prompt is empty")
    before = [from_wire(message) for message in earlier_turns(fields.get("history"))]
    system = next((fields[column] for column in SYSTEM if column in fields), None)
    if system and messages_of(prompt)[0]["role"] != "system":
        before.insert(0, {"role": "system", "content": str(system)})
    return _limited([*before, *messages_of(prompt)] if before else prompt)


def messages_of(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _prompt(value: Any) -> str | list[Message]:
    value = messages_unpacked(value)
    if not isinstance(value, list):
        if isinstance(value, dict):
            raise ValueError("its prompt is neither text nor a list of messages")
        return str(value)
    messages = [from_wire(lowered(message) if isinstance(message, dict) else message) for message in value]
    if not messages or messages[-1]["role"] != "user":
        raise ValueError("its prompt does not end with a user message")
    return messages


def _limited(prompt: str | list[Message]) -> str | list[Message]:
    if sum(len(message["content"]) for message in messages_of(prompt)) > _LONGEST_PROMPT:
        raise ValueError(f"its prompt is over the limit of {_LONGEST_PROMPT:,} characters")
    return prompt


def _name_of(content: Any) -> str:
    return fingerprint(json.dumps(content, sort_keys=True))
