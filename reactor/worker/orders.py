"""What a run wants done, held back until the journal has the record that calls for it."""

from collections import deque
from collections.abc import Callable, Iterator

from msgspec import Raw

from reactor.agent.pure.conversation import Conversation
from reactor.core import Snapshot
from reactor.core.codec import encode
from reactor.worker.wire import Order, OrderBody

WORK = ("job", "provide")


class Orders:
    """One `Run`'s orders, from when it wants them until they end. At most one write is in flight.

    Attributes:
        written: The run as the journal has it. None until the first record is written.
        running: The orders that the engine has been given, by key.
        cancelled: Those that it has been told to cancel, and has not yet reported on.
    """

    def __init__(self, written: Snapshot[Conversation] | None) -> None:
        self.written = written
        self.running: dict[str, OrderBody] = {}
        self.cancelled: dict[str, OrderBody] = {}
        self._waiting: list[tuple[OrderBody, bool]] = []  # Each with whether it is repeatable.
        self._unwritten: list[Raw] = []
        self._after_unwritten = written  # The run after the last of those records.
        self._after_write = written  # The run after the write in flight.
        self._to_observe: deque[int] = deque()
        self._to_cancel: list[str] = []
        self._count = 0

    def __bool__(self) -> bool:
        """Whether anything is under way. Jobs that only wait do not count: the next run orders them again."""
        return bool(self.running or self.cancelled or self._unwritten or self._to_observe)

    @property
    def seq(self) -> int:
        """The number of the journal's last record."""
        return self.written.seq if self.written else -1

    def any_of(self, *kinds: str) -> bool:
        """Whether a worker may be carrying out an order of these kinds."""
        return any(body.kind in kinds for body in (*self.running.values(), *self.cancelled.values()))

    def write(self, record: bytes, after: Snapshot[Conversation]) -> None:
        """Have a record written. `after` is the run after it."""
        self._unwritten.append(Raw(record))
        self._after_unwritten = after

    def wrote(self) -> None:
        """The write in flight has succeeded."""
        self.written = self._after_write

    def observe(self, seq: int) -> None:
        """Have the `after` hooks of a record run, once it is written and those of earlier ones have."""
        self._to_observe.append(seq)

    def add(self, body: OrderBody, *, repeatable: bool = True) -> None:
        """Have an order carried out, once the journal has record `body.seq`."""
        self._waiting.append((body, repeatable))

    def repeat(self, body: OrderBody) -> None:
        """Repeat an order that was lost. A write goes back ahead of the records that came after it."""
        if body.kind == "write":
            self._unwritten[:0] = body.records
        elif body.kind != "observe":  # `after` hooks run at most once.
            self.add(body)

    def drop(self, unwanted: Callable[[OrderBody], bool]) -> None:
        """Forget these orders if they wait, and cancel them if they are running."""
        self._waiting = [(body, repeatable) for body, repeatable in self._waiting if not unwanted(body)]
        for key, body in list(self.running.items()):
            if unwanted(body):
                self.cancelled[key] = self.running.pop(key)
                self._to_cancel.append(key)

    def take(self, hold_jobs: bool) -> tuple[list[Order], list[str]]:
        """The orders to start now, and the keys of those to cancel."""
        cancel, self._to_cancel = self._to_cancel, []
        return [self._issue(body, repeatable) for body, repeatable in self._ready(hold_jobs)], cancel

    def _ready(self, hold_jobs: bool) -> Iterator[tuple[OrderBody, bool]]:
        if self._unwritten and not self.any_of("write"):
            records, self._unwritten = tuple(self._unwritten), []
            self._after_write = self._after_unwritten
            yield OrderBody("write", self.seq, records=records), True
        if self._to_observe and self._to_observe[0] <= self.seq and not self.any_of("observe"):
            yield OrderBody("observe", self._to_observe.popleft()), False
        waiting, self._waiting = self._waiting, []
        for body, repeatable in waiting:
            if body.seq > self.seq or (hold_jobs and body.kind == "job"):
                self.add(body, repeatable=repeatable)
            else:
                yield body, repeatable

    def _issue(self, body: OrderBody, repeatable: bool) -> Order:
        self._count += 1
        key = f"{self._count} {body.token[:100] or body.kind}"
        self.running[key] = body
        return Order(key, encode(body), repeatable)
