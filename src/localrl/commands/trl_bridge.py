"""A recipe's environment, harness and rewards, for a script that trains with TRL's own `GRPOTrainer`."""

import inspect
import json
import weakref
from collections.abc import Callable
from itertools import groupby, starmap
from typing import Any

from localrl.chat.tool_calls import assistant_message, calls_in
from localrl.errors import InputError
from localrl.recipe.schema import Recipe
from localrl.records import Action, Message, Tool, Turn, titled
from localrl.rewards.combined import CRASH, PROTECTION, VETO, Rewards
from localrl.rewards.judge import endpoint_judge
from localrl.rollout.requests import Completion, CompletionError
from localrl.rollout.runner import EpisodeJob, EpisodeRunner
from localrl.rollout.task_order import playable
from localrl.runtime.loading import Runtime

_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}
_OVER = "The episode is over. Call nothing more."


class Bridge:
    """Adapts a recipe to `GRPOTrainer`.

    TRL samples and calls the tools. Each call goes through the one episode loop, as a reply that holds it.
    """

    def __init__(self, recipe: Recipe) -> None:
        if not recipe.grpo:
            raise InputError("The recipe has no grpo section, so it names no rewards.")
        if recipe.grpo.judge and not recipe.grpo.judge.endpoint:
            raise InputError("grpo.judge needs an endpoint here, as the model is your script's.")
        if recipe.harness.mode == "always_on" or recipe.harness.window:
            raise InputError(
                "GRPOTrainer keeps the whole history as it is. Set harness.mode=inline and harness.window=null."
            )
        harness = recipe.harness
        apart = {
            "harness.check_before_finishing": harness.check_before_finishing,
            "harness.nudge_after": harness.nudge_after,
            "harness.consolidator with no endpoint": harness.consolidator and not harness.consolidator.endpoint,
            "env.name=agent": recipe.env and recipe.env.name == "agent",
            "grpo.scaffolding": recipe.grpo.scaffolding,
            "grpo.advantage": recipe.grpo.advantage,
        }
        if needy := [name for name, used in apart.items() if used]:
            raise InputError(f"{needy[0]} needs localrl's own GRPO loop. Turn it off for GRPOTrainer.")
        runtime = Runtime(recipe.model_copy(update={"sft": None, "verifier": None, "eval": None}))
        weakref.finalize(self, runtime.close)
        self._engine, self._experience = runtime.engine, runtime.experience
        self._tasks = runtime.engine.spec.env.tasks("train")
        self._rewards = Rewards(recipe.grpo, runtime.engine.spec.env)
        self._judge = endpoint_judge(recipe.grpo.judge) if recipe.grpo.judge else None
        self._names = [*recipe.grpo.rewards, *[VETO] * bool(self._judge), *[PROTECTION] * recipe.grpo.protect_wins]
        self._names += [CRASH] if recipe.env and not recipe.env.is_builtin else []

    def arguments(self) -> dict[str, Any]:
        from datasets import Dataset

        spec = self._engine.spec
        prompt = [
            *([{"role": "system", "content": spec.system}] if spec.system else []),
            {"role": "user", "content": ""},
        ]
        prompts = [self._prompt_of(task.row.get("prompt"), prompt) for task in self._tasks]
        methods = {tool["function"]["name"]: _method(tool) for tool in spec.actions.offered}
        return {
            "train_dataset": Dataset.from_dict({"prompt": prompts, "task": range(len(prompts))}),
            "environment_factory": type("Environment", (_TrlEnvironment,), methods | {"_bridge": self}),
            "reward_funcs": [self._reward(name) for name in self._names],
        }

    def runner(self, task: int) -> EpisodeRunner:
        """A task that is left out is always replaced by the same one, so that a group still has one task."""
        (played,) = playable(self._engine.spec.env, [self._tasks[task]], seed=task)
        runner = EpisodeRunner(self._engine.spec, EpisodeJob(played, 0), self._experience)
        runner.resume(None)
        return runner

    def _prompt_of(self, own: Any, usual: list[Message]) -> list[Message]:
        """The row's messages before its last, which `reset` supplies."""
        if not isinstance(own, list):
            return usual
        if own[0]["role"] != "system":
            return [*usual[:-1], *own[:-1], usual[-1]]
        return [
            {"role": "system", "content": self._engine.spec.system_prompt(own[0]["content"])},
            *own[1:-1],
            usual[-1],
        ]

    def _reward(self, name: str) -> Callable[..., list[float | None]]:
        def reward(environments: list["_TrlEnvironment"], **batch: Any) -> list[float | None]:
            """TRL leaves an episode whose rewards are all None out of its group."""
            if not all(player._scored for player in environments):
                self._score(environments, batch["completions"], batch["trainer_state"])
            episodes = [player._episode for player in environments]
            return [episode.rewards.get(name, 0.0) if episode.is_counted else None for episode in episodes]

        reward.__name__ = name
        return reward

    def _score(self, players: list["_TrlEnvironment"], completions: list[list[Message]], state: Any) -> None:
        for player, completion in zip(players, completions, strict=True):
            player._finish(completion)
        episodes = [player._episode for player in players]
        groups = [list(group) for _, group in groupby(episodes, lambda episode: episode.task.id)]
        self._rewards.score(groups, state.global_step + 1, self._judge, state.max_steps)
        self._experience = self._engine.learn(self._experience, episodes)
        for player in players:
            player._close()


