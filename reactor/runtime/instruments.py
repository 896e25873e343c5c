"""Instruments: the one way for a tool outside a run to observe it. `reactor.testing` is built on them."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from reactor.core import Step

StepListener = Callable[[Step[Any], bytes | None], None]


class Instrument:
    """Told of each run that opens while it is installed. The methods here do nothing.

    Attributes:
        mutes_log: Keep the steps of those runs out of the host's log.
    """

    mutes_log = False

    def session_created(self, spec: Any, id: str | None) -> tuple[Any, str | None]:
        """An agent's session is being made. Returns the `AgentSpec` and the id that it is to use."""
        return spec, id

    def run_opened(self, loop: Any, context: Any, lines: Sequence[bytes]) -> StepListener | None:
        """A `Loop` is opening, with this initial context and these lines in its journal.

        The listener that this may return is given each step from then on, with the `data` of its `Write`.
        """
        return None


# Those that see every run, in any thread.
process_wide: list[Instrument] = []
# One that sees only the runs that are opened in the current context.
in_context: ContextVar[Instrument | None] = ContextVar("reactor_instrument", default=None)


def installed() -> list[Instrument]:
    """The instruments for a run that the caller opens."""
    local = in_context.get()
    if local is None:
        return list(process_wide)
    return [*process_wide, local]
