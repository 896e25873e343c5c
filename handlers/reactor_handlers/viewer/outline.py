"""The state diagram. Its arrows have no labels, so that it fits beside the conversation."""

from collections.abc import Iterable
from typing import Any

from reactor import BuildError, Machine, Row, State
from reactor_handlers.logs import SessionReport, Step
from reactor_handlers.machines import layout

Pair = tuple[str, str]


class Outlines:
    """The diagrams of a page. Sessions of one table share theirs."""

    def __init__(self) -> None:
        self.drawn: list[dict[str, Any] | None] = []
        self._indexes: dict[object, int] = {}

    def index_of(self, session: SessionReport) -> int:
        machine = session.machine
        if machine:
            states = tuple(State(s.name, s.parent, s.initial, s.final) for s in machine.states.values())
            initial, moves = (
                machine.initial,
                tuple((row.source, row.event, row.target) for row in machine.rows),
            )
        else:  # With no table, the transitions that were seen stand in for it.
            moves = tuple(dict.fromkeys((step.source, step.event, step.target) for step in session.steps))
            names = dict.fromkeys(name for source, _, target in moves for name in (source, target) if name)
            states, initial = tuple(map(State, names)), next(iter(names), "")
        if (key := (initial, states, moves)) not in self._indexes:
            self._indexes[key] = len(self.drawn)
            self.drawn.append(_draw(initial, states, moves))
        return self._indexes[key]


def arrow_of(machine: Machine[Any] | None, step: Step) -> Pair | None:
    """The ends of the arrow that a step took, which may be a parent's. None if it stayed put."""
    if step.kind != "transition" or step.source == step.target:
        return None
    for route in machine.routes.get((step.source, step.event), ()) if machine else ():
        if route.target == step.target and route.row.target:
            return route.row.source, route.row.target
    return step.source, step.target


def _draw(
    initial: str, states: tuple[State, ...], moves: Iterable[tuple[str, str, str | None]]
) -> dict[str, Any] | None:
    events: dict[Pair, dict[str, None]] = {}
    for source, event, target in moves:
        if target and target != source:
            events.setdefault((source, target), {})[event] = None
    rows = [Row(source, str(number), target) for number, (source, target) in enumerate(events)]
    try:
        placed = layout(Machine(initial, rows, states=states))
    except BuildError:  # It is too large to lay out.
        return None
    parents, finals = {state.parent for state in states}, {state.name for state in states if state.final}
    boxes = [
        {
            "state": box.state,
            "frame": (box.x, box.y, box.width, box.height),
            "kind": "parent" if box.state in parents else "final" if box.state in finals else "",
        }
        for box in placed.boxes
    ]
    arrows = [
        {"ends": (a.source, a.target), "points": a.points, "events": list(events[a.source, a.target])}
        for a in placed.arrows
    ]
    return {"size": (placed.width, placed.height), "boxes": boxes, "arrows": arrows, "start": placed.start}
