"""Lists the public API, one fact a line, so that an addition only adds lines and a break removes one."""

import dataclasses
import importlib
import inspect
import typing
from pathlib import Path

import click

from reactor import Agent, Outcome
from reactor_handlers.cli import COMMANDS
from tests.samples import ROOT

LISTING = Path(__file__).with_name("api.txt")


def public_modules():
    """Those that the reference documents."""
    lines = [
        line for page in ROOT.glob("docs/reference/*.md") for line in page.read_text("utf-8").splitlines()
    ]
    return sorted(line.removeprefix("::: ") for line in lines if line.startswith("::: "))


def of_function(name, function):
    yield f"{name}(){' async' * inspect.iscoroutinefunction(function)}"
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        return
    parameters = [each for each in parameters if each.name not in ("self", "cls") and each.name[0] != "_"]
    for position, each in enumerate(parameters):
        place = f" at {position}" if each.kind <= each.POSITIONAL_OR_KEYWORD else ""
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        yield f"{name}({stars}{each.name}{'' if each.default is each.empty else '='}){place}"


def of_class(name, kind):
    yield from of_function(name, kind)
    ours = [base for base in kind.__mro__ if base.__module__.startswith("reactor")]
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in {*fields, *(member for base in ours for member in vars(base))}:
        if not member.startswith("_"):
            value = getattr(kind, member, None)
            yield from (
                of_function(f"{name}.{member}", value) if inspect.isfunction(value) else [f"{name}.{member}"]
            )
    if issubclass(kind, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-3])


def facts():
    for module in map(importlib.import_module, public_modules()):
        for export in module.__all__:
            name, value = f"{module.__name__}.{export}", getattr(module, export)
            if inspect.isclass(value):
                yield from of_class(name, value)
            else:
                yield from of_function(name, value) if inspect.isfunction(value) else [name]
    yield from of_class("reactor.Machine.builder()", type(Agent.machine.builder()))
    yield from (f"state {state}" for state in Agent.machine.states)
    yield from (f"event {event}" for event in Agent.machine.events)
    yield from (f"outcome {outcome}" for outcome in typing.get_args(Outcome))
    for command in COMMANDS:
        yield f"$ reactor {command}"
        for parameter in importlib.import_module(f"reactor_handlers.cli.{command}").command.params:
            if isinstance(parameter, click.Option):
                yield from (
                    f"$ reactor {command} {flag}" for flag in parameter.opts + parameter.secondary_opts
                )


if __name__ == "__main__":
    LISTING.write_text("".join(f"{fact}\n" for fact in sorted(set(facts()))), encoding="utf-8")
