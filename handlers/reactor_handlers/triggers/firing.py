"""`Firing`, a trigger's message, and `deliver`, which brings each one to its session."""

import contextlib
import dataclasses
import hashlib
import inspect
import warnings
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable
from typing import Any, Literal, get_args

from reactor import BuildError, Busy, Closed, ReactorWarning, Session, Sessions, did_you_mean

Overlap = Literal["queue", "skip", "steer", "interrupt", "notify"]


@dataclasses.dataclass(frozen=True)
class Firing:
    """One message from a trigger. The fields that it leaves as None are filled in by its trigger.

    Attributes:
        text: What the model is told.
        id: A session takes each id once, so a redelivery starts no second turn.
        source: Where it came from. The message is marked with it, and never passes for the user's.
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
            raise BuildError(f"a firing's text is a string, not {type(self.text).__name__}")
        for name in ("id", "source", "session"):
            if not isinstance(value := getattr(self, name), str | None):
                raise BuildError(f"a firing's {name} is a string, not {type(value).__name__}")
        _check_overlap(self.when_busy)


Said = Firing | str | None | Awaitable[Firing | str | None]
"""What a function that words a trigger's message returns, sync or async. None means that nothing fires."""


async def awaited(said: Said) -> Firing | str | None:
    return await said if inspect.isawaitable(said) else said


def completed(said: Firing | str, **defaults: Any) -> Firing:
    """A firing, with the defaults in the fields that it leaves open."""
    firing = said if isinstance(said, Firing) else Firing(said)
    return dataclasses.replace(firing, **{k: v for k, v in defaults.items() if getattr(firing, k) is None})


def fingerprint(text: str) -> str:
    """A part for an id, which tells apart two firings that would otherwise share one."""
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:12]


async def deliver(
    trigger: AsyncIterable[Firing | str],
    to: Session[Any] | Sessions[Any],
    *,
    session: str | None = None,
    when_busy: Overlap | None = None,
) -> None:
    """Journal each of a trigger's messages in turn, until it ends. It does not wait for their turns.

    If one session of a pool cannot take its message, that is a `ReactorWarning`, and the trigger goes on.

    Args:
        trigger: Any async iterable of text or `Firing`s.
        to: An open session, or an open pool.
        session: In a pool, the session for firings that name none.
        when_busy: The policy for firings that name none. By default `skip` for a schedule, or else `queue`.
    """
    _check_overlap(when_busy)
    if not isinstance(to, Session | Sessions):
        raise BuildError(f"deliver to an open session or pool, not to {type(to).__name__}")
    if session is not None and isinstance(to, Session):
        raise BuildError("session= chooses among a pool's sessions, and this is a single session")
    if not isinstance(trigger, AsyncIterable):
        raise BuildError(f"a trigger is an async iterable, not {type(trigger).__name__}")
    when_busy = when_busy or getattr(trigger, "when_busy", "queue")
    firings = aiter(trigger)
    async with (
        contextlib.aclosing(firings) if isinstance(firings, AsyncGenerator) else contextlib.nullcontext()
    ):
        async for said in firings:
            firing = completed(said, source="trigger", session=session, when_busy=when_busy)
            if isinstance(to, Session):
                await _send(firing, to)
            else:
                await _send_in_pool(firing, to)


async def _send_in_pool(firing: Firing, pool: Sessions[Any]) -> None:
    try:
        if firing.session is None:
            raise BuildError("to deliver to a pool, pass session=, or give each Firing a session")
        async with pool.open(firing.session) as session:
            limit = pool.agent.limits.max_queued
            would_wait = (
                limit and len(session.queued) >= limit and firing.when_busy not in ("skip", "interrupt")
            )
            if would_wait and firing.on_failure:  # Waiting would hold up every other session's messages.
                raise Busy(f"the queue of session {session.id!r} is full")
            await _send(firing, session)
    except Exception as error:
        if isinstance(error, Closed) or (firing.session is None and not firing.on_failure):
            raise
        if firing.on_failure:
            firing.on_failure(error)
        warnings.warn(f"a {firing.source} message was not delivered: {error}", ReactorWarning, stacklevel=1)


async def _send(firing: Firing, session: Session[Any]) -> None:
    text = firing.text.encode("utf-8", "backslashreplace").decode()  # A file's name need not be UTF-8.
    source, policy = firing.source or "trigger", firing.when_busy or "queue"
    if policy == "notify":
        await session.notify(text, source=source, id=firing.id)
    elif policy == "skip":
        with contextlib.suppress(Busy):
            await session.notify(text, source=source, id=firing.id, wake=True, when_busy="reject")
    else:
        await session.notify(text, source=source, id=firing.id, wake=True, when_busy=policy)


def _check_overlap(policy: str | None) -> None:
    if policy is not None and policy not in (known := get_args(Overlap)):
        raise BuildError(
            f"when_busy is one of {', '.join(known)}, not {policy!r}{did_you_mean(policy, known)}"
        )
