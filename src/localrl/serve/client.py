"""Presents a client and its request to the episode loop, as an environment and an episode spec."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import cast

from localrl.chat.actions import ActionFormat, InvalidAction
from localrl.chat.tool_calls import calls_in, parameters_of
from localrl.envs.protocol import COMMAND_TOOLS, Environment, Perceive, Rate, perceive_result
from localrl.envs.registry import describe_environment
from localrl.recipe.environments import EnvSettings
from localrl.recipe.harness import HarnessSettings
from localrl.recipe.model import AgentSettings
from localrl.records import HARNESS_PARAMETERS, Action, Message, Tool
from localrl.rollout.spec import EpisodeSpec, instructions_in
from localrl.serve.requests import Request

_UNTRAINED = {
    "track": "track says what is known so far",
    "commit": "commit records the subgoal that you start (it is not git's commit)",
    "recall": "recall searches the lessons of earlier conversations",
    "note": "note saves a lesson for later ones",
}
_NAMED_IN_A_CALL = re.compile(
    r"""(?:<tool_call>\s*|<function=|(?:<tool_call>|<\|python_tag\|>|\A)\s*\{\s*["']name["']\s*:\s*["'])([\w.-]+)"""
)
_OPENED_CALL = re.compile(r"^[ \t]*(?:<tool_call>|<function=|<\|python_tag\|>)", re.MULTILINE)


@dataclass(frozen=True)
class ClientEnv:
    """Stands in for an environment, with what the episode loop reads of one. The client does the real steps."""

    instructions: str = ""
    perceive: Perceive = perceive_result
    reversible: Collection[str] = ()
    final_answer: bool = True
    rate: Rate | None = None
    several_calls: bool = False
    tools: Collection[Tool] = ()
    withheld: Collection[str] = ()
    read_only: Collection[str] = ()

    @classmethod
    def like(cls, settings: EnvSettings | None, agent: AgentSettings) -> "ClientEnv":
        if settings is None:
            return cls()
        env = describe_environment(settings, agent.actions == "text")
        return cls(env.instructions, env.perceive, env.reversible, env.final_answer, env.rate, env.several_calls)


@dataclass(frozen=True)
class _ClientActions(ActionFormat):
    """It checks the harness's calls, and that a tool exists. The rest is for the client to judge."""

    own: Collection[str] = ()
    must_call: bool = False

    def read(self, reply: Message) -> Action:
        calls = calls_in(reply)
        if self.style == "text":
            return super().read(reply) if reply["content"].strip() or self.final_answer else Action.command("")
        if not calls and self.must_call:
            raise InvalidAction("Reply with a tool call.")
        if not calls and self.final_answer and self._tries_a_call(reply["content"]):
            raise InvalidAction("That tool call is malformed.")
        if not calls:
            return Action.final(reply["content"])
        if unknown := [call.name for call in calls if parameters_of(call.name, self.offered) is None]:
            raise InvalidAction(f"There is no tool named {unknown[0]}.")
        return super().read(reply) if calls[0].name in self.own else calls[0]

    def _tries_a_call(self, text: str) -> bool:
        """Text that only speaks of calls, or is JSON with a `name`, is an answer."""
        names = {tool["function"]["name"] for tool in self.offered}
        client_has_tools = bool(names - set(self.own))
        return bool(names & set(_NAMED_IN_A_CALL.findall(text)) or (client_has_tools and _OPENED_CALL.search(text)))


class RequestSpec(EpisodeSpec):
    """The episode spec of one request. A model that was trained on commands uses them, unless the client has tools."""

    def __init__(
        self, client: ClientEnv, request: Request, agent: AgentSettings, harness: HarnessSettings, has_env: bool
    ) -> None:
        tools = request.offered
        as_trained = has_env and bool(tools) == (agent.actions == "tools")
        self.in_commands = as_trained and not tools and not client.final_answer
        self.must_call = request.must_call
        self._explains = not as_trained
        if not as_trained:
            client = ClientEnv(perceive=client.perceive if agent.actions == "tools" else perceive_result)
        # A client's tool keeps its name, and the harness does without that action.
        taken = [name for name in HARNESS_PARAMETERS if parameters_of(name, tools) is not None]
        super().__init__(
            cast(Environment, replace(client, tools=COMMAND_TOOLS if self.in_commands else tools)),
            agent if as_trained else agent.model_copy(update={"actions": "tools"}),
            harness.model_copy(update={"without": [*harness.without, *taken]}),
        )
        style, offered = self.actions.style, self.actions.offered
        self.actions = _ClientActions(
            style, offered, client.final_answer, own=self.harness_actions, must_call=request.must_call
        )

    def system_for(self, system: str | None) -> str:
        """The client's instructions take the place of the environment's. One that sends our own prompt gets it once."""
        return self.system if system is None else self.system_prompt(instructions_in(system))

    def system_prompt(self, instructions: str) -> str:
        """A model that was not trained for this client is told what the harness is for."""
        if not self._explains:
            return super().system_prompt(instructions)
        uses = "; ".join(_UNTRAINED[name] for name in self.harness_actions)
        return "\n".join(filter(None, [instructions, uses and f"You have a workspace, to use where it helps: {uses}."]))
