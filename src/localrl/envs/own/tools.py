"""The user's own class, as TRL's `environment_factory` takes it: `reset`, and public methods that are the tools."""

import operator
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from localrl.envs.own.grading import Grader, by_answer, by_function
from localrl.envs.own.prompting import messages_of, prompted_task
from localrl.envs.own.remote import Forker
from localrl.envs.protocol import EnvFailure, Environment, Expert, Game, Outcome, Verdict, perceive_result
from localrl.envs.task_rows import Splits, read_tasks
from localrl.envs.trl_form import values_of
from localrl.errors import InputError, RunError, suggest
from localrl.recipe.environments import ToolsSettings
from localrl.recipe.importing import import_callable, import_file
from localrl.records import ACT, HARNESS_PARAMETERS, Action, Episode, Task, Tool, derive_seed

_TASKS_TRIED = 3
_MAKER, _PLAYER = 0, 1
"""The first objects that an episode's process keeps."""


class Tools(Environment):
    has_world = True
    perceive = staticmethod(perceive_result)

    def __init__(self, settings: ToolsSettings, as_text: bool) -> None:
        module = import_file(Path(settings.file), "env.file")
        import_callable(module, settings.factory, "env.factory", "class")
        self._expert = import_callable(module, settings.expert, "env.expert") if settings.expert else None
        self._settings = settings
        self.max_steps, self.final_answer = settings.max_steps, not as_text
        make = partial(prompted_task, needs_prompt=False)
        seeded = [Task(str(seed), settings.factory) for seed in range(settings.seeds)]
        tasks = read_tasks(settings.tasks, "env.tasks", make) if settings.tasks else seeded
        unseen = read_tasks(settings.unseen_tasks, "env.unseen_tasks", make) if settings.unseen_tasks else []
        self._splits = Splits(tasks, unseen, settings)
        self._forker = Forker(settings.file, module.__name__, settings.factory, settings.timeout)
        try:
            self._learn(self._describe(tasks), tasks + unseen, as_text)
        except BaseException:
            self.close()
            raise

    def tasks(self, split: str) -> list[Task]:
        return self._splits[split]

    def start(self, task: Task) -> Game:
        return _Game(self._forker, task, self._verdict)

    def expert(self, episode: Episode, rng: Random) -> Expert:
        assert self._expert
        answer = None
        try:
            moves = self._expert(episode.opening)
            while not isinstance(move := moves.send(answer), str):
                name, arguments = move
                answer = yield Action(name, dict(arguments))
        except StopIteration as end:
            move = end.value
        except Exception as error:
            raise RunError(f"env.expert must yield (tool, arguments), and raised {_named(error)}") from error
        if self.final_answer:
            yield Action.final("Done." if move is None else str(move))

    def close(self) -> None:
        self._forker.close()

    def _describe(self, tasks: list[Task]) -> dict[str, Any]:
        """One task may be at fault. Several that fail mean that the class is."""
        for task in tasks[:_TASKS_TRIED]:
            try:
                game = _Game(self._forker, task, self._verdict)
            except EnvFailure as failure:
                problem = str(failure)
                continue
            with closing(game):
                try:
                    return dict(game.player.describe(self._settings.withheld))
                except Exception as error:
                    problem = f"a tool needs type hints, and a docstring with `Args:`. {error}"
                    break
        raise InputError(f"env.factory: {problem}")

    def _learn(self, described: dict[str, Any], tasks: list[Task], as_text: bool) -> None:
        settings = self._settings
        self.instructions = described["instructions"]
        self.tools = [_checked(schema, as_text) for schema in described["tools"]]
        if not self.tools:
            raise InputError(f"env.factory: {settings.factory} has no public method but reset, so it has no tools.")
        if unknown := [name for name in settings.withheld if name not in described["hidden"]]:
            names = [tool["function"]["name"] for tool in self.tools]
            raise InputError(f"env.withheld: there is no method '{unknown[0]}'. {suggest(unknown[0], names)}")
        self.withheld = {name for name in described["hidden"] if name != "reset"}
        self._scores_itself = described["scores"]
        self._grader: Grader | None = None
        if settings.verdict:
            self._grader = by_function(settings.file, settings.verdict, tasks, has_world=True)
        elif not self._scores_itself:
            self._grader = by_answer(tasks)
        self.has_verdict = bool(self._scores_itself or self._grader)

    def _verdict(self, episode: Episode, player: Any) -> Verdict | None:
        if self._grader:
            score = self._grader(episode)
        elif self._scores_itself:
            try:
                found = player.score()
            except Exception as error:  # What the model did may have caused it.
                raise EnvFailure(f"{self._settings.factory}.get_reward raised {_named(error)}") from None
            (score,) = values_of(f"{self._settings.factory}.get_reward", lambda: [found], 1, may_abstain=True)
        else:
            return None
        return Verdict(score >= self._settings.pass_score, score)


class _Game(Game):
    def __init__(self, forker: Forker, task: Task, verdict: Callable[[Episode, Any], Verdict | None]) -> None:
        seed = int(task.id) if task.id.isdigit() else derive_seed(task.id) % 2**32
        row = {"prompt": messages_of("")} | task.row
        self._verdict = verdict
        self._process = forker.fork()
        try:
            self.player = self._process.apply(operator.call, _MAKER, seed, keep=True)
            observation = self.player.reset({"seed": seed} | row)
            self.world = self._process.apply(getattr, _PLAYER, "world", keep=True)
        except EnvFailure:
            raise
        except Exception as error:
            self.close()
            raise EnvFailure(f"making it and calling reset raised {_named(error)}") from None
        *self.history, last = messages_of(row["prompt"])
        self.opening = last["content"] + (observation if isinstance(observation, str) else "")
        if not self.opening.strip() or not isinstance(observation, str | None):
            self.close()
            raise EnvFailure(
                f"reset must return the task as text, unless its row has a prompt. It gave {observation!r}."
            )

    def step(self, action: Action) -> Outcome:
        result, valid, done = self.player.use(action.name, action.arguments)
        return Outcome(result, valid, done)

    def finish(self, episode: Episode) -> Verdict | None:
        return self._verdict(episode, self.player)

    def close(self) -> None:
        self._process.close()


def _checked(schema: Tool, as_text: bool) -> Tool:
    function = schema["function"]
    name = function["name"]
    if name == ACT or name in HARNESS_PARAMETERS:
        raise InputError(f"env.factory: localrl has an action named {name} already. Rename the method.")
    function["parameters"].setdefault("required", [])
    function.pop("return", None)
    if as_text and (len(function["parameters"]["properties"]) != 1 or not name.islower()):
        raise InputError(
            f"In text, a tool has a lower-case name and one argument, unlike {name}. Set agent.actions=tools."
        )
    return schema


def _named(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
