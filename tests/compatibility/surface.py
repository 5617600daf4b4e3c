"""The public surface, a line for each name, argument and flag."""

import dataclasses
import enum
import importlib
import inspect

import typer

from graphkiln import cli, options

MODULES = ("graphkiln", "graphkiln.backend", "graphkiln.onnxruntime", "graphkiln.ray")
# Users get these from functions, and never make them.
MADE_BY_GRAPHKILN = ("graphkiln.Model",)


def _arguments(name, function):
    parameters = inspect.signature(function).parameters.values()
    for position, x in enumerate(x for x in parameters if x.name != "self"):
        if x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD):
            yield f"{name}({x.kind.description})"
        else:
            place = "keyword" if x.kind == x.KEYWORD_ONLY else position
            default = "required" if x.default is x.empty else f"default {x.default!r}"
            yield f"{name}({x.name}: {place}, {default})"


def _members(name, value):
    yield name
    if not inspect.isclass(value):
        if callable(value):
            yield from _arguments(name, value)
        return
    yield from (f"{name} is a {x.__name__}" for x in value.__mro__[1:] if issubclass(x, Exception))
    if issubclass(value, enum.Enum):
        yield from (f"{name}.{x.name} = {x.value}" for x in value)
    elif dataclasses.is_dataclass(value):
        yield from (f"{name}.{x.name}" for x in dataclasses.fields(value) if x.name[0] != "_")
    elif "__init__" in vars(value) and name not in MADE_BY_GRAPHKILN:
        yield from _arguments(name, value)
    for member, each in vars(value).items():
        is_public = member[0] != "_" or member in ("__call__", "__enter__")
        if is_public and (inspect.isfunction(each) or isinstance(each, property)):
            yield from _members(f"{name}.{member}", each)


def _commands(name, command):
    yield name
    for parameter in command.params:
        for spelling in (*parameter.opts, *parameter.secondary_opts):
            yield f"{name} {spelling}" + (": required" if parameter.required else "")
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", inner)


def surface():
    lines = [f"option {name}" for name in options.TABLE]
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            lines += _members(f"{module.__name__}.{name}", getattr(module, name))
    return sorted({*lines, *_commands("$ graphkiln", typer.main.get_command(cli.app))})
