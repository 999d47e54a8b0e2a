"""Opens the environment that a recipe names."""

from collections.abc import Callable
from typing import Any

from localrl.envs.alfworld.env import Alfworld
from localrl.envs.household.env import Household
from localrl.envs.own.prompts import Prompts
from localrl.envs.own.tools import Tools
from localrl.envs.protocol import Environment
from localrl.envs.terminal.env import TerminalTasks
from localrl.recipe.environments import EnvSettings

KINDS: dict[str, Callable[[Any], Environment]] = {
    "household": Household,
    "alfworld": Alfworld,
    "prompts": Prompts,
    "terminal": TerminalTasks,
}


def open_environment(settings: EnvSettings, as_text: bool) -> Environment:
    return Tools(settings, as_text) if settings.name == "tools" else KINDS[settings.name](settings)
