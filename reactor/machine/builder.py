"""Declares a table a state and a row at a time."""

import warnings
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, Self

from reactor.errors import ReactorWarning
from reactor.machine.table import Machine
from reactor.machine.types import C, Event, Row, State, Transition
from reactor.suggestions import checks_keywords


class Builder(Generic[C]):
    """Collects the states and rows of a table. Get one from `Machine.builder()`.

    Nothing is checked until `build()`, which reports every mistake at once.

    Args:
        name: The machine's name.
        context: The type of the machine's context, or None.
        kind: The class to build: `Machine` or a subclass.
    """

    def __init__(self, name: str, context: Any, kind: type[Machine[C]] = Machine) -> None:
        self._name = name
        self._context_type = context
        self._machine_class = kind
        self._initial: str | None = None
        self._states: list[State] = []
        self._rows: list[Row] = []
        self._data_types: dict[str, Any] = {}

    def initial(self, state: str) -> Self:
        """Set the state that a run starts in.

        Args:
            state: The name of a declared state.
        """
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
            target: The state that it enters. With None, the state is neither exited nor entered again.
            guard: Pure. The row is taken only if this returns true.
            update: Pure. Returns the next context.
            callback: Called between `on_exit` and `on_enter`.
        """
        for one_source in _as_sequence(source):
            for one_event in _as_sequence(event):
                self._rows.append(Row(one_source, one_event, target, guard, update, callback))
        return self

    @checks_keywords
    def event(self, name: str | Sequence[str], *, data: Any) -> Self:
        """Declare the type of an event's data.

        Args:
            name: The event, or several events.
            data: The type. The data is checked against it, and decoded to it when a journal is replayed.
        """
        self._data_types.update(dict.fromkeys(_as_sequence(name), data))
        return self

    def build(self) -> Machine[C]:
        """Check the table and return it as a `Machine`. Warns of unreachable states and dead ends.

        Raises:
            BuildError: With every mistake in it.
        """
        machine = self._machine_class(
            self._initial,
            self._rows,
            states=self._states,
            name=self._name,
            context=self._context_type,
            data=self._data_types,
        )
        for warning in machine.warnings:
            warnings.warn(f"machine {self._name!r}: {warning}", ReactorWarning, stacklevel=2)
        return machine


def _as_sequence(names: str | Sequence[str]) -> Sequence[str]:
    return names if isinstance(names, list | tuple) else (names,)