class _TrlEnvironment:
    """Only `reset` and the tools may be public, as TRL offers every public method to the model."""

    _bridge: Bridge
    _runner: EpisodeRunner | None = None

    def reset(self, task: int, **columns: Any) -> str:
        self._close()
        self._runner = self._bridge.runner(task)
        self._episode, self._scored = self._runner.episode, False
        return self._episode.opening + titled(self._episode.guidance) if self._episode.opening else _OVER

    def _reply(self, message: Message) -> str:
        if not self._runner or not self._runner.requests:
            return _OVER
        self._runner.resume([Completion(message)])
        observation = self._episode.turns[-1].observation if not self._episode.failed else ""
        return observation if self._runner.requests else f"{observation}\n{_OVER}".lstrip()

    def _finish(self, completion: list[Message]) -> None:
        """TRL answers a call to a tool that is not on offer itself, so those are first seen here."""
        assert self._runner
        actions, episode = self._bridge._engine.spec.actions, self._episode
        offered = [tool["function"]["name"] for tool in actions.offered]
        for call in (call for message in completion for call in calls_in(message) if call.name not in offered):
            if call.name in actions.withheld and not episode.failed:
                episode.ending, episode.reason = "flagged", f"It called {call.name}, which is not on offer."
            episode.turns.append(Turn(assistant_message("", [call]), None, "There is no such tool.", valid=False))
        if self._runner.requests and not episode.flagged:
            if not calls_in(last := completion[-1]) and last["role"] == "assistant" and actions.final_answer:
                self._reply(assistant_message(last.get("content") or "", reasoning=last.get("reasoning_content") or ""))
            if self._runner.requests:
                self._runner.resume([CompletionError("lost")])
        self._scored = True

    def _close(self) -> None:
        if self._runner:
            self._runner.close()


def _method(tool: Tool) -> Callable[..., str]:
    """TRL reads a tool's schema from its signature and its docstring."""
    function = tool["function"]
    properties, required = function["parameters"]["properties"], function["parameters"]["required"]

    def method(self: _TrlEnvironment, /, **arguments: Any) -> str:
        return self._reply(assistant_message("", [Action(function["name"], arguments)]))

    def describe(name: str, schema: dict[str, Any]) -> str:
        choices = f" (choices: {json.dumps(schema['enum'])})" if "enum" in schema else ""
        return f"\n    {name}: {schema.get('description') or f'The {name}.'}{choices}"

    kind, empty = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.empty
    types = {name: _TYPES.get(str(schema.get("type")), str) for name, schema in properties.items()}
    parameters = [
        inspect.Parameter(name, kind, default=empty if name in required else None, annotation=annotation)
        for name, annotation in types.items()
    ]
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__signature__ = inspect.Signature([own, *parameters])  # type: ignore[attr-defined]
    method.__annotations__ = types
    method.__name__ = function["name"]
    method.__doc__ = (
        function["description"] + "\n\nArgs:" * bool(properties) + "".join(starmap(describe, properties.items()))
    )
    return method
