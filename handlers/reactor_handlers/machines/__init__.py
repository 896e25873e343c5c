"""Machines in files, and drawings of machines."""

from reactor_handlers.machines.drawing import draw
from reactor_handlers.machines.files import load_machine
from reactor_handlers.machines.finding import find_machine, find_object
from reactor_handlers.machines.placing import Layout, layout

__all__ = ["Layout", "draw", "find_machine", "find_object", "layout", "load_machine"]
