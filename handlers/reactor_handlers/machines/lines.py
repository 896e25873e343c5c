"""What a diagram says, whatever its format: one line for each row, grouped into arrows and states."""

import dataclasses
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

from reactor import Machine, Row, State

INK, FAINT, MARK, PAPER, SHADE, VISITED = "#1f2937", "#8b94a3", "#0b62d6", "#ffffff", "#f6f7f9", "#dceafe"
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


@dataclasses.dataclass(frozen=True)
class Line:
    """A line of text: a row, or else a state's work or timeout.

    Attributes:
        text: What to show.
        row: The row's index in `machine.rows`.
        taken: How often the run took the row, if a run is marked.
    """

    text: str
    row: int | None = None
    taken: int | None = None

    @property
    def colour(self) -> str:
        return INK if self.taken is None else MARK if self.taken else FAINT


class Content:
    """A table's text. Rows between the same two states share an arrow; the rest are listed in their state."""

    def __init__(self, machine: Machine[Any], path: Sequence[Row] | None = None) -> None:
        self.machine = machine
        self.inside = {name: _settings(state) for name, state in machine.states.items()}
        self.arrows: dict[tuple[str, str], list[Line]] = {}
        self.children: dict[str | None, list[str]] = {}
        for name, state in machine.states.items():
            self.children.setdefault(state.parent, []).append(name)
        counts = Counter(map(id, path or ()))
        for index, row in enumerate(machine.rows):
            taken = None if path is None else counts[id(row)]
            text = row.event + (f" [{_name_of(row.guard)}]" if row.guard else "")
            text += "" if taken is None else f" \N{MULTIPLICATION SIGN}{taken}"
            if row.target is None or row.target == row.source:
                self.inside[row.source].append(Line(shown(f"↻ {text}" if row.target else text), index, taken))
            else:
                self.arrows.setdefault((row.source, row.target), []).append(Line(shown(text), index, taken))
        self.visited = frozenset() if path is None else _visited(machine, path)

    def fill(self, state: str) -> str:
        return SHADE if state in self.children else VISITED if state in self.visited else PAPER


def shown(text: str) -> str:
    """The text with control characters spelt out, since no format can hold them."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def arrow_colour(lines: Sequence[Line]) -> str:
    return MARK if any(line.taken for line in lines) else lines[0].colour


def _visited(machine: Machine[Any], path: Sequence[Row]) -> frozenset[str]:
    states = [machine.initial]
    for row in path:
        routes = machine.routes.get((states[-1], row.event), ())
        states += [route.target for route in routes if route.row is row]
    return frozenset(states)


def _settings(state: State) -> list[Line]:
    lines = [Line(shown(f"execute: {_name_of(state.execute)}"))] if state.execute else []
    return lines + ([Line(f"timeout: {state.timeout:g} s")] if state.timeout else [])


def _name_of(function: object) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))
