"""What the readers of the three kinds of stream share."""

from collections.abc import Iterable
from typing import Any, Protocol

import msgspec

from reactor import ToolCall
from reactor_handlers.models.transcript import Json


class Reader(Protocol):
    """Builds a reply from a stream's events. It is `done` once it has read the last."""

    done: bool

    def read(self, event: Any) -> str:
        """Take in one event, and return the text that it adds to the reply."""


def joined(pieces: Iterable[str]) -> str:
    """The pieces as one text. A server may split a character's two UTF-16 halves between chunks."""
    text = "".join(pieces)
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def parsed_object(text: str) -> Json | None:
    try:
        return msgspec.json.decode(text, type=Json)
    except (ValueError, RecursionError):
        return None


def tool_call(call_id: str, name: str, arguments: str, extra: Json | None, cut_off: bool) -> ToolCall:
    """A call from its arguments' text. If the reply was `cut_off` here, no arguments are not `{}`."""
    parsed = parsed_object(arguments) if cut_off or arguments.strip() not in ("", "null") else {}
    if parsed is not None:
        return ToolCall(call_id, name, parsed, extra=extra or None)
    why = "were cut off by the token limit" if cut_off else f"are not a JSON object ({arguments[:200]!r})"
    return ToolCall(call_id, name, {}, f"The arguments {why}, so the tool did not run.", extra or None)


def count(fields: Any, *path: str) -> int:
    """A number of tokens, from a usage report in which any level may be missing or null."""
    for name in path:
        fields = (fields or {}).get(name)
    return int(fields or 0)
