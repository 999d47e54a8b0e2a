"""Opens the environment that a recipe names."""

from localrl.envs.alfworld.env import Alfworld
from localrl.envs.household.env import Household
from localrl.envs.protocol import Environment
from localrl.envs.tools import Tools
from localrl.recipe.schema import EnvSettings


def open_environment(settings: EnvSettings, as_text: bool) -> Environment:
    if settings.name == "household":
        return Household(settings)
    return Alfworld(settings) if settings.name == "alfworld" else Tools(settings, as_text)
