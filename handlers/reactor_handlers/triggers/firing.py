"""`Firing`, a trigger's message, and `deliver`, which brings each one to its session."""

import contextlib
import dataclasses
import hashlib
import warnings
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable
from typing import Any, Literal, get_args

from reactor import BuildError, Busy, Closed, ReactorWarning, Session, Sessions, did_you_mean

Overlap = Literal["queue", "skip", "steer", "interrupt", "notify"]


@dataclasses.dataclass(frozen=True)
class Firing:
    """One message from a trigger. Its trigger, and then `deliver`, fill in the fields left as None.

    Attributes:
        text: What the model is told.
        id: A session takes each id once, so a redelivery starts no second turn.
        source: Where it came from. The message is marked with it, so that it is never taken for the user's.
        session: Which session of a pool it is for.
        when_busy: If a turn is running, `queue` waits for a turn of its own, `skip` is dropped, `steer` joins
            that turn and `interrupt` ends it. `notify` joins a running turn, and never starts one.
        on_failure: Called with the error if it cannot be delivered, for a sender that can try again.
            In a pool, such a firing does not wait for room in a full queue.
    """

    text: str
    _: dataclasses.KW_ONLY
    id: str | None = None
    source: str | None = None
    session: str | None = None
    when_busy: Overlap | None = None
    on_failure: Callable[[Exception], object] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise BuildError(f"make sure that a firing's text is a string, not {type(self.text).__name__}")
        for name in ("id", "source", "session"):
            value = getattr(self, name)
            if not isinstance(value, str | None):
                raise BuildError(f"a firing's {name} must be a string, got {type(value).__name__}")
        _check_overlap(self.when_busy)


MessageResult = Firing | str | None | Awaitable[Firing | str | None]
"""What a trigger's `message` function returns, sync or async. None means that nothing fires."""


def with_defaults(message: Firing | str, **defaults: Any) -> Firing:
    """The message as a `Firing`, with the defaults in those of its fields that are None."""
    firing = message if isinstance(message, Firing) else Firing(message)
    missing = {name: value for name, value in defaults.items() if getattr(firing, name) is None}
    return dataclasses.replace(firing, **missing)


def fingerprint(text: str) -> str:
    """A short hash of the text, to tell apart two firings that would otherwise have the same id."""
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:12]


async def deliver(
    trigger: AsyncIterable[Firing | str],
    to: Session[Any] | Sessions[Any],
    *,
    session: str | None = None,
    when_busy: Overlap | None = None,
) -> None:
    """Send a trigger's messages to a session, one by one, until the trigger ends.

    It waits for each message to be journalled, but not for the turn that the message starts.

    If one session of a pool cannot take its message, that is a `ReactorWarning`, and the trigger goes on.

    Args:
        trigger: Any async iterable of text or `Firing`s.
        to: An open session, or an open pool.
        session: In a pool, the session for firings that name none.
        when_busy: The policy for firings that name none. By default `skip` for a schedule, or else `queue`.
    """
    _check_overlap(when_busy)
    if not isinstance(to, Session | Sessions):
        raise BuildError(f"to must be an open session or pool, got {type(to).__name__}")
    if session is not None and isinstance(to, Session):
        raise BuildError("session= chooses among a pool's sessions, and this is a single session")
    if not isinstance(trigger, AsyncIterable):
        raise BuildError(f"trigger must be an async iterable, not {type(trigger).__name__}")
    when_busy = when_busy or getattr(trigger, "when_busy", "queue")
    firings = aiter(trigger)
    async with contextlib.AsyncExitStack() as stack:
        if isinstance(firings, AsyncGenerator):
            stack.push_async_callback(firings.aclose)
        async for message in firings:
            firing = with_defaults(message, source="trigger", session=session, when_busy=when_busy)
            if isinstance(to, Session):
                await _send(firing, to)
            else:
                await _send_in_pool(firing, to)


async def _send_in_pool(firing: Firing, pool: Sessions[Any]) -> None:
    try:
        if firing.session is None:
            raise BuildError("to deliver to a pool, pass session=, or give each Firing a session")
        async with pool.open(firing.session) as session:
            # Waiting would hold up every other session's messages, so a sender that can retry is refused.
            if firing.on_failure and _would_wait(firing, session, pool.agent.limits.max_queued):
                raise Busy(f"the queue of session {session.id!r} is full")
            await _send(firing, session)
    except Exception as error:
        # One session's failure does not stop the trigger. These two would recur for every firing.
        if isinstance(error, Closed):
            raise
        if firing.session is None and not firing.on_failure:
            raise
        if firing.on_failure:
            firing.on_failure(error)
        warnings.warn(f"a {firing.source} message was not delivered: {error}", ReactorWarning, stacklevel=1)


def _would_wait(firing: Firing, session: Session[Any], max_queued: int | None) -> bool:
    """Whether sending this firing would have to wait for room in the session's queue."""
    if not max_queued or firing.when_busy in ("skip", "interrupt"):
        return False
    return len(session.queued) >= max_queued


async def _send(firing: Firing, session: Session[Any]) -> None:
    text = firing.text.encode("utf-8", "backslashreplace").decode()  # A file's name need not be UTF-8.
    source = firing.source or "trigger"
    policy = firing.when_busy or "queue"
    if policy == "notify":
        await session.notify(text, source=source, id=firing.id)
    elif policy == "skip":
        with contextlib.suppress(Busy):
            await session.notify(text, source=source, id=firing.id, wake=True, when_busy="reject")
    else:
        await session.notify(text, source=source, id=firing.id, wake=True, when_busy=policy)


def _check_overlap(policy: str | None) -> None:
    known = get_args(Overlap)
    if policy is not None and policy not in known:
        raise BuildError(
            f"when_busy must be one of {', '.join(known)}, got {policy!r}{did_you_mean(policy, known)}"
        )
