"""Make a small open model a better agent on one GPU. The names here are the whole public Python interface."""

from localrl.api import (
    check,
    check_data,
    convert_data,
    doctor,
    evaluate,
    export_model,
    fit_router,
    gate_data,
    improve_model,
    init,
    plan,
    recipes,
    run,
    serve_model,
    trl_arguments,
    write_report,
)
from localrl.envs.protocol import EnvFailure, Environment, EnvSession, StepResult, Verdict
from localrl.errors import CheckError, InputError, RunError
from localrl.records import Action, Episode, Task, Turn
from localrl.report.result import Report

__all__ = [
    "Action",
    "CheckError",
    "EnvFailure",
    "EnvSession",
    "Environment",
    "Episode",
    "InputError",
    "Report",
    "RunError",
    "StepResult",
    "Task",
    "Turn",
    "Verdict",
    "check",
    "check_data",
    "convert_data",
    "doctor",
    "evaluate",
    "export_model",
    "fit_router",
    "gate_data",
    "improve_model",
    "init",
    "plan",
    "recipes",
    "run",
    "serve_model",
    "trl_arguments",
    "write_report",
]
