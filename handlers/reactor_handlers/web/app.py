"""The routes. Each request is authorized, then has its body read, and only then opens its session."""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Literal

import msgspec
from sse_starlette import EventSourceResponse, ServerSentEvent
from sse_starlette.sse import SendTimeoutError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from reactor import BuildError, Busy, Closed, DataError, Image, JournalError, Reset, Session, Sessions, Update
from reactor_handlers.web import wire

Action = Literal["read", "send", "interrupt", "approve"]
"""What a request wants to do to a session."""

Authorize = Callable[[Request, str, Action], bool | Awaitable[bool]]
Handler = Callable[[Any, Request, Any], Awaitable[Response]]
"""Takes the session, the request and its body. Only a message creates a session: the others may get None."""

FROM_A_RESET = ""  # No update has this cursor.
NOTHING_YET = Reset("IDLE", (), "", (), cursor=FROM_A_RESET)
STALLED_READER = 60  # Seconds for which a client may take nothing, before its stream lets the session go.


def session_app(
    sessions: Sessions[Any], *, authorize: Authorize, max_body: int = 1_000_000, max_queued: int = 20
) -> Starlette:
    """An ASGI app to send to sessions, stream their updates, interrupt, approve and read their history.

    Args:
        sessions: From `agent.sessions(...)`. The host keeps it open while it serves.
        authorize: Called with the request, the session's id and the `Action`; sync or async. Anything but
            True is answered 403. It may also raise an `HTTPException` of its own.
        max_body: Bytes in a request's body, past which it is answered 413.
        max_queued: Messages that may wait in one session, past which a send is answered 429.
    """
    if not isinstance(sessions, Sessions):
        raise BuildError(f"sessions is a pool from agent.sessions(...), not {type(sessions).__name__}")
    if not callable(authorize):
        raise BuildError("authorize is a function of (request, session_id, action); there is no open default")
    for name, value in (("max_body", max_body), ("max_queued", max_queued)):
        if type(value) is not int or value < 1:
            raise BuildError(f"{name} is a whole number above 0, not {value!r}")

    def route(method: str, name: str, action: Action, handler: Handler, body: type | None = None) -> Route:
        gate = _Gate(sessions, authorize, action, handler, body, max_body)
        return Route(f"/{{session:path}}/{name}", gate, methods=[method], name=name)

    # Past the agent's own limit, `send` would wait for room, and so hold the request.
    sender = _Sender(min(max_queued, sessions.agent.limits.max_queued or max_queued))
    routes = [
        route("POST", "messages", "send", sender, wire.Send),
        route("GET", "updates", "read", functools.partial(_updates, sessions)),
        route("POST", "interrupt", "interrupt", _interrupt, wire.Interrupt),
        route("POST", "approvals", "approve", _answer, wire.Answer),
        route("GET", "history", "read", _history),
    ]
    errors = dict.fromkeys((HTTPException, Closed, JournalError), _refusal)
    return Starlette(routes=routes, exception_handlers=errors)


class _Gate(msgspec.Struct):
    """One route, as an ASGI app, so that the session stays open until the response has been sent."""

    sessions: Sessions[Any]
    authorize: Authorize
    action: Action
    handler: Handler
    body: type | None
    max_body: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        id = request.path_params["session"]
        await self._admit(request, id, self.action)
        body: Any = self.body and await wire.read_body(request, self.body, self.max_body)
        if isinstance(body, wire.Send) and body.when_busy == "interrupt":
            await self._admit(request, id, "interrupt")
        async with contextlib.AsyncExitStack() as stack:
            opening = self.sessions.open(id, when_missing="create" if self.action == "send" else "raise")
            try:
                session = await stack.enter_async_context(opening)
            except LookupError:
                session = None
            except DataError as error:
                raise HTTPException(400, str(error)) from None
            response = await self.handler(session, request, body)
            if isinstance(events := getattr(response, "body_iterator", None), AsyncGenerator):
                stack.push_async_callback(events.aclose)
            with contextlib.suppress(SendTimeoutError):
                await response(scope, receive, send)

    async def _admit(self, request: Request, id: str, action: Action) -> None:
        allowed = self.authorize(request, id, action)
        if (await allowed if inspect.isawaitable(allowed) else allowed) is not True:
            raise HTTPException(403, f"{action} is not allowed on this session")


