"""What a run wants done, held back until the journal has the record that calls for it."""

from collections import deque
from collections.abc import Callable, Iterator

from msgspec import Raw

from reactor.agent.pure.conversation import Conversation
from reactor.core import Snapshot
from reactor.core.codec import encode
from reactor.worker.wire import Errand, Order

WORK = ("job", "provide")


class Orders:
    def __init__(self, written: Snapshot[Conversation] | None) -> None:
        self.written = written
        self.waiting: list[tuple[Errand, bool]] = []
        self.running: dict[str, Errand] = {}
        self.dying: dict[str, Errand] = {}  # Cancelled, and not yet heard from.
        self._unwritten: list[Raw] = []
        self._writing = self._latest = written
        self._observations: deque[int] = deque()
        self._cancel: list[str] = []
        self._count = 0

    def __bool__(self) -> bool:
        return bool(self.running or self.dying or self._unwritten or self._observations)

    @property
    def seq(self) -> int:
        return self.written.seq if self.written else -1

    def any_of(self, *kinds: str) -> bool:
        return any(errand.kind in kinds for errand in (*self.running.values(), *self.dying.values()))

    def write(self, record: bytes, after: Snapshot[Conversation], observe: bool = False) -> None:
        self._unwritten.append(Raw(record))
        self._latest = after
        if observe:
            self._observations.append(after.seq)

    def wrote(self) -> None:
        self.written = self._writing

    def again(self, errand: Errand) -> None:
        """Repeat a lost errand. A write goes back ahead of the records that came after it."""
        if errand.kind == "write":
            self._unwritten[:0] = errand.records
        elif errand.kind != "observe":
            self.add(errand)

    def add(self, errand: Errand, repeatable: bool = True) -> None:
        self.waiting.append((errand, repeatable))

    def drop(self, unwanted: Callable[[Errand], bool]) -> None:
        self.waiting = [each for each in self.waiting if not unwanted(each[0])]
        self.cancel(unwanted)

    def cancel(self, unwanted: Callable[[Errand], bool]) -> list[Errand]:
        cancelled = {key: errand for key, errand in self.running.items() if unwanted(errand)}
        for key in cancelled:
            self.dying[key] = self.running.pop(key)
        self._cancel += cancelled
        return list(cancelled.values())

    def take(self, hold_jobs: bool) -> tuple[list[Order], list[str]]:
        """The orders to start, and the keys of those to cancel."""
        cancel, self._cancel = self._cancel, []
        return [self._issue(*each) for each in self._ready(hold_jobs)], cancel

    def _ready(self, hold_jobs: bool) -> Iterator[tuple[Errand, bool]]:
        if self._unwritten and not self.any_of("write"):
            records, self._unwritten, self._writing = tuple(self._unwritten), [], self._latest
            yield Errand("write", self.seq, records=records), True
        if self._observations and self._observations[0] <= self.seq and not self.any_of("observe"):
            yield Errand("observe", self._observations.popleft()), False
        waiting, self.waiting = self.waiting, []
        for errand, repeatable in waiting:
            if errand.seq > self.seq or (hold_jobs and errand.kind == "job"):
                self.add(errand, repeatable)
            else:
                yield errand, repeatable

    def _issue(self, errand: Errand, repeatable: bool) -> Order:
        self._count += 1
        key = f"{self._count} {errand.token[:100] or errand.kind}"
        self.running[key] = errand
        return Order(key, encode(errand), repeatable)
