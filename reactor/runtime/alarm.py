"""The run's clock and its one sleeper. The core owns the deadlines."""

import math
from collections.abc import Callable

from reactor.runtime.backends import Backend


class Alarm:
    """Rings at the earliest deadline set since it last rang, so a step that moves one costs nothing."""

    def __init__(self, backend: Backend, ring: Callable[[float], None]) -> None:
        self._backend, self._ring = backend, ring
        self._epoch = backend.epoch
        self.deadline = math.inf
        self._cancel: Callable[[], None] | None = None

    def now(self) -> float:
        """Seconds since 1970, to the microsecond, on a clock that never goes back."""
        return ((self._backend.time() + self._epoch) * 1e6 + 0.5) // 1 / 1e6

    def not_before(self, time: float) -> None:
        self._epoch += max(0.0, time - self.now())

    def set(self, deadline: float) -> None:
        if deadline < self.deadline:
            self.clear()
            self.deadline = deadline
            self._cancel = self._backend.call_at(deadline - self._epoch, self._fire)

    def clear(self) -> None:
        if self._cancel:
            self._cancel()
        self.deadline, self._cancel = math.inf, None

    def _fire(self) -> None:
        now, self.deadline, self._cancel = max(self.now(), self.deadline), math.inf, None
        self._ring(now)
