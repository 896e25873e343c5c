"""Tasks that wait for a run to reach some condition, or just to change."""

from collections.abc import Callable

from reactor.runtime.backends import Backend, Latch


class Waiters:
    __slots__ = ("_backend", "conditions", "readers")

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.conditions: dict[Latch, Callable[[], object]] = {}
        self.readers: dict[Latch, None] = {}

    @property
    def count(self) -> int:
        return len(self.conditions) + len(self.readers)

    async def until(self, condition: Callable[[], object]) -> bool:
        """Whether the condition came true, rather than the wait being released."""
        self.conditions[latch := self._backend.latch()] = condition
        try:
            await latch.wait()
            return latch not in self.conditions
        finally:
            self.conditions.pop(latch, None)

    async def changed(self) -> None:
        self.readers[latch := self._backend.latch()] = None
        try:
            await latch.wait()
        finally:
            self.readers.pop(latch, None)

    def wake_readers(self) -> None:
        if self.readers:
            for latch in self.readers:
                latch.set()
            self.readers.clear()

    def wake(self) -> None:
        if self.conditions:
            for latch in [latch for latch, condition in self.conditions.items() if condition()]:
                del self.conditions[latch]
                latch.set()
        self.wake_readers()

    def release(self) -> None:
        for latch in self.conditions:
            latch.set()
        self.wake_readers()
