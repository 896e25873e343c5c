"""Imports or loads the machine or other object that a command line names."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from reactor import Agent, BuildError, Machine, did_you_mean
from reactor_handlers.machines.documents import SUFFIXES
from reactor_handlers.machines.files import load_machine
from reactor_handlers.paths import is_same_file


def find_machine(spec: str, callbacks: str | None = None) -> Machine[Any]:
    """The machine in a machine file, or at `module:object`. For an agent, its turn table.

    Args:
        spec: A machine file, `module:object` or `file.py:object`.
        callbacks: For a machine file, the module or `module:object` whose functions it names.

    Raises:
        BuildError: It cannot be found, or is not a machine.
    """
    if is_machine_file(spec):
        return load_machine(spec, None if callbacks is None else find_object(callbacks))
    found = find_object(spec)
    machine = found.machine if isinstance(found, Agent) else found
    if not isinstance(machine, Machine):
        raise BuildError(_explain_not_a_machine(spec, found))
    return machine


def find_object(spec: str) -> Any:
    """Import `module:object` or `file.py:object`. Modules in the working folder can be imported.

    Args:
        spec: What to import. The object's name may be dotted. With no colon, it is the module itself.

    Raises:
        BuildError: It is not there, or importing it failed.
    """
    module, names = _split_spec(spec)
    found: Any = _import(module)
    if not names:
        return found
    for name in names.split("."):
        if not hasattr(found, name):
            public = [each for each in dir(found) if not each.startswith("_")]
            raise BuildError(f"{spec}: there is no {name!r}{did_you_mean(name, public)}")
        found = getattr(found, name)
    return found


def is_machine_file(spec: str) -> bool:
    """Whether this names a machine file, rather than code."""
    module, names = _split_spec(spec)
    if names or module.endswith(".py"):
        return False
    if Path(spec).suffix.lower() in SUFFIXES or os.path.isfile(spec):
        return True
    could_be_module = spec.replace(".", "").isidentifier()
    return not could_be_module


def refuse_to_overwrite(output: str | Path | None, *inputs: str | Path | None) -> None:
    """Raise `BuildError` if the output is a file that the command reads."""
    if not output:
        return
    for spec in filter(None, inputs):
        path, _ = _split_spec(os.fspath(spec))
        if is_same_file(output, path):
            raise BuildError(f"{output}: writing there would overwrite the input")


def _explain_not_a_machine(spec: str, found: object) -> str:
    """The error message for an object that is not a machine, with a hint at what was meant."""
    if isinstance(found, ModuleType):
        names = [name for name, value in vars(found).items() if isinstance(value, Machine | Agent)]
        choices = " or ".join(f"{spec}:{name}" for name in names or ["NAME"])
        return f"{spec} is a module; name a machine or an agent in it, as in {choices}"
    hint = "; did you mean to call .build()?" if hasattr(found, "build") else ""
    return f"{spec} is {type(found).__name__}, not a Machine or an Agent{hint}"


def _split_spec(spec: str) -> tuple[str, str]:
    """The module or file, and the dotted name after its colon, which may be empty."""
    module, colon, names = spec.rpartition(":")
    # A Windows path has a colon too, but no Python name follows it.
    if colon and all(name.isidentifier() for name in names.split(".")):
        return module, names
    return spec, ""


def _import(name: str) -> ModuleType:
    path = Path(name).resolve() if name.endswith(".py") else None
    if path and not path.is_file():
        raise BuildError(f"{name}: there is no such file")
    folder = str(path.parent if path else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        return _import_file(path) if path else importlib.import_module(name)
    except BuildError as error:
        raise BuildError(*(f"{name}: {mistake}" for mistake in error.mistakes)) from error
    except Exception as error:
        raise BuildError(f"{name} could not be imported: {type(error).__name__}: {error}") from error


def _import_file(path: Path) -> ModuleType:
    # Register it under its stem, so that the files beside it get the same module when they import it.
    # If another module has that name already, use the whole path.
    for name in (path.stem, str(path)):
        if name not in sys.modules:
            break
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
