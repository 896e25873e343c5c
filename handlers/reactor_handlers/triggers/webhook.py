"""A signed webhook: an ASGI app on one side, a trigger on the other.

A request's task verifies the body, queues it as a `_Delivery`, and waits. The task that runs `deliver` takes
it from the queue and journals it. When that task asks for the next firing, this one must be safely stored,
and only then is the request answered 202.
"""

import dataclasses
import hashlib
import hmac
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import anyio
import msgspec

from reactor import BuildError, DataError
from reactor.calling import maybe_await
from reactor.core.limits import is_amount
from reactor_handlers.extras import needs_extra
from reactor_handlers.triggers.firing import Firing, MessageResult, with_defaults

if TYPE_CHECKING:
    from starlette.requests import Request
    from starlette.types import Receive, Scope, Send

Headers = Mapping[str, str]
Verify = Callable[[bytes, Headers], str | None]
"""Returns the delivery's id, made only of what is signed, or None if the signature is wrong."""

HttpReply = tuple[int, str]
_ACCEPTED: HttpReply = 202, "accepted"
_NOT_ACCEPTED: HttpReply = 503, "not accepted; send it again"


class Webhook:
    """Takes signed JSON by POST. Mount it in a server, and `deliver` it. It needs the `triggers` extra.

    It answers 202 only once the message is journalled, so a sender that tries again loses nothing.

    Args:
        secret: What the sender signs with. It is in no error or log.
        message: A function of the parsed body and the headers that returns text, a `Firing`, or None to
            ignore the delivery. By default, the body as text.
        scheme: `github` reads `X-Hub-Signature-256`. `standard` follows the Standard Webhooks specification.
        max_body: Bytes. A longer body is refused unread.
        timeout: Seconds for the body to arrive, and again for the message to be accepted.
    """

    def __init__(
        self,
        secret: str | bytes,
        message: Callable[[Any, Headers], MessageResult] | None = None,
        *,
        scheme: Literal["github", "standard"] = "github",
        max_body: int = 1_000_000,
        timeout: float = 8,
    ) -> None:
        with needs_extra("triggers"):
            import starlette  # noqa: F401

        if not (isinstance(secret, str | bytes) and secret.strip()):
            raise BuildError("a webhook's secret must be non-empty text or bytes")
        if scheme not in _SCHEMES:
            raise BuildError(f"scheme must be 'github' or 'standard', got {scheme!r}")
        if not (message is None or callable(message)):
            raise BuildError(f"message must be a function of (body, headers), got {type(message).__name__}")
        for name, value in (("max_body", max_body), ("timeout", timeout)):
            if not (is_amount(value) or value is True):
                raise BuildError(f"{name} must be a number above 0, got {value!r}")
        self._verify = _SCHEMES[scheme](secret)
        self._message = message
        self._max_body = max_body
        self._timeout = timeout
        self._waiting: deque[_Delivery] = deque()
        self._arrivals = anyio.Semaphore(0)  # Released once for each delivery that is queued.

    async def __call__(self, scope: "Scope", receive: "Receive", send: "Send") -> None:
        from starlette.requests import ClientDisconnect, Request
        from starlette.responses import PlainTextResponse

        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        if scope["type"] != "http":
            return
        try:
            status, text = await self._answer(Request(scope, receive))
        except ClientDisconnect:
            return
        headers = {405: {"Allow": "POST"}, 503: {"Retry-After": "5"}}.get(status)
        await PlainTextResponse(text, status, headers)(scope, receive, send)

    async def __aiter__(self) -> AsyncIterator[Firing]:
        """Each delivery. Asking for the next one is what tells the sender that this one is accepted."""
        while True:
            await self._arrivals.acquire()
            if not self._waiting:  # The request timed out, and withdrew its delivery.
                continue
            delivery = self._waiting.popleft()
            try:
                yield dataclasses.replace(delivery.firing, on_failure=delivery.fail)
                if delivery.answer is None:  # `fail` was not called.
                    delivery.answer = _ACCEPTED
            finally:
                delivery.handled.set()

    async def _answer(self, request: "Request") -> HttpReply:
        if request.method != "POST":
            return 405, "use POST"
        try:
            with anyio.fail_after(self._timeout):
                body = await self._read(request)
        except TimeoutError:
            return 408, "the body did not arrive in time"
        if body is None:
            return 413, f"the body is over {self._max_body} bytes"
        id = self._verify(body, request.headers)
        if id is None:
            return 401, "the signature is missing or wrong"
        try:
            text = body.decode("utf-8-sig")
            payload = msgspec.json.decode(text)
        except (ValueError, RecursionError, msgspec.DecodeError):
            return 400, "the body is not JSON"

        content: Firing | str | None = text
        if self._message:
            content = await maybe_await(self._message(payload, request.headers))
        if content is None:
            return 200, "ignored"
        firing = with_defaults(content, id=f"webhook:{id}", source="webhook")
        return await self._queue_and_wait(_Delivery(firing))

    async def _read(self, request: "Request") -> bytes | None:
        """The request's body, or None if it is longer than `max_body`."""
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and float(declared) > self._max_body:
            return None
        body = bytearray()
        async for chunk in request.stream():
            if len(body) + len(chunk) > self._max_body:
                return None
            body += chunk
        return bytes(body)

    async def _queue_and_wait(self, delivery: "_Delivery") -> HttpReply:
        self._waiting.append(delivery)
        self._arrivals.release()
        try:
            with anyio.move_on_after(self._timeout):
                await delivery.handled.wait()
        finally:
            if delivery in self._waiting:
                self._waiting.remove(delivery)
        return delivery.answer or _NOT_ACCEPTED


class _Delivery:
    """One verified request. The request's task waits for `handled`, and then responds with `answer`."""

    def __init__(self, firing: Firing) -> None:
        self.firing = firing
        self.handled = anyio.Event()
        self.answer: HttpReply | None = None

    def fail(self, error: Exception) -> None:
        """Tell the sender whether trying again can help. `deliver` calls this as the `on_failure`."""
        if isinstance(error, BuildError | DataError):
            self.answer = (422, "no session can take this")
        else:
            self.answer = _NOT_ACCEPTED
        if self.firing.on_failure:
            self.firing.on_failure(error)


def _github_verifier(secret: str | bytes) -> Verify:
    key = secret.encode() if isinstance(secret, str) else secret

    def verify(body: bytes, headers: Headers) -> str | None:
        expected = f"sha256={hmac.digest(key, body, 'sha256').hex()}"
        given = headers.get("x-hub-signature-256", "").lower()
        if not hmac.compare_digest(expected.encode(), given.encode()):
            return None
        # Not `X-GitHub-Delivery`: that is unsigned, so a recorded request could be replayed under a new one.
        return hashlib.sha256(body).hexdigest()

    return verify


def _standard_verifier(secret: str | bytes) -> Verify:
    with needs_extra("triggers"):
        from standardwebhooks import webhooks

    try:
        checker = webhooks.Webhook(secret)
    except (ValueError, webhooks.EmptyWebhookSecretError):
        raise BuildError("a Standard Webhooks secret must be base64, usually after 'whsec_'") from None

    def verify(body: bytes, headers: Headers) -> str | None:
        try:
            checker.verify(body, dict(headers), json_parse=False)
        except webhooks.WebhookVerificationError:
            return None
        return headers["webhook-id"]

    return verify


_SCHEMES = {"github": _github_verifier, "standard": _standard_verifier}
