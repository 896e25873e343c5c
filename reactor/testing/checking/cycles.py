"""Finds, in a graph of states, the cycles that nothing ends and the corners that nothing leaves."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct

from reactor.machine.types import Event


class Edge(Struct, frozen=True, gc=False):
    """A step that a machine takes by itself. `backstops` are the limits that keep running down through it."""

    source: int
    target: int
    event: Event
    due: bool
    backstops: frozenset[str]


def endless_cycles(edges: Sequence[Edge]) -> Iterator[list[Edge]]:
    """A shortest way round each knot of states that no one limit covers."""
    for knot in _knots(edges):
        if not frozenset.intersection(*(edge.backstops for edge in knot)):
            yield _way_round(knot)
        else:  # A due event goes ahead of any timer.
            yield from map(_way_round, _knots([edge for edge in knot if edge.due]))


def traps(onward: Sequence[Collection[int]]) -> Iterator[list[int]]:
    groups = sorted(map(sorted, _components(dict(enumerate(onward)))))
    return (group for group in groups if set().union(*(onward[index] for index in group)) <= set(group))


def _knots(edges: Sequence[Edge]) -> list[list[Edge]]:
    """The edges that lie on cycles, grouped by strongly connected component."""
    onward: dict[int, list[int]] = {}
    for edge in edges:
        onward.setdefault(edge.source, []).append(edge.target)
    group_of = {index: group[0] for group in _components(onward) for index in group}
    knots: dict[int, list[Edge]] = {}
    for edge in edges:
        if group_of[edge.source] == group_of[edge.target]:
            knots.setdefault(group_of[edge.source], []).append(edge)
    return list(knots.values())


def _way_round(knot: Sequence[Edge]) -> list[Edge]:
    first = min(knot, key=lambda edge: (len(edge.backstops), edge.source))
    leaving: dict[int, list[Edge]] = {}
    for edge in knot:
        leaving.setdefault(edge.source, []).append(edge)
    ways, frontier = {first.target: [first]}, [first.target]
    for index in frontier:
        for edge in leaving[index]:
            if edge.target not in ways and first.source not in ways:
                ways[edge.target] = [*ways[index], edge]
                frontier.append(edge.target)
    return ways[first.source]


def _components(onward: Mapping[int, Collection[int]]) -> Iterator[list[int]]:
    """Strongly connected components, by Gabow's path-based method, without recursion."""
    position: dict[int, int] = {}
    path: list[int] = []
    starts: list[int] = []
    placed: set[int] = set()
    stack: list[tuple[int | None, Iterator[int]]] = [(None, iter(onward))]
    while stack:
        node, targets = stack[-1]
        for target in targets:
            if target not in position:
                position[target] = len(path)
                starts.append(len(path))
                path.append(target)
                stack.append((target, iter(onward.get(target, ()))))
                break
            while target not in placed and starts[-1] > position[target]:
                starts.pop()
        else:
            stack.pop()
            if node is not None and starts[-1] == position[node]:
                group = path[starts.pop() :]
                del path[-len(group) :]
                placed.update(group)
                yield group
