"""Machines in files, and diagrams of machines."""

from reactor_handlers.machines.diagrams.formats import draw
from reactor_handlers.machines.diagrams.layout import layout as layout
from reactor_handlers.machines.files import load_machine
from reactor_handlers.machines.importer import find_machine as find_machine
from reactor_handlers.machines.importer import find_object as find_object

# The other names serve the command line and the viewer, and are not public.
__all__ = ["draw", "load_machine"]
