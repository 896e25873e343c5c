"""Tools for testing agents and machines."""

from reactor.testing.clock import VirtualClock
from reactor.testing.scenario import (
    Behaviour,
    Call,
    EventLine,
    Expect,
    Fault,
    ModelLine,
    Scenario,
    SlowHook,
    UserLine,
)
from reactor.testing.scripted import ScriptedModel
from reactor.testing.lanes import Timeline, timeline

__all__ = [
    "Behaviour",
    "Call",
    "EventLine",
    "Expect",
    "Fault",
    "ModelLine",
    "Scenario",
    "ScriptedModel",
    "SlowHook",
    "Timeline",
    "UserLine",
    "VirtualClock",
    "timeline",
]
