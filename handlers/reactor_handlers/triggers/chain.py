"""Another agent's results."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Callable
from typing import Any

from reactor import BuildError, Result, Session
from reactor_handlers.triggers.firing import Firing, Said, awaited, completed, fingerprint


def _text_if_done(result: Result[Any]) -> Said:
    return result.text if result.outcome == "done" else None


async def results(
    session: Session[Any], message: Callable[[Result[Any]], Said] = _text_if_done
) -> AsyncIterator[Firing]:
    """Fire for each turn that a session has finished, from its first, until it closes.

    Args:
        session: The other agent's open session.
        message: A function of the `Result` that returns text, a `Firing` or None. By default, the text of
            each turn that is `done`.
    """
    if not isinstance(session, Session):
        raise BuildError(f"results are those of one open session, not of {type(session).__name__}")
    numbers = itertools.count(1)
    async with contextlib.aclosing(session.results()) as finished:
        async for result in finished:
            # Two agents' sessions may have the same id, as when each is named after its user.
            id = f"result:{session.id}:{next(numbers)}:{fingerprint(result.text)}"
            if (said := await awaited(message(result))) is not None:
                yield completed(said, id=id, source="agent")
