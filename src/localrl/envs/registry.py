"""Opens the environment that a recipe names. A new kind needs a settings class and an entry here."""

from contextlib import closing
from typing import Any, NamedTuple

from localrl.envs.alfworld.env import Alfworld
from localrl.envs.custom import CustomEnv
from localrl.envs.household.env import Household
from localrl.envs.own.prompts import PromptsEnv
from localrl.envs.own.tools import ToolsEnv
from localrl.envs.protocol import Environment
from localrl.envs.terminal.env import TerminalEnv
from localrl.recipe.environments import EnvSettings


class _Entry(NamedTuple):
    env_class: Any
    takes_as_text: bool = False
    """Whether it is also told if actions are text, after its settings."""


ENVIRONMENTS = {
    "household": _Entry(Household),
    "alfworld": _Entry(Alfworld),
    "tools": _Entry(ToolsEnv, takes_as_text=True),
    "prompts": _Entry(PromptsEnv),
    "terminal": _Entry(TerminalEnv),
    "custom": _Entry(CustomEnv, takes_as_text=True),
}


def open_environment(settings: EnvSettings, as_text: bool) -> Environment:
    env_class, takes_as_text = ENVIRONMENTS[settings.name]
    env: Environment = env_class(settings, as_text) if takes_as_text else env_class(settings)
    return env


def describe_environment(settings: EnvSettings, as_text: bool) -> Environment:
    """Has the environment's `instructions`, `perceive`, `reversible`, `final_answer` and `rate`, and cannot be played.

    A built-in environment has these on its class, so it needs no download and no sandbox.
    """
    if settings.is_builtin:
        described: Environment = ENVIRONMENTS[settings.name].env_class
        return described
    with closing(open_environment(settings, as_text)) as env:
        return env
