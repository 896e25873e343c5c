"""A plain machine as the checker walks it: with its own guards and updates, or with guards left open."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from reactor.core import Snapshot, Step, begin
from reactor.core.codec import encode
from reactor.core.limits import Limits
from reactor.errors import DataError
from reactor.machine.table import Machine
from reactor.machine.types import DENIED, FAILED, INTERRUPT, TIMEOUT, Callback, Event, Transition, name_of
from reactor.testing.checking.walk import Move, Node, Violation

_LOOP_DATA = {FAILED: "it broke", INTERRUPT: "interrupted", DENIED: {"event": "", "reason": "a hook said no"}}


class MachineWorld:
    """Runs the machine's own guards and updates, on a context and on the given samples of events."""

    def __init__(
        self,
        machine: Machine[Any],
        context: Any,
        samples: Sequence[Event],
        deepest: float,
        limits: Limits,
        resting: frozenset[str],
    ) -> None:
        self.machine = machine
        self.deepest = deepest
        self._samples = samples
        self._resting = resting
        self._counted = frozenset(() if limits.max_transitions is None else ["max_transitions"])
        self.first = Node(begin(machine, context, 0.0), notes=_comparable(context))

    def time(self, node: Node) -> float:
        return 0.0

    def variants(self, state: str, name: str) -> list[Any]:
        """The data to try an event with."""
        return [event.data for event in self._samples if event.name == name] or [_LOOP_DATA.get(name)]

    def moves(self, node: Node) -> Iterator[Move]:
        state, plan = node.step.snapshot.state, node.step.snapshot.plan
        timed = any(self.machine.states[name].timeout for name in self.machine.lineage(state))
        for name in self.machine.expected(state):
            if name == TIMEOUT and timed:
                tokens: list[str | None] = list(plan.timers)
            elif name in (INTERRUPT, TIMEOUT, DENIED):
                tokens = [None]
            else:  # Work may end with any event, and the host may send any.
                tokens = [*plan.jobs] if name == FAILED and plan.jobs else [*plan.jobs, None]
            for token in tokens:
                for data in self.variants(state, name):
                    yield Move(
                        Event(name, data, token), outside=token is None or self.has_unknown_guard(state, name)
                    )

    def has_unknown_guard(self, state: str, name: str) -> bool:
        """Whether a guard that the checker cannot see into has a say in this event."""
        return False

    def judge(self, node: Node) -> Violation | None:
        assert node.parent
        node.notes, before = _comparable(node.step.snapshot.context), node.parent.step.snapshot
        # A node's notes are its context as JSON. If the parent's no longer match, an update changed it.
        now = _comparable(before.context)
        if now == node.parent.notes:
            return None
        node.parent.notes = now
        how = f"{node.step.event.name!r} in {before.state} changed the context in place; return a new one"
        return Violation("error", "in place", how)

    def key(self, node: Node) -> Hashable:
        state, plan = node.step.snapshot.state, node.step.snapshot.plan
        working = frozenset(job.owner for job in plan.jobs.values())
        return state, node.notes, working, frozenset(timer.owner for timer in plan.timers.values())

    def inspect(self, node: Node) -> Iterator[Violation]:
        machine, state, plan = self.machine, node.step.snapshot.state, node.step.snapshot.plan
        if plan.timers or not machine.expected(state) or self._resting.intersection(machine.lineage(state)):
            return
        working = [machine.states[job.owner or ""].execute for job in plan.jobs.values()]
        if working:
            yield Violation(
                "no timeout", state, f"state '{state}' can wait for ever on {name_of(working[0])}"
            )
        elif state != machine.initial:
            events = " or ".join(machine.expected(state))
            how = f"state '{state}' can wait for ever for {events}; give it a timeout, or name it as resting"
            yield Violation("no timeout", state, how)

    def running_limits(self, before: Snapshot[Any], taken: Step[Any]) -> frozenset[str]:
        timers = taken.snapshot.plan.timers
        return self._counted.union(
            t.owner or "" for token, t in before.plan.timers.items() if token in timers
        )


class OpenGuardWorld(MachineWorld):
    """Runs none of the user's code. Each guard goes both ways: an event's data names the one that passes."""

    def __init__(self, machine: Machine[Any], limits: Limits, resting: frozenset[str]) -> None:
        rows = [replace(row, guard=row.guard and _OpenGuard(row.guard), update=None) for row in machine.rows]
        opened = Machine[Any](machine.initial, rows, states=machine.states.values(), name=machine.name)
        super().__init__(opened, None, (), math.inf, limits, resting)

    def variants(self, state: str, name: str) -> list[Any]:
        guards = [route.row.guard for route in self.machine.routes[state, name]]
        return [*(guard.real for guard in guards if isinstance(guard, _OpenGuard)), None]

    def has_unknown_guard(self, state: str, name: str) -> bool:
        return self.machine.routes[state, name][0].row.guard is not None


class _OpenGuard:
    """Stands in for a guard. It passes exactly when the event's data is the guard that it stands for."""

    def __init__(self, real: Callback) -> None:
        self.real = real
        self.__name__ = name_of(real)

    def __call__(self, transition: Transition[Any]) -> bool:
        return transition.data is self.real


def _comparable(context: Any) -> bytes | str:
    try:
        return encode(context)
    except DataError:
        return repr(getattr(context, "__dict__", context))
