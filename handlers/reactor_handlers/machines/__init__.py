"""Machines in files, and drawings of machines."""

from reactor_handlers.machines.drawing import draw
from reactor_handlers.machines.files import load_machine
from reactor_handlers.machines.finding import find_machine as find_machine
from reactor_handlers.machines.finding import find_object as find_object
from reactor_handlers.machines.placing import layout as layout

# The other names serve the command line and the viewer, and are not public.
__all__ = ["draw", "load_machine"]
