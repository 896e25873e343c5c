"""A signed webhook: an ASGI app on one side, a trigger on the other."""

import dataclasses
import hashlib
import hmac
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import anyio
import msgspec

from reactor import BuildError, DataError
from reactor_handlers.extras import needs_extra
from reactor_handlers.triggers.firing import Firing, Said, awaited, completed

if TYPE_CHECKING:
    from starlette.requests import Request
    from starlette.types import Receive, Scope, Send

Headers = Mapping[str, str]
Verify = Callable[[bytes, Headers], str | None]
"""Returns the delivery's id, made only of what is signed, or None if the signature is wrong."""

Answer = tuple[int, str]
_ACCEPTED: Answer = 202, "accepted"
_NOT_ACCEPTED: Answer = 503, "not accepted; send it again"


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
        message: Callable[[Any, Headers], Said] | None = None,
        *,
        scheme: Literal["github", "standard"] = "github",
        max_body: int = 1_000_000,
        timeout: float = 8,
    ) -> None:
        with needs_extra("triggers"):
            import starlette  # noqa: F401

        if not (isinstance(secret, str | bytes) and secret.strip()):
            raise BuildError("a webhook needs a secret, as text or bytes")
        if scheme not in _SCHEMES:
            raise BuildError(f"scheme is 'github' or 'standard', not {scheme!r}")
        if not (message is None or callable(message)):
            raise BuildError(f"message is a function of the body and headers, not {type(message).__name__}")
        for name, value in (("max_body", max_body), ("timeout", timeout)):
            if not (isinstance(value, int | float) and 0 < value < math.inf):
                raise BuildError(f"{name} is a number above 0, not {value!r}")
        self._verify = _SCHEMES[scheme](secret)
        self._message, self._max_body, self._timeout = message, max_body, timeout
        self._waiting: deque[_Delivery] = deque()
        self._arrivals = anyio.Semaphore(0)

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
            if not self._waiting:  # It timed out.
                continue
            delivery = self._waiting.popleft()
            try:
                yield dataclasses.replace(delivery.firing, on_failure=delivery.fail)
                delivery.answer = delivery.answer or _ACCEPTED
            finally:
                delivery.over.set()

    async def _answer(self, request: "Request") -> Answer:
        if request.method != "POST":
            return 405, "use POST"
        try:
            with anyio.fail_after(self._timeout):
                body = await self._read(request)
        except TimeoutError:
            return 408, "the body did not arrive in time"
        if body is None:
            return 413, f"the body is over {self._max_body} bytes"
        if (id := self._verify(body, request.headers)) is None:
            return 401, "the signature is missing or wrong"
        try:
            text = body.decode("utf-8-sig")
            payload = msgspec.json.decode(text)
        except (ValueError, RecursionError, msgspec.DecodeError):
            return 400, "the body is not JSON"
        said = await awaited(self._message(payload, request.headers)) if self._message else text
        if said is None:
            return 200, "ignored"
        return await self._hand_over(_Delivery(completed(said, id=f"webhook:{id}", source="webhook")))

    async def _read(self, request: "Request") -> bytes | None:
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and float(declared) > self._max_body:
            return None
        body = bytearray()
        async for chunk in request.stream():
            if len(body) + len(chunk) > self._max_body:
                return None
            body += chunk
        return bytes(body)

    async def _hand_over(self, delivery: "_Delivery") -> Answer:
        self._waiting.append(delivery)
        self._arrivals.release()
        try:
            with anyio.move_on_after(self._timeout):
                await delivery.over.wait()
        finally:
            if delivery in self._waiting:
                self._waiting.remove(delivery)
        return delivery.answer or _NOT_ACCEPTED


class _Delivery:
    def __init__(self, firing: Firing) -> None:
        self.firing, self.over = firing, anyio.Event()
        self.answer: Answer | None = None

    def fail(self, error: Exception) -> None:
        for_good = isinstance(error, BuildError | DataError)
        self.answer = (422, "no session can take this") if for_good else _NOT_ACCEPTED
        if self.firing.on_failure:
            self.firing.on_failure(error)


def _github(secret: str | bytes) -> Verify:
    key = secret.encode() if isinstance(secret, str) else secret

    def verify(body: bytes, headers: Headers) -> str | None:
        expected = f"sha256={hmac.digest(key, body, 'sha256').hex()}"
        if not hmac.compare_digest(
            expected.encode(), headers.get("x-hub-signature-256", "").lower().encode()
        ):
            return None
        # Not `X-GitHub-Delivery`: that is unsigned, so a recorded request could be replayed under a new one.
        return hashlib.sha256(body).hexdigest()

    return verify


def _standard(secret: str | bytes) -> Verify:
    with needs_extra("triggers"):
        from standardwebhooks import webhooks

    try:
        checker = webhooks.Webhook(secret)
    except (ValueError, webhooks.EmptyWebhookSecretError):
        raise BuildError("a Standard Webhooks secret is base64, usually after 'whsec_'") from None

    def verify(body: bytes, headers: Headers) -> str | None:
        try:
            checker.verify(body, dict(headers), json_parse=False)
        except webhooks.WebhookVerificationError:
            return None
        return headers["webhook-id"]

    return verify


_SCHEMES = {"github": _github, "standard": _standard}
