"""`localrl chat`: a client in the terminal, which is also shown the harness's calls."""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

from localrl.chat.tool_calls import calls_in
from localrl.envs.protocol import Environment
from localrl.envs.registry import open_environment
from localrl.errors import InputError, RunError, suggest
from localrl.evaluation.scores import eval_job
from localrl.records import Episode, Task, Turn
from localrl.rollout.engine import RolloutEngine
from localrl.rollout.spec import EpisodeSpec
from localrl.serve.answering import Listener
from localrl.serve.env_client import EnvClient
from localrl.serve.requests import Request, RequestError, checked
from localrl.serve.responses import completion
from localrl.serve.service import Service

Show = Callable[[str, str], None]
"""Is given what a text is, and the text: `content`, `reasoning_content`, `harness`, `world` or `error`."""


def talk(service: Service, lines: Iterable[str], show: Show) -> None:
    """`/new` starts another conversation. A message that fails is not kept."""
    messages: list[dict[str, Any]] = []
    for line in filter(None, map(str.strip, lines)):
        if line == "/new":
            messages = []
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            served = service.reply(checked(Request, {"messages": asked}), _listener(show))
        except RequestError as refusal:
            show("error", f"{refusal}\n")
            continue
        messages = [*asked, completion(served)["choices"][0]["message"]]
        ending = {"stop": "", "length": " [cut off]"}.get(served.finish_reason, f" [{served.finish_reason}]")
        show("content", f"{served.message.get('refusal', '')}{ending}\n")


def watch(service: Service, name: str | None, show: Show) -> Episode:
    """Plays the task of that name, or else the first held-out one."""
    recipe = service.recipe
    if recipe.env is None:
        raise InputError("There are no tasks to play. Name a run, or a recipe with --recipe.")

    def complete(body: dict[str, Any]) -> dict[str, Any]:
        show("world", f"{body['messages'][-1]['content']}\n")
        served = service.reply(checked(Request, body), _listener(show))
        show("content", "".join(call.text for call in calls_in(served.message)) + "\n")
        return completion(served)

    with closing(open_environment(recipe.env, recipe.agent.actions == "text")) as env:
        engine = RolloutEngine(EpisodeSpec(env, recipe.agent, recipe.harness))
        (episode,) = EnvClient(complete, "play", user="").play(engine, [eval_job(_task(env, name), recipe.seed)])
    if episode.failed:
        raise RunError(episode.error)
    if episode.turns and episode.turns[-1].observation and episode.steps_left >= 0:
        show("world", f"{episode.turns[-1].observation}\n")
    return episode


def _task(env: Environment, name: str | None) -> Task:
    tasks = {task.id: task for split in ("seen", "unseen", "validation", "train") for task in env.tasks(split)}
    if name is not None and name not in tasks:
        near = suggest(name, tasks)
        hint = near if near.startswith("Did") else f"The first is '{next(iter(tasks))}'."
        raise InputError(f"There is no task '{name}'. {hint}")
    if name is not None:
        return tasks[name]
    if not (usable := env.usable(tasks.values(), 1)):
        raise RunError("Every task was left out, so there is none to play. The warnings say why.")
    return usable[0]


def _listener(show: Show) -> Listener:
    def hidden(turn: Turn) -> None:
        show("harness", f"[{turn.action.text if turn.action else 'invalid'}] {turn.observation}\n")

    return Listener(show, hidden)
