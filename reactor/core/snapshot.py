"""A run at one instant, and what one event makes of it. All of it is immutable data."""

from collections.abc import Mapping
from typing import Any, Generic, Literal

from msgspec import Struct

from reactor.machine.table import Machine
from reactor.machine.types import C, Event, Route, Transition


class Job(Struct, frozen=True):
    """Work that should be running. `idempotent` work may be started again after a crash."""

    kind: str
    subject: Any = None
    idempotent: bool = False
    owner: str | None = None


class Timer(Struct, frozen=True):
    """An event to raise at a deadline, in seconds since the epoch. `owner` is the state it dies with."""

    deadline: float
    event: str
    data: Any = None
    owner: str | None = None


class Plan(Struct, frozen=True):
    """The live work and timers, by token, and the event that is due at once, if any."""

    jobs: Mapping[str, Job]
    timers: Mapping[str, Timer]
    due: Event | None = None


NO_PLAN = Plan({}, {})


class Snapshot(Struct, Generic[C], frozen=True):
    """A run after its `seq`th record. `aborted` holds the reason, if a hook ended it."""

    state: str
    context: C
    plan: Plan
    seq: int
    time: float
    transitions: int = 0
    aborted: str | None = None


Kind = Literal["transition", "stale", "ignored", "aborted"]


class Step(Struct, Generic[C], frozen=True):
    """What an event led to: write its record, cancel the `cancel` jobs, then start the `start` jobs."""

    snapshot: Snapshot[C]
    event: Event
    kind: Kind
    route: Route | None = None
    transition: Transition[C] | None = None
    start: tuple[str, ...] = ()
    cancel: tuple[str, ...] = ()


class PlannedMachine(Machine[C]):
    """A table whose work and timers follow from its context, rather than one of each to a state."""

    def seed(self, initial: Any) -> C:
        """The first context, from what a journal's first record holds."""
        raise NotImplementedError

    def settle(self, state: str, context: C, time: float) -> C:
        """What holds after every row's update, whichever row it was."""
        raise NotImplementedError

    def plan(self, state: str, context: C) -> Plan:
        """What should be running, waiting and due."""
        raise NotImplementedError
