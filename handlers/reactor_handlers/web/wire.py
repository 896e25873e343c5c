"""The HTTP API's JSON: request bodies, which are read within a size limit, and responses."""

import codecs
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from reactor import Message, MessageAdded, Reply, Reset, Update

T = TypeVar("T")


class InlineImage(Struct, forbid_unknown_fields=True):
    """An image, as base64. A URL would let a client choose what the provider fetches."""

    data: Annotated[bytes, Meta(min_length=1)]
    media_type: Literal["image/png", "image/jpeg", "image/gif", "image/webp"] = "image/png"


class Send(Struct, forbid_unknown_fields=True):
    """The body of `POST messages`."""

    text: str
    when_busy: Literal["queue", "steer", "interrupt", "reject"] = "queue"
    id: Annotated[str, Meta(min_length=1, max_length=200)] | None = None
    images: tuple[InlineImage, ...] = ()

    def __post_init__(self) -> None:
        if not (self.text.strip() or self.images):
            raise ValueError("a message needs text or an image")


class Interrupt(Struct, forbid_unknown_fields=True):
    """The body of `POST interrupt`."""

    reason: str = "interrupted"
    delivered: Annotated[int, Meta(ge=0, lt=2**53)] | None = None


class ApprovalAnswer(Struct, forbid_unknown_fields=True):
    """The body of `POST approvals`."""

    id: str
    approve: bool
    reason: str | None = None


async def read_body(request: Request, kind: type[T], limit: int) -> T:
    """Decode a request's JSON body of up to `limit` bytes as `kind`, or raise an `HTTPException`."""
    # This is the defence against CSRF: another site's page cannot send this type without CORS consent.
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise HTTPException(415, "send the body as Content-Type: application/json")
    too_large = HTTPException(413, f"the body is larger than {limit} bytes")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8).strip() or b"{}", type=kind)
    except ClientDisconnect:
        raise HTTPException(400, "the connection closed before the body's end") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise HTTPException(400, f"bad body: {error}") from None


def json_response(content: Any, status: int = 200, headers: Any = None) -> Response:
    """A JSON response that no cache may keep."""
    headers = {"Cache-Control": "no-store", **(headers or {})}
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def for_clients(update: Update) -> Update:
    """An update without the provider's opaque blocks, which may hold the model's private reasoning."""
    if isinstance(update, MessageAdded):
        return replace(update, message=_without_blocks(update.message))
    if isinstance(update, Reset):
        return replace(update, messages=tuple(map(_without_blocks, update.messages)))
    return update


def _without_blocks(message: Message) -> Message:
    if isinstance(message, Reply) and message.blocks:
        return replace(message, blocks=())
    return message
