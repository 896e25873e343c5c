"""Tools for testing agents and machines."""

from reactor.testing.checking.checker import check
from reactor.testing.checking.report import Bounds, CheckReport, Finding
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
    "Bounds",
    "Call",
    "CheckReport",
    "EventLine",
    "Expect",
    "Fault",
    "Finding",
    "ModelLine",
    "Scenario",
    "ScriptedModel",
    "SlowHook",
    "Timeline",
    "UserLine",
    "VirtualClock",
    "check",
    "timeline",
]
