"""Opens the environment that a recipe names. A new kind needs a settings class and an entry here."""

from contextlib import closing
from typing import Any

from localrl.envs.agent.env import AgentEnv
from localrl.envs.alfworld.env import Alfworld
from localrl.envs.custom import CustomEnv
from localrl.envs.household.env import Household
from localrl.envs.own.grading import Grader
from localrl.envs.own.mcp_server import McpEnv
from localrl.envs.own.prompts import PromptsEnv
from localrl.envs.own.tools import ToolsEnv
from localrl.envs.protocol import Environment
from localrl.envs.terminal.env import TerminalEnv
from localrl.recipe.environments import EnvSettings

ENVIRONMENTS: dict[str, Any] = {
    "household": Household,
    "alfworld": Alfworld,
    "tools": ToolsEnv,
    "prompts": PromptsEnv,
    "agent": AgentEnv,
    "mcp": McpEnv,
    "terminal": TerminalEnv,
    "custom": CustomEnv,
}


def open_environment(settings: EnvSettings, as_text: bool, rubric: Grader | None = None) -> Environment:
    """Those that have the user's own tools are told whether actions are text, which limits what a tool can be.

    `rubric` is the grader that `env.grader` describes.
    """
    kind = ENVIRONMENTS[settings.name]
    options: dict[str, Any] = {"as_text": as_text} if kind in (ToolsEnv, CustomEnv) else {}
    env: Environment = kind(settings, **options, **{"rubric": rubric} if rubric else {})
    return env


def describe_environment(settings: EnvSettings, as_text: bool) -> Environment:
    """Has the environment's `instructions`, `perceive`, `reversible`, `final_answer` and `rate`, and cannot be played.

    A built-in environment has these on its class, so it needs no download and no sandbox.
    """
    if settings.is_builtin:
        described: Environment = ENVIRONMENTS[settings.name]
        return described
    with closing(open_environment(settings, as_text)) as env:
        return env
