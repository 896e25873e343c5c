"""Places boxes in layers so that few links cross and links run straight: Sugiyama's method."""

import dataclasses
import itertools
import random
from collections.abc import Sequence

GAP = 20.0
_SWEEPS, _SHUFFLES, _PULLS = 6, 12, 60


@dataclasses.dataclass(eq=False)
class Cell:
    """A state, a label or a bend, in one layer. `x` is its left edge."""

    width: float = 0.0
    height: float = 0.0
    x: float = 0.0
    y: float = 0.0
    above: list["Link"] = dataclasses.field(default_factory=list)
    below: list["Link"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Link:
    """Joins cells of neighbouring layers, at these distances from their left edges."""

    upper: Cell
    lower: Cell
    leaves: float
    enters: float

    def __post_init__(self) -> None:
        self.upper.below.append(self)
        self.lower.above.append(self)

    @property
    def stiffness(self) -> int:
        """A kink in the middle of an arrow looks worse than a slant at its end."""
        return 1 if self.leaves or self.enters else 5

    @property
    def ends(self) -> tuple[float, float]:
        return self.upper.x + self.leaves, self.lower.x + self.enters


def depths(nodes: Sequence[str], arcs: Sequence[tuple[str, str]]) -> dict[str, int]:
    """How far down each node goes. Arcs that close a cycle point up; all others point down."""
    onward: dict[str, list[str]] = {node: [] for node in nodes}
    for source, target in arcs:
        onward[source].append(target)
    finished: list[str] = []
    seen: set[str] = set()
    for root in nodes:
        stack = [] if root in seen else [(root, iter(onward[root]))]
        seen.add(root)
        while stack:
            if (child := next((node for node in stack[-1][1] if node not in seen), None)) is None:
                finished.append(stack.pop()[0])
            else:
                seen.add(child)
                stack.append((child, iter(onward[child])))
    order = {node: index for index, node in enumerate(reversed(finished))}
    depth = dict.fromkeys(nodes, 0)
    for upper, lower in sorted(
        (sorted(arc, key=order.__getitem__) for arc in arcs), key=lambda a: order[a[0]]
    ):
        depth[lower] = max(depth[lower], depth[upper] + 1)
    return depth


def arrange(layers: list[list[Cell]]) -> None:
    """Order each layer and set every cell's `x`, keeping the best of a few seeded tries."""
    shuffler, tries = random.Random(0), []
    for attempt in range(_SHUFFLES if sum(map(len, layers)) < 400 else 1):
        for layer in layers:
            if attempt:
                shuffler.shuffle(layer)
            _pack(layer, [0.0] * len(layer))
        for sweep in range(_SWEEPS):
            for layer in layers[:: -1 if sweep % 2 else 1]:
                wishes = {cell: _wish(cell, not sweep % 2, bool(sweep % 2)) for cell in layer}
                layer.sort(key=lambda cell: wishes[cell] + cell.width / 2)
                _pack(layer, [wishes[cell] for cell in layer])
            for layer in layers:
                _untangle(layer)
            tries.append((_untidiness(layers), [[(cell, cell.x) for cell in layer] for layer in layers]))
    for layer, best in zip(layers, min(tries, key=lambda each: each[0])[1], strict=True):
        layer[:] = [cell for cell, _ in best]
        for cell, x in best:
            cell.x = x
    straighten(layers)


def straighten(layers: list[list[Cell]]) -> None:
    """Move cells towards their neighbours, keeping their order, and start the whole at 0."""
    cells = list(itertools.chain(*layers))
    for _ in range(min(_PULLS, 1 + 10_000 // len(cells))):  # A huge diagram gets less care.
        before = [cell.x for cell in cells]
        for layer in layers + layers[::-1]:
            _pack(layer, [_wish(cell, True, True) for cell in layer])
        if all(abs(cell.x - x) < 0.05 for cell, x in zip(cells, before, strict=True)):
            break
    left = min(cell.x for cell in cells)
    for cell in cells:
        cell.x -= left


def _wish(cell: Cell, above: bool, below: bool) -> float:
    wishes = [(link.ends[0] - link.enters, link.stiffness) for link in cell.above if above]
    wishes += [(link.ends[1] - link.leaves, link.stiffness) for link in cell.below if below]
    return sum(x * weight for x, weight in wishes) / sum(weight for _, weight in wishes) if wishes else cell.x


def _untangle(layer: list[Cell]) -> None:
    """Swap neighbours wherever that uncrosses more links than it crosses."""
    for index in range(len(layer) - 1):
        left, right = layer[index : index + 2]
        far_ends = [(a.ends[0], b.ends[0]) for a in left.above for b in right.above]
        far_ends += [(a.ends[1], b.ends[1]) for a in left.below for b in right.below]
        if sum((a > b) - (a < b) for a, b in far_ends) > 0:
            layer[index : index + 2] = right, left
            right.x, left.x = left.x, right.x + right.width - left.width


def _pack(layer: list[Cell], wishes: list[float]) -> None:
    """The positions nearest to the wishes at which no cells overlap: crowded neighbours move as a block."""
    offsets = list(itertools.accumulate((cell.width + GAP for cell in layer), initial=0.0))
    blocks: list[tuple[float, int, int]] = []  # Each has a shift, a weight and a count of cells.
    for cell, wish, offset in zip(layer, wishes, offsets, strict=False):
        shift, weight, count = wish - offset, sum(link.stiffness for link in cell.above + cell.below) or 1, 1
        while blocks and blocks[-1][0] > shift:
            other, its_weight, its_count = blocks.pop()
            shift = (shift * weight + other * its_weight) / (weight + its_weight)
            weight, count = weight + its_weight, count + its_count
        blocks.append((shift, weight, count))
    shifts = [shift for shift, _, count in blocks for _ in range(count)]
    for cell, shift, offset in zip(layer, shifts, offsets, strict=False):
        cell.x = shift + offset


def _untidiness(layers: list[list[Cell]]) -> tuple[int, float]:
    crossings, slant = 0, 0.0
    for layer in layers:
        ends = [link.ends for cell in layer for link in cell.below]
        crossings += sum((a - c) * (b - d) < 0 for (a, b), (c, d) in itertools.combinations(ends, 2))
        slant += sum(abs(top - bottom) for top, bottom in ends)
    return crossings, slant
