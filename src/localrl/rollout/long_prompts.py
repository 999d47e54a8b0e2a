"""Counts the tasks whose prompts leave no room for a reply, before any is played."""

import json

from localrl import console
from localrl.chat.format import ChatFormat
from localrl.envs.own.prompting import messages_of
from localrl.errors import InputError
from localrl.records import Message
from localrl.rollout.spec import EpisodeSpec

_SPLITS = {"train": "training", "validation": "validation", "seen": "seen", "unseen": "unseen"}


def count_long_prompts(spec: EpisodeSpec, chat: ChatFormat, max_length: int) -> None:
    """For tasks that come with a prompt. It refuses where none fits."""
    limit = max_length - spec.agent.max_reply_tokens
    around = len(chat.prompt(_with_system(spec, messages_of("task")), spec.actions.tools))
    counts, total, long = [], 0, list[tuple[int, str]]()
    for split, title in _SPLITS.items():
        prompts = [messages_of(task.row["prompt"]) for task in spec.env.tasks(split) if "prompt" in task.row]
        # A token has a byte or more, so most prompts need no tokenizing.
        doubtful = (prompt for prompt in prompts if around + len(json.dumps(prompt)) > limit)
        sized = ((len(chat.prompt(_with_system(spec, one), spec.actions.tools)), one) for one in doubtful)
        if found := [(size, prompt[-1]["content"][:60]) for size, prompt in sized if size > limit]:
            counts.append(f"{len(found)} of {len(prompts)} {title} tasks")
        total, long = total + len(prompts), long + found
    if not long:
        return
    size, start = max(long)
    message = (
        f"The prompts of {' and '.join(counts)} leave no room for a reply, so they can only be lost. "
        f"The longest begins {start!r}, and needs model.max_length={size + spec.agent.max_reply_tokens}."
    )
    if len(long) == total:
        raise InputError(message)
    console.warn(message)


def _with_system(spec: EpisodeSpec, prompt: list[Message]) -> list[Message]:
    has_own = prompt[0]["role"] == "system"
    system = spec.system_prompt(prompt[0]["content"]) if has_own else spec.system
    return [*([{"role": "system", "content": system}] if system else []), *prompt[has_own:]]
