"""Checks events that come without their data against a table's rows. Any guard may pass."""

from typing import Any

from msgspec.structs import replace

from reactor import EventDeclined, Machine
from reactor_handlers.logs.report import SessionReport, Step
from reactor_handlers.logs.tally import Tally


class RowFollower:
    """Follows one session, as the states that it may be in. The first of them is the one reported."""

    def __init__(self, tally: Tally, machine: Machine[Any] | None, state: str | None) -> None:
        self.tally, self._machine = tally, machine
        self.states = [] if state is None else [state]

    def take_name(self, event: str, time: float | None) -> None:
        """An event known only by name."""
        assert self._machine
        sources, routes = self.states, self._machine.routes
        source, kind = sources[0], "transition"
        if taken := [route for state in sources for route in routes.get((state, event), ())]:
            source, self.states = taken[0].source, list(dict.fromkeys(route.target for route in taken))
        else:
            self._decline(source, event)
            # Either this event is a stray, or some before it are missing.
            onward = [route.target for (_, name), found in routes.items() if name == event for route in found]
            kind, self.states = "problem", list(dict.fromkeys([*onward, *sources]))
        session = self.tally.session
        session.turns += event == "user_message"
        session.tool_calls += event == "tool_needed"
        session.tool_results += event == "tool_result"
        self._count(Step(self.tally.number, self.tally.where, time, source, event, self.states[0], kind))

    def take_step(self, step: Step) -> None:
        """An event that says which states it went between."""
        machine, source, event = self._machine, step.source, step.event
        known = len(self.tally.session.problems)
        if self.states and source != self.states[0]:
            message = f"{event!r} starts from {source}, but the session was in {self.states[0]}"
            self.tally.problem(self.states[0], event, message, self._expected(self.states[0]))
        elif machine and step.kind == "transition":
            targets = [route.target for route in machine.routes.get((source, event), ())]
            if not targets:
                self._decline(source, event)
            elif step.target not in targets:
                ways = " or ".join(dict.fromkeys(targets))
                message = f"{event!r} leads from {source} to {ways}, not to {step.target}"
                self.tally.problem(source, event, message, self._expected(source))
        self.states = [step.target]
        self._count(step if len(self.tally.session.problems) == known else replace(step, kind="problem"))

    def close(self) -> SessionReport:
        return self.tally.close(self.states[0] if self.states else "")

    def _decline(self, state: str, event: str) -> None:
        expected = self._expected(state)
        self.tally.problem(state, event, str(EventDeclined(state, event, expected)), expected)

    def _expected(self, state: str) -> list[str]:
        return [str(event) for event in self._machine.expected(state)] if self._machine else []

    def _count(self, step: Step) -> None:
        if step.kind == "stale":
            self.tally.stale()
        else:
            self.tally.event(step.time, step.source, step.event)
        if self.tally.keeps:
            self.tally.session.steps.append(step)
