"""Tasks that wait for a run to reach some condition, or just to change."""

from collections.abc import Callable

from reactor.runtime.backends import Backend, OneShotEvent


class Waiters:
    """The waiting tasks of one run. The loop wakes them.

    Conditions are tested at the end of each event, by the loop rather than by the waiting task. So a waiter
    sees a state even if the run has left it again by the time that the waiter runs.
    """

    __slots__ = ("_backend", "_conditions", "_readers")

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._conditions: dict[OneShotEvent, tuple[Callable[[], object], bool]] = {}
        self._readers: dict[OneShotEvent, None] = {}

    @property
    def host_is_waiting(self) -> bool:
        """Whether a task of the host's is in `until`, and has not been woken."""
        return any(is_host for _, is_host in self._conditions.values())

    @property
    def count(self) -> int:
        """How many tasks are in `until` or `changed`."""
        return len(self._conditions) + len(self._readers)

    async def until(self, condition: Callable[[], object], *, is_host: bool) -> bool:
        """Wait for a condition. Returns True if it came true, and False if `release` ended the wait."""
        woken = self._backend.new_event()
        self._conditions[woken] = condition, is_host
        try:
            await woken.wait()
            return woken not in self._conditions
        finally:
            self._conditions.pop(woken, None)

    async def changed(self) -> None:
        """Wait for the next change of any kind."""
        woken = self._backend.new_event()
        self._readers[woken] = None
        try:
            await woken.wait()
        finally:
            self._readers.pop(woken, None)

    def wake_readers(self) -> None:
        """Wake the tasks in `changed`."""
        for woken in self._readers:
            woken.set()
        self._readers.clear()

    def wake(self) -> None:
        """Wake the tasks whose conditions are true now, and those in `changed`."""
        for woken, (condition, _) in self._conditions.copy().items():
            if condition():
                del self._conditions[woken]
                woken.set()
        if self._readers:
            self.wake_readers()

    def release(self) -> None:
        """Wake every task, because the run has closed."""
        for woken in self._conditions:
            woken.set()
        self.wake_readers()
