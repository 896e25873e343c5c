"""`Machine`: an immutable transition table, flattened so that finding a row is one look-up."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, overload

from reactor.errors import BuildError, EventDeclined
from reactor.machine.types import C, Event, Route, Row, State, Transition
from reactor.machine.validation import find_mistakes, lineage
from reactor.suggestions import checks_keywords, did_you_mean

if TYPE_CHECKING:
    from reactor.machine.builder import Builder


class Machine(Generic[C]):
    """A transition table. It holds no running state, so one can serve any number of `Reactor`s.

    Args:
        initial: The state that a run starts in.
        transitions: `{(state, event): target}`, or rows.
        states: The states. By default, those that the rows name.
        name: Shown in journals, logs and diagrams.
        context: The context's type, which a journalled context is decoded to.
        data: For each event that declares one, the type that its data is decoded to.
    """

    @checks_keywords
    def __init__(
        self,
        initial: str | None = None,
        transitions: Mapping[tuple[str, str], str] | Iterable[Row] = (),
        *,
        states: Iterable[State] | None = None,
        name: str = "machine",
        context: type[C] | None = None,
        data: Mapping[str, Any] | None = None,
    ) -> None:
        rows = _as_rows(transitions)
        if states is None:
            named = (name for row in rows for name in (row.source, row.target) if isinstance(name, str))
            states = map(State, dict.fromkeys(named if rows or initial is None else [initial]))
        declared = tuple(states)
        mistakes = list(find_mistakes(initial, declared, rows))
        events = tuple(dict.fromkeys(row.event for row in rows if isinstance(row.event, str)))
        mistakes += [
            f"event '{event}' has a data type but no row{did_you_mean(event, events)}"
            for event in data or ()
            if event not in events
        ]
        if mistakes or initial is None:
            raise BuildError(*mistakes)
        self.name = name
        self.rows = rows
        self.events = events
        self.states: Mapping[str, State] = MappingProxyType({state.name: state for state in declared})
        self.context_type = context
        self.data_types: Mapping[str, Any] = MappingProxyType(dict(data or {}))
        self._lineage = {name: lineage(self.states, name) for name in self.states}
        self._first_child = {state.parent: state.name for state in reversed(declared)}
        self.initial = self._innermost(initial)
        self._routes = self._flatten()
        self.routes: Mapping[tuple[str, str], tuple[Route, ...]] = MappingProxyType(self._routes)
        shape = [initial, *((row.source, row.event, row.target, bool(row.guard)) for row in rows)]
        shape += [(state.name, state.parent, state.initial, state.final) for state in declared]
        text = "\n".join(" ".join(map(str, part)) if isinstance(part, tuple) else str(part) for part in shape)
        self.fingerprint = hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()[:16]

    def __setattr__(self, name: str, value: object) -> None:
        if "fingerprint" in self.__dict__ and name != "__orig_class__":
            raise AttributeError("a Machine is immutable")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<Machine {self.name!r}: {len(self.states)} states, {len(self.rows)} rows>"

    @overload
    @staticmethod
    def builder(name: str = ...) -> "Builder[Any]": ...
    @overload
    @staticmethod
    def builder(name: str = ..., *, context: type[C]) -> "Builder[C]": ...
    @staticmethod
    @checks_keywords
    def builder(name: str = "machine", *, context: type[Any] | None = None) -> "Builder[Any]":
        """Start a table that has guards, callbacks, timeouts or nesting."""
        from reactor.machine.builder import Builder

        return Builder(name, context)

    def lineage(self, state: str) -> tuple[str, ...]:
        """A state and its ancestors, innermost first."""
        return self._lineage[state]

    def expected(self, state: str) -> tuple[str, ...]:
        """The events that have a row in this state."""
        return tuple(event for event in self.events if (state, event) in self._routes)

    def find(
        self, state: str, event: Event, context: C, time: float = 0.0, within: str | None = None
    ) -> tuple[Route, Transition[C]] | None:
        """The first row whose guard lets the event through, innermost state first.

        `within` skips the rows of that state's children: a parent's timeout is not its child's.
        """
        for route in self._routes.get((state, event.name), ()):
            row = route.row
            if within is None or row.source in self._lineage[within]:
                transition = Transition(state, row.event, event.data, route.target, context, time)
                if row.guard is None or row.guard(transition):
                    return route, transition
        return None

    def run(self, events: Iterable[str | Event], context: Any = None) -> str:
        """The state that these events lead to. Runs guards and updates, and no effects.

        Raises:
            EventDeclined: At the first event that no row takes.
        """
        if isinstance(events, str):
            raise TypeError(f"events is a list of names, not one string; did you mean [{events!r}]?")
        state = self.initial
        for index, item in enumerate(events):
            event = item if isinstance(item, Event) else Event(item)
            found = self.find(state, event, context) if isinstance(event.name, str) else None
            if found is None:
                raise EventDeclined(state, event.name, self.expected(state), index)
            route, transition = found
            state = route.target
            if route.row.update:
                context = route.row.update(transition)
        return state

    @property
    def warnings(self) -> tuple[str, ...]:
        """States that no run can reach, and states that no run can leave though they are not final."""
        onward: dict[str, set[str]] = {}
        for (state, _), routes in self._routes.items():
            onward.setdefault(state, set()).update(route.target for route in routes)
        reached, frontier = set(), {self.initial}
        while frontier:
            reached |= frontier
            frontier = {target for state in frontier for target in onward.get(state, ())} - reached
        leaves = [state for state in self.states.values() if state.name not in self._first_child]
        return tuple(
            f"state '{state.name}' is " + ("a dead end" if state.name in reached else "unreachable")
            for state in leaves
            if state.name not in reached or not (state.final or state.name in onward)
        )

    def to_mermaid(self, path: Sequence[Row] | None = None) -> str:
        """The table as a Mermaid state diagram. With `path`, each row says how often that run took it."""
        from reactor.machine.mermaid import to_mermaid

        return to_mermaid(self, path)

    def _innermost(self, name: str) -> str:
        while name in self._first_child:
            name = self.states[name].initial or self._first_child[name]
        return self.states[name].name

    def _flatten(self) -> dict[tuple[str, str], tuple[Route, ...]]:
        by_source: dict[str, list[Row]] = {}
        for row in self.rows:
            by_source.setdefault(row.source, []).append(row)
        routes: dict[tuple[str, str], tuple[Route, ...]] = {}
        for leaf, state in self.states.items():
            if leaf in self._first_child or state.final:
                continue
            for row in (row for name in self._lineage[leaf] for row in by_source.get(name, ())):
                found = routes.get((leaf, row.event), ())
                routes[leaf, row.event] = (*found, self._route(leaf, row))
        return routes

    def _route(self, leaf: str, row: Row) -> Route:
        target = leaf if row.target is None else self._innermost(row.target)
        here = self._lineage[leaf]
        # The target itself is always entered afresh; ancestors that both ends share are not.
        kept = set(here) if row.target is None else set(here) & set(self._lineage[row.target][1:])
        exits = tuple(self.states[name] for name in here if name not in kept)
        enters = tuple(self.states[name] for name in reversed(self._lineage[target]) if name not in kept)
        callbacks = (*(state.on_exit for state in exits), row.callback, *(state.on_enter for state in enters))
        return Route(row, leaf, target, exits, enters, tuple(filter(None, callbacks)))


def _as_rows(transitions: Mapping[tuple[str, str], str] | Iterable[Row]) -> tuple[Row, ...]:
    if isinstance(transitions, Mapping):
        wrong: list[object] = [key for key in transitions if not (isinstance(key, tuple) and len(key) == 2)]
        rows = () if wrong else tuple(Row(key[0], key[1], target) for key, target in transitions.items())
    else:
        rows = tuple(transitions)
        wrong = [row for row in rows if not isinstance(row, Row)]
    if wrong:
        raise BuildError(*(f"transitions are {{(state, event): target}}; {key!r} is not" for key in wrong))
    return rows
