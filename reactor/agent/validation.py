"""Checks what models, tools, hooks and hosts hand in, and gives it back as replay will decode it."""

import re
from collections.abc import Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from reactor.agent.pure.messages import Image, Reply, ToolCall, ToolResult, UserMessage
from reactor.core.codec import decode, encode
from reactor.errors import DataError

T = TypeVar("T")
NO_OUTPUT = "(no output)"


def as_replayed(value: Any, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        raise DataError(f"{what} is {type(value).__name__}, not a {kind.__name__}")
    try:
        return decode(encode(value), kind)  # type: ignore[no-any-return]
    except DataError as error:
        raise DataError(f"{what}: {error}") from None


def user_message(text: str, images: Iterable[Image] = (), source: str | None = None) -> UserMessage:
    return as_replayed(UserMessage(text, tuple(images), source), UserMessage, "the message")


def reply(value: Any, what: str = "the model's answer") -> Reply:
    if isinstance(value, Reply):
        calls = value.tool_calls or ()
        value = replace(value, text=value.text or "", tool_calls=tuple([_parsed(call) for call in calls]))
    return as_replayed(value, Reply, what)


def _parsed(call: Any) -> Any:
    if not isinstance(call, ToolCall) or (isinstance(call.arguments, dict) and call.id is not None):
        return call
    arguments: Any = call.arguments
    call = replace(call, id=call.id or "")
    try:
        raw = (arguments.strip() or "{}") if isinstance(arguments, str) else encode(arguments or {})
        return replace(call, arguments=decode(raw, dict[str, Any]))
    except DataError as error:
        why = f"The arguments are not a whole JSON object ({error}), so the tool did not run."
        return replace(call, arguments={}, error=call.error or why)


def changed_call(call: ToolCall, value: Any) -> ToolCall:
    """A hook may change a call's arguments, by a new call or a dict, and nothing else."""
    if isinstance(value, ToolCall) and value.name not in ("", call.name):
        raise DataError(f"it cannot turn a call of {call.name} into one of {value.name}")
    arguments = value.arguments if isinstance(value, ToolCall) else value
    return as_replayed(replace(call, arguments=arguments), ToolCall, "the new call")


def result(call: ToolCall, value: Any) -> ToolResult:
    """What a tool returned, as its result: text as it is, images as images, and the rest as JSON."""
    if isinstance(value, ToolResult):
        made = replace(value, call_id=call.id, name=call.name)
    else:
        parts = value if isinstance(value, list | tuple) else [value]
        if images := tuple([part for part in parts if isinstance(part, Image)]):
            text = "\n".join(_text(part) for part in parts if not isinstance(part, Image))
        elif (text := _text(value)).isascii() and type(text) is str:
            return ToolResult(call.id, text, "ok", call.name)
        made = ToolResult(call.id, text, "ok", call.name, images)
    return as_replayed(made, ToolResult, "the result")


def _text(value: Any) -> str:
    if value is None:
        return NO_OUTPUT
    try:
        return value if isinstance(value, str) else encode(value).decode()
    except DataError as error:
        raise DataError(f"the tool ran, but its result {error}") from None


def output(text: str, kind: Any) -> Any:
    """A typed answer, from JSON that may be inside a Markdown fence."""
    fenced = re.search(r"^```(?:json)?[ \t\r]*\n(.*)^```", text, re.DOTALL | re.MULTILINE)
    return decode((fenced[1] if fenced else text).encode(), kind)
