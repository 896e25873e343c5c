"""Tools for testing agents and machines."""

from reactor.testing.clock import VirtualClock
from reactor.testing.scripted import ScriptedModel

__all__ = ["ScriptedModel", "VirtualClock"]
