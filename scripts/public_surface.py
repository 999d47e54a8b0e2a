"""What users' programs, commands and recipes can rely on, in a form that can be held against a later release's.

Each public thing `offers` facts, which may be added to, and `requires` inputs, which may only become fewer.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args, get_origin
from unittest.mock import MagicMock

import typer.main
from pydantic import BaseModel

import localrl
from localrl.cli.main import app
from localrl.export.presets import Preset
from localrl.recipe.importing import import_callable, import_file
from localrl.recipe.lookup import bundled
from localrl.recipe.schema import Recipe
from localrl.serve.app import build_app
from localrl.serve.requests import Feedback, Request

Thing = dict[str, list[str]]
Surface = dict[str, Thing]
_Things = Iterator[tuple[str, Thing]]


def surface() -> Surface:
    things = [*_python(), *_commands("localrl", typer.main.get_command(app)), *_bundled(), *_routes()]
    for name, model in (("recipe", Recipe), ("preset", Preset), ("request", Request), ("feedback", Feedback)):
        things += _settings(name, model)
    return dict(things)


def breaks(old: Surface, new: Surface) -> list[str]:
    """What worked with `old` and would not with `new`."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name in (name for name in old if name in new):
        found += [f"{name} has lost: {fact}" for fact in old[name]["offers"] if fact not in new[name]["offers"]]
        found += [f"{name} now requires {one}" for one in new[name]["requires"] if one not in old[name]["requires"]]
    return found


def function_of(function: Callable[..., Any]) -> Thing:
    offers, requires = [], []
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        offers += [f"{one.name} by name"] * (one.kind != one.POSITIONAL_ONLY)
        offers += [f"{one.name} at {place}"] * (one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD))
        if one.default is not one.empty:
            offers.append(f"{one.name}={one.default!r}")
        elif one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            requires.append(one.name)
    return {"offers": offers, "requires": requires}


def _python() -> _Things:
    for name in localrl.__all__:
        value = getattr(localrl, name)
        if not isinstance(value, type):
            yield f"localrl.{name}", function_of(value)
        elif issubclass(value, Exception):
            yield f"localrl.{name}", _offering([f"is a {base.__name__}" for base in value.__mro__])
        else:
            assert dataclasses.is_dataclass(value)
            thing = function_of(value)
            members = {*vars(value), *(field.name for field in dataclasses.fields(value))}
            thing["offers"] += [f".{member}" for member in sorted(members) if not member.startswith("_")]
            yield f"localrl.{name}", thing


def _commands(name: str, command: Any) -> _Things:
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    options = [one for one in command.params if one not in arguments]
    offers = [f"argument {place}{'...' * (one.nargs < 0)}" for place, one in enumerate(arguments)]
    offers += [flag + " VALUE" * (not one.is_flag) for one in options for flag in (*one.opts, *one.secondary_opts)]
    requires = [f"argument {place}" for place, one in enumerate(arguments) if one.required]
    yield name, {"offers": offers, "requires": requires + [one.opts[0] for one in options if one.required]}
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", inner)


def _bundled() -> _Things:
    yield "bundled recipes", _offering(list(bundled("recipes")))
    yield "bundled presets", _offering(list(bundled("export")))
    for name, path in bundled("reward_fns").items():
        thing = function_of(import_callable(import_file(path, name), name, name))
        yield f"reward {name}", _offering([fact for fact in thing["offers"] if "=" in fact])


def _routes() -> _Things:
    routes: list[Any] = build_app(MagicMock(), None).routes
    yield "routes", _offering([f"{method} {route.path}" for route in routes for method in sorted(route.methods)])


def _settings(name: str, model: type[BaseModel]) -> _Things:
    offers, fields = list(model.model_fields), model.model_fields.items()
    for key, field in fields:
        kinds = list(_within(field.annotation))
        offers += [f"{key}: {choice}" for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
        for section in (kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)):
            tag = get_args(section.model_fields["name"].annotation) if field.discriminator else ()
            yield from _settings(f"{name}.{key}" + "".join(f"[{one}]" for one in tag), section)
    yield name, {"offers": offers, "requires": [key for key, field in fields if field.is_required()]}


def _within(annotation: Any) -> Iterator[Any]:
    yield annotation
    for inner in get_args(annotation):
        yield from _within(inner)


def _offering(facts: list[str]) -> Thing:
    return {"offers": facts, "requires": []}
