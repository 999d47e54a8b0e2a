"""What stays the same from one episode to the next."""

from localrl.chat.actions import ActionFormat
from localrl.envs.protocol import Environment
from localrl.harness.workspace import USAGE, harness_instructions, harness_tools, offered_actions
from localrl.recipe.harness import HarnessSettings
from localrl.recipe.model import AgentSettings
from localrl.records import Episode

_IN_TEXT = "Reply with one command."
_IN_CALLS = "Reply with one tool call. Each takes a step."
_UNTIL_AN_ANSWER = "Make one tool call at a time. Each takes a step. A reply with no call is your last."


def instructions_in(system: str) -> str:
    """A system prompt less the lines that `EpisodeSpec` ends one with."""
    lines = system.split("\n")
    while lines and (lines[-1] in (_IN_TEXT, _IN_CALLS, _UNTIL_AN_ANSWER) or lines[-1].startswith(USAGE)):
        lines.pop()
    return "\n".join(lines)


class EpisodeSpec:
    """The environment, action format, harness and system prompt that all episodes of a rollout share."""

    def __init__(self, env: Environment, agent: AgentSettings, harness: HarnessSettings) -> None:
        self.env = env
        self.agent = agent
        self.harness = harness
        self.harness_actions = offered_actions(harness)
        self.actions = ActionFormat(
            agent.actions, [*env.tools, *harness_tools(harness)], env.final_answer, env.withheld, env.several_calls
        )
        is_users_own = env.several_calls and agent.actions == "tools" and not self.harness_actions
        self._explains_form = bool(self.actions.offered) and not is_users_own
        self.system = self.system_prompt(env.instructions)

    def under(self, harness: HarnessSettings) -> "EpisodeSpec":
        return EpisodeSpec(self.env, self.agent, harness)

    def task_instructions(self, episode: Episode) -> str:
        """The system prompt less its last line, on the form of a reply, which is not for a verifier to follow."""
        return episode.system.rpartition("\n")[0] if self._explains_form else episode.system

    def system_prompt(self, instructions: str) -> str:
        if not self._explains_form:
            usage = []
        elif self.agent.actions == "text":
            usage = [harness_instructions(self.harness), _IN_TEXT]
        elif self.env.final_answer:
            usage = [_UNTIL_AN_ANSWER]
        else:
            usage = [_IN_CALLS]
        return "\n".join(filter(None, [instructions, *usage]))
