"""Walks a world of runs breadth first, so that the first trace to each fault is a shortest one."""

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from reactor.agent.saved import Saved
from reactor.core import Snapshot, Step, skip, step
from reactor.errors import EventDeclined, describe
from reactor.machine.table import Machine
from reactor.machine.types import Event, name_of
from reactor.testing.checking.cycles import Edge, endless_cycles, traps
from reactor.testing.checking.traces import length

Invariant = Callable[[Saved], object]


class Move(Struct, frozen=True):
    """Something that can happen next.

    A move is `outside` if the machine cannot bring it about by itself, and `needed` if it is a fault for
    no row to take it. `spends` is the index of a budget, such as crashes, that it uses one of.
    """

    event: Event
    outside: bool = False
    needed: bool = False
    spends: int | None = None


class Node(Struct, eq=False):
    """The end of one run. `notes` is the world's own."""

    step: Step[Any]
    parent: "Node | None" = None
    depth: int = 0
    spent: tuple[int, ...] = ()
    notes: Any = None

    @property
    def trace(self) -> list[Step[Any]]:
        """The steps after the start."""
        steps, node = [], self
        while node.parent:
            steps.append(node.step)
            node = node.parent
        return steps[::-1]


class Flaw(Struct, frozen=True):
    """A finding before its trace is told. Of those with the same kind and subject, the shortest is kept."""

    kind: str
    subject: str
    message: str
    trace: Sequence[Step[Any]] = ()


class World(Protocol):
    """What can happen to one machine, and what must hold."""

    machine: Machine[Any]
    first: Node
    deepest: float

    def time(self, node: Node) -> float:
        """When the next event happens."""

    def moves(self, node: Node) -> Iterable[Move]: ...

    def judge(self, node: Node) -> Flaw | None:
        """What is wrong with the step that led here. It also fills in the node's notes."""

    def key(self, node: Node) -> Hashable:
        """Runs that end with the same key go on alike, so only the first is followed."""

    def inspect(self, node: Node) -> Iterable[Flaw]:
        """What is wrong with a state that is new."""

    def backstops(self, before: Snapshot[Any], taken: Step[Any]) -> frozenset[str]:
        """The limits that keep running down through this step."""


class Walk:
    def __init__(
        self, world: World, invariants: Sequence[Invariant], most: int, progress: Callable[[int, int], object]
    ) -> None:
        self.world, self._invariants, self._most, self._progress = world, invariants, most, progress
        self.nodes = [world.first]
        self.flaws: dict[tuple[str, str], Flaw] = {}
        self.rows: set[int] = set()
        self.steps = 0
        self.complete = True  # No run was cut short, by a bound or by a fault.
        self._known: dict[Hashable, list[int]] = {world.key(world.first): [0]}
        self._onward: list[set[int]] = []
        self._own_edges: list[Edge] = []

    def run(self) -> None:
        self._note(self._broken_invariants(self.world.first), self.world.first)
        for index, node in enumerate(self.nodes):
            if len(self.nodes) > self._most:
                self.complete = False
                message = f"there are more than {self._most:,} states; lower a bound, or raise `states`"
                self._note([Flaw("gave up", "", message)], self.world.first)
                break
            if index % 200 == 0:
                self._progress(index, len(self.nodes))
            self._note(self.world.inspect(node), node)
            self._onward.append(set())
            if node.depth >= self.world.deepest:
                self.complete = False
                continue
            for move in self.world.moves(node):
                self._follow(index, node, move)
        for cycle in endless_cycles(self._own_edges):
            self._note_cycle(cycle)

    def traps(self) -> Iterator[list[Node]]:
        """The groups of states that no run leaves, once it is in one."""
        return ([self.nodes[index] for index in group] for group in traps(self._onward))

    def _follow(self, index: int, node: Node, move: Move) -> None:
        world, before = self.world, node.step.snapshot
        if (taken := self._take(node, move)) is None:
            return
        self.steps += 1
        spent = node.spent
        if move.spends is not None:
            spent = tuple(used + (budget == move.spends) for budget, used in enumerate(spent))
        child = Node(taken, node, node.depth + 1, spent)
        if taken.route:
            self.rows.add(id(taken.route.row))
        flaws = [flaw] if (flaw := world.judge(child)) else self._broken_invariants(child)
        if flaws:
            self._note(flaws, child)
            self.complete = False
        elif taken.kind != "stale":
            self._onward[index].add(target := self._place(child))
            if not move.outside:
                due = move.event is before.plan.due
                self._own_edges.append(Edge(index, target, move.event, due, world.backstops(before, taken)))

    def _take(self, node: Node, move: Move) -> Step[Any] | None:
        before, event, time = node.step.snapshot, move.event, self.world.time(node)
        try:
            return step(self.world.machine, before, event, time)
        except Exception as error:
            if isinstance(error, EventDeclined) and not move.needed:
                return skip(before, event, time) if event.token in before.plan.timers else None
            self.complete = False
            message = f"the next event, {event.name!r}, fails in {before.state}: {describe(error)}"
            self._note([Flaw("error", describe(error), message)], node)
            return None

    def _place(self, node: Node) -> int:
        """The index of this state. An earlier run stands for it, if that has spent no more of any budget."""
        alike = self._known.setdefault(self.world.key(node), [])
        for index in alike:
            if all(map(operator.le, self.nodes[index].spent, node.spent)):
                return index
        alike.append(len(self.nodes))
        self.nodes.append(node)
        return alike[-1]

    def _broken_invariants(self, node: Node) -> list[Flaw]:
        snapshot, flaws = node.step.snapshot, []
        for index, invariant in enumerate(self._invariants):
            try:
                verdict = invariant(Saved("check", snapshot.state, snapshot.seq, snapshot))
                if verdict is None or verdict:
                    continue
                why = ""
            except Exception as error:
                why = str(error) if isinstance(error, AssertionError) else f"it raised {describe(error)}"
            message = f"{name_of(invariant)} does not hold in {snapshot.state}: {why}".removesuffix(": ")
            flaws.append(Flaw("invariant", str(index), message))
        return flaws

    def _note(self, flaws: Iterable[Flaw], node: Node) -> None:
        for flaw in flaws:
            known = self.flaws.get((flaw.kind, flaw.subject))
            if known is None or node.depth < length(known.trace) > length(node.trace):
                self.flaws[flaw.kind, flaw.subject] = replace(flaw, trace=node.trace)

    def _note_cycle(self, cycle: Sequence[Edge]) -> None:
        states = [self.nodes[edge.source].step.snapshot.state for edge in cycle]
        way = "".join(f"{state} --{edge.event.name}--> " for state, edge in zip(states, cycle, strict=True))
        message = f"it can go round by itself for ever: {way}{states[0]}"
        self._note([Flaw("no backstop", " ".join(sorted(set(states))), message)], self.nodes[cycle[0].source])
