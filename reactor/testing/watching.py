"""`Watch`: sees the steps of every session and reactor that opens, with or without a journal."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Self

from reactor.core import Step
from reactor.core.codec import encode
from reactor.errors import DataError
from reactor.machine.table import Machine
from reactor.runtime.loop import Loop
from reactor.runtime.writer import header_of, record_of


class Watch:
    """While its `with` block lasts, notes the rows that live runs take, in any thread. It is for tests.

    Args:
        keep: How many of the latest runs to keep whole, for `journals`.
    """

    def __init__(self, keep: int = 0) -> None:
        self._taken: dict[Machine[Any], set[int]] = {}
        self._runs: deque[_Run] = deque(maxlen=keep)

    def __enter__(self) -> Self:
        self._outer, Loop.watch = Loop.watch, self._opened
        return self

    def __exit__(self, *_: object) -> None:
        Loop.watch = self._outer

    def take_rows(self) -> dict[Machine[Any], list[int]]:
        """For each machine that ran since the last call, the indexes in its `rows` of those taken."""
        taken, self._taken = self._taken, {}
        return {
            machine: [index for index, row in enumerate(machine.rows) if id(row) in rows]
            for machine, rows in taken.items()
        }

    def journals(self) -> list[list[bytes]]:
        """The lines that each kept run's journal has, or would have had."""
        return [lines for run in self._runs if (lines := run.journal())]

    def _opened(self, loop: Loop[Any], context: Any, lines: Sequence[bytes]) -> Callable[[Step[Any]], None]:
        machine, run = loop.machine, _Run(loop, context, lines)
        outer = self._outer and self._outer(loop, context, lines)
        self._runs.append(run)

        def tell(step: Step[Any]) -> None:
            rows = self._taken.setdefault(machine, set())
            if step.route and step.snapshot.seq:
                rows.add(id(step.route.row))
            if self._runs.maxlen:
                run.steps.append(step)
            if outer:
                outer(step)

        return tell


class _Run:
    def __init__(self, loop: Loop[Any], context: Any, lines: Sequence[bytes]) -> None:
        self._machine, self._id, self._context = loop.machine, loop.id, context
        self._earlier = [line for line in lines if line.strip()]
        self.steps: list[Step[Any]] = []

    def journal(self) -> list[bytes]:
        return self._earlier + [
            record_of(step, b"" if step.event.data is None else _json(step.event.data))
            if step.snapshot.seq
            else header_of(self._machine, self._id, _json(self._context), step)
            for step in self.steps
        ]


def _json(value: Any) -> bytes:
    try:
        return encode(value)
    except DataError:  # A run with no journal may carry anything.
        return encode(ascii(value))
