"""What a table is made of, and what its callbacks are given."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from msgspec import Struct

if TYPE_CHECKING:  # A default spares users an annotation. `typing` has TypeVar defaults only from 3.13.
    import typing_extensions

    C = typing_extensions.TypeVar("C", default=Any)
else:
    C = TypeVar("C")

# Events that the runtime raises by itself.
INTERRUPT = "interrupt"
TIMEOUT = "timeout"
FAILED = "failed"
DENIED = "denied"
ABORTED = "aborted"


class Event(Struct, frozen=True):
    """Something that happened.

    Attributes:
        name: The name that rows match on.
        data: The payload, if any.
        token: Names the job or timer that the event came from, if any.
    """

    name: str
    data: Any = None
    token: str | None = None


class Transition(Struct, Generic[C], frozen=True):
    """One event taking one row: the single argument of every guard, update, callback and hook.

    Attributes:
        source: The state before the event.
        event: The event's name.
        data: The event's payload.
        target: The state after the event. For a row with no target, it equals `source`.
        context: Guards, updates and `before` hooks see the old context. The others see the new one.
        time: Seconds since the epoch.
        work: A `Work` for a state's `execute`, and None for everything else.
    """

    source: str
    event: str
    data: Any
    target: str
    context: C
    time: float = 0.0
    work: Any = None


Callback = Callable[[Transition[Any]], Any]


class State(Struct, frozen=True):
    """A state as declared.

    Attributes:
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

    name: str
    parent: str | None = None
    initial: str | None = None
    final: bool = False
    timeout: float | None = None
    execute: Callback | None = None
    idempotent: bool = False
    on_enter: Callback | None = None
    on_exit: Callback | None = None


class Row(Struct, frozen=True):
    """One row of a transition table, as declared.

    Attributes:
        source: The state that the row leaves.
        event: The event that it takes.
        target: The state that it enters. With None, the state is neither exited nor entered again.
        guard: Pure. The row is taken only if this returns true.
        update: Pure. Returns the next context.
        callback: Called between `on_exit` and `on_enter`.
    """

    source: str
    event: str
    target: str | None = None
    guard: Callback | None = None
    update: Callback | None = None
    callback: Callback | None = None

    def __str__(self) -> str:
        guard = f" [{name_of(self.guard)}]" if self.guard else ""
        return f"{self.source} --{self.event}{guard}--> {self.target or '(stays)'}"


class Route(Struct, frozen=True, eq=False):
    """A row as taken from one leaf state, with the nesting worked out.

    Attributes:
        row: The declared row, which may belong to an ancestor of `source`.
        source: The leaf state before the row is taken.
        target: The leaf state after it.
        exits: The states that are exited, innermost first.
        enters: The states that are entered, outermost first.
        callbacks: Each `on_exit`, the row's callback, and each `on_enter`, in the order they are called.
    """

    row: Row
    source: str
    target: str
    exits: tuple[State, ...]
    enters: tuple[State, ...]
    callbacks: tuple[Callback, ...]


def name_of(function: object) -> str:
    """What to call a user's function in a message or a diagram."""
    function = getattr(function, "func", function)  # Unwrap a `functools.partial`.
    return str(getattr(function, "__name__", type(function).__name__))