class _Sender:
    """Accepts messages while the queue has room, counting those that are still being journalled."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._arriving: Counter[str] = Counter()

    async def __call__(self, session: Session[Any], _: Request, body: wire.Send) -> Response:
        refusal = HTTPException(429, f"the queue is full ({self._limit} messages)", {"Retry-After": "1"})
        arriving = self._arriving[session.id]
        makes_room = body.when_busy == "interrupt" and session.turn is not None
        full = len(session.queued) + arriving - makes_room >= self._limit
        if full and (body.id is None or arriving >= self._limit):
            raise refusal
        # `reject` adds nothing to the queue, and still answers a repeated id with its turn.
        when_busy = "reject" if full else body.when_busy
        images = [Image(each.data, each.media_type) for each in body.images]
        self._arriving[session.id] += 1
        try:
            turn = await session.send(body.text, when_busy=when_busy, id=body.id, images=images)
        except Busy as error:
            raise (refusal if full else HTTPException(409, str(error))) from None
        finally:
            self._arriving -= Counter([session.id])
        return wire.json_response({"turn": turn.id}, 202)


async def _updates(
    sessions: Sessions[Any], session: Session[Any] | None, request: Request, _: None
) -> Response:
    if request.method == "HEAD":  # It has no body to stream, and would never end.
        return Response(media_type="text/event-stream")
    # A browser reconnects to the same URL, so its header is newer than the query.
    after = request.headers.get("last-event-id") or request.query_params.get("after", FROM_A_RESET)
    updates = session.updates(after) if session else _once_created(sessions, request.path_params["session"])
    return EventSourceResponse(_events(updates), send_timeout=STALLED_READER)


async def _once_created(sessions: Sessions[Any], id: str) -> AsyncGenerator[Update, None]:
    yield NOTHING_YET
    async with (
        sessions.open(id, when_missing="wait") as session,
        contextlib.aclosing(session.updates()) as updates,
    ):
        async for update in updates:
            yield update


async def _events(updates: AsyncGenerator[Update, None]) -> AsyncGenerator[ServerSentEvent, None]:
    yield ServerSentEvent(retry=1000)
    with contextlib.suppress(Closed, JournalError):  # The client reconnects, which reopens the session.
        async with contextlib.aclosing(updates):
            async for update in updates:
                data = msgspec.json.encode(wire.for_clients(update)).decode()
                yield ServerSentEvent(data, id=update.cursor)


async def _interrupt(session: Session[Any] | None, _: Request, body: wire.Interrupt) -> Response:
    if session:
        session.interrupt(body.reason, delivered=body.delivered)
    return wire.json_response({}, 202)


async def _answer(session: Session[Any] | None, _: Request, body: wire.Answer) -> Response:
    if session is None:
        raise HTTPException(404, f"no approval {body.id!r} is waiting")
    try:
        if body.approve:
            await session.approve(body.id)
        else:
            await (session.deny(body.id, body.reason) if body.reason else session.deny(body.id))
    except LookupError as error:
        raise HTTPException(404, str(error)) from None
    return wire.json_response({})


async def _history(session: Session[Any] | None, _: Request, __: None) -> Response:
    if session is None:
        return wire.json_response(NOTHING_YET)
    async with contextlib.aclosing(session.updates(FROM_A_RESET)) as updates:
        return wire.json_response(wire.for_clients(await anext(updates)))


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return wire.json_response({"error": error.detail}, error.status_code, error.headers)
    # The cause may name a path or a database, which is not the client's to see.
    return wire.json_response({"error": "the session is not available"}, 503, {"Retry-After": "1"})
