"""`results`: a trigger that fires for each finished turn of another agent's session."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from reactor import BuildError, Result, Session
from reactor.calling import maybe_await
from reactor_handlers.triggers.firing import Firing, MessageResult, fingerprint, with_defaults


def _text_if_done(result: Result[Any]) -> MessageResult:
    return result.text if result.outcome == "done" else None


async def results(
    session: Session[Any], message: Callable[[Result[Any]], MessageResult] = _text_if_done
) -> AsyncIterator[Firing]:
    """Fire for each turn that a session has finished, from its first, until it closes.

    Args:
        session: The other agent's open session.
        message: A function of the `Result` that returns text, a `Firing` or None. By default, the text of
            each turn that is `done`.
    """
    if not isinstance(session, Session):
        raise BuildError(f"results must be those of one open session, not of {type(session).__name__}")
    turn_number = 0
    async with contextlib.aclosing(session.results()) as finished:
        async for result in finished:
            turn_number += 1
            # The text is part of the id because two agents' sessions may have the same id, as when each is
            # named after its user.
            id = f"result:{session.id}:{turn_number}:{fingerprint(result.text)}"
            content = await maybe_await(message(result))
            if content is not None:
                yield with_defaults(content, id=id, source="agent")
