"""The names, arguments, flags and routes that users' programs rest on.

A line of surface.txt is kept for ever. `python -m tests.compatibility.test_surface` adds new ones.
"""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import Unpack, get_args, get_origin, get_overloads
from unittest.mock import Mock

import typer.main
from pydantic import BaseModel

import perdure
import perdure.adapters
import perdure.standin
import perdure.sync
import perdure.testing
from perdure.api.app import create_app
from perdure.api.settings import Settings
from perdure.cli.app import build_app
from perdure.client.schedules import Schedules
from perdure_strategies.memory import Memory

PINNED = Path(__file__).with_name("surface.txt")

# Only Perdure's own packages call these, so they are no promise: the `of` that makes a model from
# another form, and the constructors of what users only receive.
ONLY_RECEIVED = (perdure.Run, perdure.sync.Run, perdure.Tool, Schedules)
_ATTRIBUTE = re.compile(r"self\.([a-z]\w*)(?::.*)? = ")


def parameters(name, function):
    yield name
    for variant in get_overloads(function) or [function]:
        listed = inspect.signature(variant).parameters.values()
        for place, each in enumerate(each for each in listed if each.name not in ("self", "cls")):
            if get_origin(each.annotation) is Unpack:
                [options] = get_args(each.annotation)
                yield from (f"{name}({option})" for option in options.__annotations__)
            elif each.kind is each.POSITIONAL_OR_KEYWORD:
                yield f"{name}({place}:{each.name})"
            elif each.kind is each.KEYWORD_ONLY:
                yield f"{name}({each.name})"


def unexported_models(annotation):
    """The rows of a report, which users read though they cannot import their classes."""
    for argument in get_args(annotation):
        yield from unexported_models(argument)
    model = inspect.isclass(annotation) and issubclass(annotation, BaseModel)
    if model and annotation.__name__ not in perdure.__all__:
        yield annotation


def members(name, cls):
    yield name
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    names = cls.model_fields if issubclass(cls, BaseModel) else [field.name for field in fields]
    yield from (f"{name}.{field}" for field in names if not field.startswith("_"))
    for field, info in cls.model_fields.items() if issubclass(cls, BaseModel) else ():
        for row in unexported_models(info.annotation):
            yield from (f"{name}.{field}.{column}" for column in row.model_fields)
    for base in cls.__mro__:
        for member, value in vars(base).items() if base.__module__.startswith("perdure") else ():
            if member == "__init__" and value is cls.__init__ and inspect.isfunction(value):
                if not (fields or issubclass(cls, ONLY_RECEIVED)):
                    yield from parameters(name, value)
                    attributes = _ATTRIBUTE.findall(inspect.getsource(value))
                    yield from (f"{name}.{attribute}" for attribute in attributes)
            elif not member.startswith(("_", "model_")) and member != "of":
                if inspect.isfunction(function := getattr(value, "__func__", value)):
                    yield from parameters(f"{name}.{member}", function)
                elif isinstance(value, property):
                    yield f"{name}.{member}"


def flags(name, command):
    yield name
    for parameter in command.params:
        yield from (f"{name} {flag}" for flag in parameter.opts if flag.startswith("-"))
    for word, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", inner)


def surface():
    lines = set(flags("$ perdure", typer.main.get_command(build_app())))
    paths = create_app(Mock(), Settings()).openapi()["paths"]
    lines.update(
        f"{method.upper()} {path}" for path, methods in paths.items() for method in methods
    )
    lines.update(parameters("perdure.tool", type(perdure.tool).__call__))
    lines.update(parameters("perdure.tool.effect", type(perdure.tool).effect))
    lines.update(
        line for line in members("perdure.Context.memory", Memory) if "memory(" not in line
    )
    lines.update(members("perdure.Client.schedules", Schedules))
    for module in (perdure, perdure.adapters, perdure.sync, perdure.testing, perdure.standin):
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                lines.update(members(full, value))
            else:
                lines.update(parameters(full, value) if inspect.isfunction(value) else [full])
    return lines


def test_nothing_public_has_gone_and_nothing_has_become_public_by_accident():
    assert surface() == set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    kept = set(PINNED.read_text().splitlines()) if PINNED.exists() else set()
    PINNED.write_text("".join(f"{line}\n" for line in sorted(kept | surface())))
