"""Declares a table a state and a row at a time."""

import warnings
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, Self

from reactor.errors import ReactorWarning
from reactor.machine.table import Machine
from reactor.machine.types import C, Event, Row, State, Transition
from reactor.suggestions import checks_keywords


class Builder(Generic[C]):
    """Made by `Machine.builder()`. Nothing is checked until `build()`, which reports every mistake."""

    def __init__(self, name: str, context: Any, kind: type[Machine[C]] = Machine) -> None:
        self._name, self._context, self._kind = name, context, kind
        self._initial: str | None = None
        self._states: list[State] = []
        self._rows: list[Row] = []
        self._data: dict[str, Any] = {}

    def initial(self, state: str) -> Self:
        """Name the state that a run starts in."""
        self._initial = state
        return self

    @checks_keywords
    def state(
        self,
        name: str,
        *,
        parent: str | None = None,
        initial: str | None = None,
        final: bool = False,
        timeout: float | None = None,
        execute: Callable[[Transition[C]], Awaitable[str | Event | None] | str | Event | None] | None = None,
        idempotent: bool = False,
        on_enter: Callable[[Transition[C]], object] | None = None,
        on_exit: Callable[[Transition[C]], object] | None = None,
    ) -> Self:
        """Declare a state.

        Args:
            name: The state's name.
            parent: The state that it nests in, whose rows and timeout then cover it.
            initial: The child that entering this state leads to. By default, the first.
            final: Entering it ends the run.
            timeout: Seconds after entry at which the `timeout` event is raised.
            execute: The state's work: started on entry, cancelled on exit. It returns the next event.
            idempotent: `execute` may be started again after a crash.
            on_enter: Called on entry.
            on_exit: Called on exit.
        """
        self._states.append(
            State(name, parent, initial, final, timeout, execute, idempotent, on_enter, on_exit)
        )
        return self

    @checks_keywords
    def on(
        self,
        source: str | Sequence[str],
        event: str | Sequence[str],
        target: str | None = None,
        *,
        guard: Callable[[Transition[C]], object] | None = None,
        update: Callable[[Transition[C]], C] | None = None,
        callback: Callable[[Transition[C]], object] | None = None,
    ) -> Self:
        """Add a row, or one for each of several sources and events. Earlier rows are tried first.

        Args:
            source: The state that the row leaves.
            event: The event that it takes.
            target: The state that it enters. With none it stays put.
            guard: Pure. The row is taken only if this returns true.
            update: Pure. Returns the next context.
            callback: Called between `on_exit` and `on_enter`.
        """
        for one_source in _several(source):
            for one_event in _several(event):
                self._rows.append(Row(one_source, one_event, target, guard, update, callback))
        return self

    @checks_keywords
    def event(self, name: str | Sequence[str], *, data: Any) -> Self:
        """Declare the type of an event's data, which is then checked and survives the journal."""
        self._data.update(dict.fromkeys(_several(name), data))
        return self

    def build(self) -> Machine[C]:
        """The finished table. Warns of unreachable states and dead ends.

        Raises:
            BuildError: With every mistake in it.
        """
        machine = self._kind(
            self._initial, self._rows, states=self._states, name=self._name, context=self._context,
            data=self._data,
        )  # fmt: skip
        for warning in machine.warnings:
            warnings.warn(f"machine {self._name!r}: {warning}", ReactorWarning, stacklevel=2)
        return machine


def _several(names: str | Sequence[str]) -> Sequence[str]:
    return names if isinstance(names, list | tuple) else (names,)
