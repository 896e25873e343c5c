"""Turns what went wrong with a provider into a `ModelError` that says whether to try again."""

import email.utils
import errno
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

import anyio

from reactor import ModelError

# An error inside a stream has no HTTP status, so its type or code stands for one.
_STATUSES = {
    "timeout_error": 408,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "api_error": 500,
    "server_error": 500,
    "server_is_overloaded": 503,
    "service_unavailable": 503,
    "service_unavailable_error": 503,
    "overloaded": 503,
    "overloaded_error": 529,
}
_OVERFLOW = re.compile(
    r"context_length_exceeded|request_too_large|(prompt|input)[ _](is )?too[ _]long"
    r"|max(imum)? (context|prompt) length|exceeds? .{0,20}context[ _](window|size|limit|length)"
    r"|reduce the length of the messages",
    re.IGNORECASE,
)
_HINTS = {401: "check the API key", 404: "check the model's name and the base URL"}


def cut_short() -> ModelError:
    return ModelError("the stream ended before the reply did", retryable=True)


def reported(body: Any, status: int | None = None, headers: Mapping[str, str] | None = None) -> ModelError:
    """The failure that a server describes, in a response with this status or else inside a stream."""
    while isinstance(body, dict) and body.get("error"):
        body = body["error"]
    error = body if isinstance(body, dict) else {"message": body}
    kinds = [str(error[key]) for key in ("status_code", "code", "type") if error.get(key)]
    message = str(error.get("message") or error.get("detail") or body or "no reason was given")
    if status is None:
        statuses = (int(kind) if re.fullmatch(r"[45]\d\d", kind) else _STATUSES.get(kind) for kind in kinds)
        status = next(filter(None, statuses), 503 if "overloaded" in message.lower() else 0)
    else:
        message = f"HTTP {status}{f' ({_HINTS[status]})' if status in _HINTS else ''}: {message}"
    overflow = status != 429 and bool(_OVERFLOW.search(" ".join([*kinds, message])))
    passing = status in (408, 409, 429) or status >= 500
    return ModelError(
        message,
        retryable=passing and not overflow and "insufficient_quota" not in kinds,
        retry_after=_retry_after(headers or {}),
        overflow=overflow,
    )


def raised(error: Exception, address: str) -> ModelError:
    """The failure behind an exception of an SDK or of its HTTP client."""
    import httpx2

    if isinstance(response := getattr(error, "response", None), httpx2.Response):
        status = None if response.is_success else response.status_code
        return reported(getattr(error, "body", None), status, response.headers)
    causes = list(_causes(error))
    transport = next((cause for cause in causes if isinstance(cause, httpx2.RequestError)), None)
    if transport is None:
        return ModelError(f"{type(error).__name__}: {error}")
    why = str(transport) or type(transport).__name__
    if isinstance(transport, httpx2.LocalProtocolError):  # Its text would quote the header.
        return ModelError("the key or another header holds a character that HTTP does not allow")
    if isinstance(transport, httpx2.SSEError):
        return ModelError(f"{address} did not answer with a stream (check the base URL): {why}")
    reset = any(isinstance(cause, ConnectionResetError | anyio.BrokenResourceError) for cause in causes)
    if isinstance(transport, httpx2.ConnectError | httpx2.UnsupportedProtocol) and not reset:
        refused = any(getattr(cause, "errno", None) == errno.ECONNREFUSED for cause in causes)
        return ModelError(f"cannot connect to {address}: {'connection refused' if refused else why}")
    return ModelError(f"the connection to {address} failed: {why}", retryable=True)


def _causes(error: BaseException | None, depth: int = 10) -> Iterator[BaseException]:
    if error is not None and depth:
        yield error
        inner = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for cause in inner or (error.__cause__ or error.__context__,):
            yield from _causes(cause, depth - 1)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "")):
            return float(value) / per_second
    date = email.utils.parsedate_tz(value)
    return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else None
