"""What a table is made of, and what its callbacks are given."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from msgspec import Struct

if TYPE_CHECKING:  # A default spares users an annotation, but Python has them only from 3.13.
    import typing_extensions

    C = typing_extensions.TypeVar("C", default=Any)
else:
    C = TypeVar("C")

# Events that the runtime raises by itself.
INTERRUPT, TIMEOUT, FAILED, DENIED, ABORTED = "interrupt", "timeout", "failed", "denied", "aborted"


class Event(Struct, frozen=True):
    """Something that happened. `token` names the work or timer that it came from, if any."""

    name: str
    data: Any = None
    token: str | None = None


class Transition(Struct, Generic[C], frozen=True):
    """One event taking one row: the single argument of every guard, update, callback and hook.

    Guards, updates and `before` hooks see the context as it was; the others see the new one.
    For a row with no target, `target` equals `source`. `time` is in seconds since the epoch.
    Only `execute` is given `work`, a `Work`.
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
    """A state as declared."""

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
    """A row as declared. With no target it stays put, and neither exits nor re-enters."""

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
    """A row as taken from one innermost state, with the nesting worked out."""

    row: Row
    source: str
    target: str
    exits: tuple[State, ...]
    enters: tuple[State, ...]
    callbacks: tuple[Callback, ...]


def name_of(function: object) -> str:
    """What to call a user's function in a message or a diagram."""
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))
