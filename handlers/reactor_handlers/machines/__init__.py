"""Machines in files, and drawings of machines."""

from reactor_handlers.machines.files import load_machine
from reactor_handlers.machines.finding import find_machine, find_object

__all__ = ["find_machine", "find_object", "load_machine"]
