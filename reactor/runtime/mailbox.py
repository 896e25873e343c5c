"""The queues, and the order in which they are served.

1. Events raised while handling another.
2. The event that the snapshot says is due.
3. Interrupts, work results and timeouts, in order of arrival, so work that finished first is kept.
4. User events.
"""

from contextvars import Context
from typing import Any, Literal

from reactor.core import Snapshot
from reactor.machine.types import Event
from reactor.runtime.backends import Latch

Origin = Literal["raised", "due", "interrupt", "result", "timeout", "user"]


class Letter:
    """An event on its way through the loop, and the way back to its sender."""

    __slots__ = (
        "answer",
        "awaited",
        "cause",
        "context",
        "error",
        "event",
        "heir",
        "origin",
        "replaced",
        "sender",
        "stops",
    )

    def __init__(self, event: Event, origin: Origin, cause: BaseException | None = None) -> None:
        self.event, self.origin = event, origin
        self.cause = cause  # The error behind a `failed` event, for the owner if no row takes it.
        self.awaited = self.replaced = False
        self.stops = False  # It is expected to end the work that is running.
        self.heir: str | None = None  # The job that the sending task goes on to serve.
        self.context: Context | None = None  # The sender's context variables, for the work it leads to.
        self.sender: Latch | None = None
        self.answer: Snapshot[Any] | None = None
        self.error: BaseException | None = None

    @property
    def holds(self) -> bool:
        """Whether it bars new work from starting, until it is committed."""
        return self.stops or self.origin == "interrupt"

    def wake_sender(self) -> None:
        if self.sender is not None:
            self.sender.set()


class Mailbox:
    __slots__ = ("holds", "overtaking", "raised", "urgent", "user")

    def __init__(self) -> None:
        # Lists, since an empty deque takes ten times the memory and the queues are bounded.
        self.raised: list[Letter] = []
        self.urgent: list[Letter] = []
        self.user: list[Letter] = []
        self.holds = 0  # How many of the letters here hold.
        self.overtaking = False  # A hook was cut short: what cut it goes ahead of a due event.

    def __bool__(self) -> bool:
        return bool(self.raised or self.urgent or self.user)

    def put(self, letter: Letter) -> None:
        self.holds += letter.holds
        if letter.origin == "user":
            self.user.append(letter)
        else:
            (self.raised if letter.origin == "raised" else self.urgent).append(letter)

    def overtake(self, letter: Letter, deniable: bool) -> None:
        """A stop has cut this letter's hook short. A result goes behind it, to be kept or made stale."""
        self.overtaking = True
        if deniable and letter.origin == "result":
            self.put(letter)

    def take(self, due: Event | None) -> Letter | None:
        if self.raised:
            letter = self.raised.pop(0)
        elif due and not (self.overtaking and self.holds):
            self.overtaking = False
            return Letter(due, "due")
        elif self.urgent:
            letter = self.urgent.pop(0)
        else:
            return self.user.pop(0) if self.user else None
        self.holds -= letter.holds
        return letter

    def take_user(self, names: tuple[str, ...]) -> Letter | None:
        """The first user event with one of these names."""
        for letter in self.user:
            if letter.event.name in names:
                self.user.remove(letter)
                return letter
        return None

    def has_stop(self) -> bool:
        return bool(self.holds) and any(letter.stops for letter in self.urgent)

    def drain(self) -> list[Letter]:
        letters = [*self.raised, *self.urgent, *self.user]
        self.raised, self.urgent, self.user, self.holds = [], [], [], 0
        return letters
