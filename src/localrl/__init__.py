"""Make a small open model a better agent on one GPU. The names here are the whole public Python interface."""

from localrl.api import doctor, evaluate, export_model, init, plan, recipes, run
from localrl.errors import CheckError, InputError, RunError
from localrl.records import Action, Episode, Task, Turn

__all__ = [
    "Action",
    "CheckError",
    "Episode",
    "InputError",
    "RunError",
    "Task",
    "Turn",
    "doctor",
    "evaluate",
    "export_model",
    "init",
    "plan",
    "recipes",
    "run",
]
