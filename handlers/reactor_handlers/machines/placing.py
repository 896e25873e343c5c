"""Gives every state and arrow of a table a position, so that no text is covered or crossed.

Each state's children are laid out by themselves, and then take part in their parent's layout as one box.
An arrow is planned from its upper end down: out through the bottom of any boxes around that end, and in
through the top of those around the other. Its label takes a cell of its own.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from reactor import BuildError, Machine, Row
from reactor_handlers.machines.layers import Cell, Link, arrange, depths, straighten
from reactor_handlers.machines.lines import Content, Line, columns, shown

Point = tuple[float, float]
Pair = tuple[str, str]
CHARACTER, LINE, TITLE, PAD = 7.3, 16.0, 30.0, 10.0
MAX_DRAWN = 500
_START = ""  # The dot that points at the initial state. No state has this name.


@dataclasses.dataclass(frozen=True)
class Box:
    """A state. Its name and `lines` go at the top left; a parent's children are to the right of them."""

    state: str
    x: float
    y: float
    width: float
    height: float
    lines: tuple[Line, ...]


@dataclasses.dataclass(frozen=True)
class Arrow:
    """The rows from one state to another. It is vertical at its `points`. `label` is its text's top left."""

    source: str
    target: str
    points: tuple[Point, ...]
    label: Point
    lines: tuple[Line, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """A diagram, in pixels, for 12 px monospaced text in lines of 16 px.

    Attributes:
        width: Of the whole.
        height: Of the whole.
        boxes: The states, each parent before its children.
        arrows: The rows that lead to another state. The others are among their state's lines.
        start: The points of the arrow to the initial state.
    """

    width: float
    height: float
    boxes: tuple[Box, ...]
    arrows: tuple[Arrow, ...]
    start: tuple[Point, ...]


def layout(machine: Machine[Any], path: Sequence[Row] | None = None) -> Layout:
    """Where to draw a table's states and rows. With `path`, each row's line says how often it was taken."""
    content = Content(machine, path)
    if len(machine.states) + len(content.arrows) > MAX_DRAWN:
        raise BuildError(f"a layout has at most {MAX_DRAWN} states and arrows; draw this machine as DOT")
    top = _Level(content, None, {})
    top.emit(0, 0, drawing := _Drawing())
    arrows = []
    for pair, lines in content.arrows.items():
        points = sorted(drawing.points[pair], key=lambda point: point[1], reverse=pair in drawing.upward)
        arrows.append(Arrow(*pair, tuple(points), drawing.labels[pair], tuple(lines)))
    start = sorted(drawing.points[_START, machine.initial], key=lambda point: point[1])
    return Layout(round(top.width), round(top.height), tuple(drawing.boxes), tuple(arrows), tuple(start))


@dataclasses.dataclass
class _Drawing:
    boxes: list[Box] = dataclasses.field(default_factory=list)
    points: dict[Pair, set[Point]] = dataclasses.field(default_factory=dict)
    labels: dict[Pair, Point] = dataclasses.field(default_factory=dict)
    upward: set[Pair] = dataclasses.field(default_factory=set)


def text_width(lines: Sequence[Line]) -> float:
    return CHARACTER * max((columns(line.text) for line in lines), default=0)


class _Level:
    """The children of one state, or of the whole table.

    `passing` holds the arrows that cross this state's border: True for its top, False for its bottom.
    """

    def __init__(self, content: Content, parent: str | None, passing: dict[Pair, bool]) -> None:
        self._content, self._parent, self._passing = content, parent, passing
        self._ends = self._find_ends()
        self._inner = {name: self._level_of(name) for name in self._depth if name in content.children}
        self._cells = {name: self._cell_of(name) for name in self._depth}
        # A layer for the top border, then labels and states by turns, and one for the bottom border.
        self._layers: list[list[Cell]] = [[] for _ in range(2 * max(self._depth.values()) + 5)]
        for name, cell in self._cells.items():
            self._layers[self._layer_of(name)].append(cell)
        self._labels: dict[Pair, Cell] = {}
        self._links = {pair: self._chain(pair, *ends) for pair, ends in self._ends.items()}
        arrange(self._layers)
        for _ in range(3):
            self._spread_ends()
            straighten(self._layers)
        self._spread_ends()
        self._stack()

    def _child_holding(self, state: str) -> str | None:
        if state == _START:
            return None if self._parent else _START
        machine = self._content.machine
        return next((n for n in machine.lineage(state) if machine.states[n].parent == self._parent), None)

    def _find_ends(self) -> dict[Pair, tuple[str | None, str | None]]:
        """For each arrow that shows here, the children at its upper and lower end. None is the border."""
        start = (_START, self._content.machine.initial)
        held = {pair: tuple(map(self._child_holding, pair)) for pair in (start, *self._content.arrows)}
        held = {pair: ends for pair, ends in held.items() if ends[0] != ends[1]}
        entered = [target for source, target in held.values() if source is None and target is not None]
        nodes = [*([] if self._parent else [_START]), *entered[:1], *self._content.children[self._parent]]
        self._depth = depths(nodes, [(a, b) for a, b in held.values() if a is not None and b is not None])
        ends: dict[Pair, tuple[str | None, str | None]] = {}
        self._upward = set()
        for pair, (source, target) in held.items():
            if source is not None and target is not None:
                down = self._depth[source] < self._depth[target]
            else:
                down = pair not in self._passing or self._passing[pair] == (source is None)
            ends[pair] = (source, target) if down else (target, source)
            if not down:
                self._upward.add(pair)
        return ends

    def _level_of(self, name: str) -> "_Level":
        passing = {p: ends[1] == name for p, ends in self._ends.items() if name in ends and name not in p}
        return _Level(self._content, name, passing)

    def _cell_of(self, name: str) -> Cell:
        if name == _START:
            return Cell()
        if inner := self._inner.get(name):
            return Cell(inner.width, inner.height)
        busiest = max(sum(ends[side] == name for ends in self._ends.values()) for side in (0, 1))
        width, height = self._text_size(name)
        return Cell(max(width, 22 * (busiest + 1), 80), height)

    def _text_size(self, name: str) -> Point:
        lines = self._content.inside[name]
        width = max(text_width(lines), 1.1 * CHARACTER * columns(shown(name))) + 2 * PAD
        return width, TITLE + (LINE * len(lines) + PAD if lines else 0)

    def _layer_of(self, name: str) -> int:
        return 2 * self._depth[name] + 2

    def _chain(self, pair: Pair, upper: str | None, lower: str | None) -> list[Link]:
        first = 0 if upper is None else self._layer_of(upper)
        last = len(self._layers) - 1 if lower is None else self._layer_of(lower)
        cells = {layer: Cell() for layer in range(first + (upper is not None), last + (lower is None))}
        if pair not in self._passing and (lines := self._content.arrows.get(pair)):
            label = Cell(text_width(lines) + PAD / 2, LINE * len(lines))
            cells[last - 1 if pair in self._upward else first + 1] = self._labels[pair] = label
        for layer, cell in cells.items():
            self._layers[layer].append(cell)
        stops = [
            *self._stop(upper, pair),
            *((cell, 0.0) for cell in cells.values()),
            *self._stop(lower, pair),
        ]
        return [Link(a, b, leaves, enters) for (a, leaves), (b, enters) in itertools.pairwise(stops)]

    def _stop(self, name: str | None, pair: Pair) -> list[tuple[Cell, float]]:
        if name is None:
            return []
        cell, inner = self._cells[name], self._inner.get(name)
        return [(cell, inner.port(pair) if inner and name not in pair else cell.width / 2)]

    def port(self, pair: Pair) -> float:
        """Where a passing arrow crosses the border."""
        links = self._links[pair]
        return self._margin + (links[0].ends[0] if self._passing[pair] else links[-1].ends[1])

    def _spread_ends(self) -> None:
        """Give each arrow that ends on a state its own spot on the border, near where it comes from."""
        pair_of = {link: pair for pair, links in self._links.items() for link in links}
        for name, cell in self._cells.items():
            for links, own, far in ((cell.above, "enters", 0), (cell.below, "leaves", 1)):
                free = sorted((link for link in links if name in pair_of[link]), key=lambda k: k.ends[far])
                fixed = [getattr(link, own) for link in links if link not in free]
                spots = [float(x) for x in range(14, int(cell.width) - 13, 2)]
                spots = [x for x in spots if all(abs(x - other) > 14 for other in fixed)]
                step, lowest = min(10, len(spots) // max(len(free), 1)), 0
                for index, link in enumerate(free if step else ()):
                    choices = range(lowest, len(spots) - step * (len(free) - index - 1))
                    chosen = min(choices, key=lambda at: abs(cell.x + spots[at] - link.ends[far]))
                    setattr(link, own, spots[chosen])
                    lowest = chosen + step

    def _stack(self) -> None:
        """Set every cell's `y`, leaving more room where links slant more."""
        text_width, text_height = self._text_size(self._parent) if self._parent else (PAD, 0)
        self._margin, y = text_width + PAD, 0.0
        self._bands: dict[Cell, tuple[float, float]] = {}
        for layer in self._layers:
            height = max((cell.height for cell in layer), default=0)
            for cell in layer:
                cell.y, self._bands[cell] = y + (height - cell.height) / 2, (y, y + height)
            slants = [abs(link.ends[0] - link.ends[1]) for cell in layer for link in cell.below]
            y += height + (min(16 + max(slants) / 5, 56) if slants else 7)
        self.width = self._margin + max(cell.x + cell.width for cell in self._bands) + 2 * PAD
        self.height = max(y, text_height)
        for cell in self._layers[-1]:
            cell.y, self._bands[cell] = self.height, (self.height, self.height)

    def emit(self, left: float, top: float, drawing: _Drawing) -> None:
        """Add this level to the drawing, with its top left corner here."""
        left += self._margin
        for name, cell in self._cells.items():
            if name != _START:
                x, y, lines = round(left + cell.x, 1), round(top + cell.y, 1), self._content.inside[name]
                drawing.boxes.append(
                    Box(name, x, y, round(cell.width, 1), round(cell.height, 1), tuple(lines))
                )
            if name in self._inner:
                self._inner[name].emit(left + cell.x, top + cell.y, drawing)
        for pair, links in self._links.items():
            for link in links:
                (x0, x1), upper, lower = link.ends, link.upper, link.lower
                points = [(x0, upper.y + upper.height), (x0, self._bands[upper][1])]
                points += [(x1, self._bands[lower][0]), (x1, lower.y)]
                found = drawing.points.setdefault(pair, set())
                found.update((round(left + x, 1), round(top + y, 1)) for x, y in points)
        for pair, cell in self._labels.items():
            drawing.labels[pair] = (round(left + cell.x + PAD / 2, 1), round(top + cell.y, 1))
        drawing.upward |= self._upward
