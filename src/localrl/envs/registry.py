"""Opens the environment that a recipe names."""

from collections.abc import Callable
from typing import Any

from localrl.envs.alfworld.env import Alfworld
from localrl.envs.household.env import Household
from localrl.envs.own.prompts import PromptsEnv
from localrl.envs.own.tools import ToolsEnv
from localrl.envs.protocol import Environment
from localrl.envs.terminal.env import TerminalEnv
from localrl.recipe.environments import EnvSettings

KINDS: dict[str, Callable[[Any], Environment]] = {
    "household": Household,
    "alfworld": Alfworld,
    "prompts": PromptsEnv,
    "terminal": TerminalEnv,
}


def open_environment(settings: EnvSettings, as_text: bool) -> Environment:
    return ToolsEnv(settings, as_text) if settings.name == "tools" else KINDS[settings.name](settings)
