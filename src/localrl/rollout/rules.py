"""What stays the same from one episode to the next."""

from localrl.chat.actions import ActionFormat
from localrl.envs.protocol import Environment
from localrl.harness.workspace import harness_instructions, harness_tools, offered_actions
from localrl.recipe.harness import HarnessSettings
from localrl.recipe.schema import AgentSettings
from localrl.records import Episode


class Rules:
    def __init__(self, env: Environment, agent: AgentSettings, harness: HarnessSettings) -> None:
        self.env = env
        self.agent = agent
        self.harness = harness
        self.harness_actions = offered_actions(harness)
        self.actions = ActionFormat(
            agent.actions, [*env.tools, *harness_tools(harness)], env.final_answer, env.withheld
        )
        self.system = self.system_prompt(env.instructions)

    def under(self, harness: HarnessSettings) -> "Rules":
        return Rules(self.env, self.agent, harness)

    def task_instructions(self, episode: Episode) -> str:
        """The system prompt less its last line, on the form of a reply, which is not for a verifier to follow."""
        return episode.system.rpartition("\n")[0] if self.actions.offered else episode.system

    def system_prompt(self, instructions: str) -> str:
        if not self.actions.offered:
            usage = []
        elif self.agent.actions == "text":
            usage = [harness_instructions(self.harness), "Reply with one command."]
        elif self.env.final_answer:
            usage = ["Make one tool call at a time. Each takes a step. A reply with no call is your last."]
        else:
            usage = ["Reply with one tool call. Each takes a step."]
        return "\n".join(filter(None, [instructions, *usage]))
