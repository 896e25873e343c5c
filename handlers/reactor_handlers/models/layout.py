"""Puts a reply's text and calls back among its opaque blocks, in the order that they came.

`Reply.blocks` holds only a slot for each piece of text (with its `length`) and for each call. So the
journal has each once, and what a hook removed from a reply is neither stored nor sent.
"""

from collections.abc import Iterator

from reactor import Reply
from reactor_handlers.models.transcript import Json

# A block of our own, first in a reply that was made without the thinking before it, which the server had
# refused. Later requests leave that out too.
AFRESH = {"type": "earlier_thinking_dropped"}


def laid_out(reply: Reply, text_kind: str, call_kind: str) -> Iterator[tuple[Json, str | int | None]]:
    """Each block with what fills it: text, or the index of a call. Slots left empty are left out."""
    blocks: list[Json] = [block for block in reply.blocks if block != AFRESH]
    kinds = [block.get("type") for block in blocks]
    lengths = [block.get("length", 0) for block in blocks if block.get("type") == text_kind]
    if sum(lengths) != len(reply.text):  # A hook has changed the text, so it goes in one piece.
        first = next((at for at, kind in enumerate(kinds) if kind in (text_kind, call_kind)), len(blocks))
        rest = [block for block in blocks[first:] if block.get("type") != text_kind]
        blocks = [*blocks[:first], {"type": text_kind, "length": len(reply.text)}, *rest]
    blocks += [{"type": call_kind}] * (len(reply.tool_calls) - kinds.count(call_kind))
    start, calls = 0, iter(range(len(reply.tool_calls)))
    for block in blocks:
        if block.get("type") == text_kind:
            text = reply.text[start : (start := start + block.get("length", 0))]
            if text.strip():
                yield without(block, "length"), text
        elif block.get("type") != call_kind:
            yield block, None
        elif (index := next(calls, None)) is not None:
            yield block, index


def without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}
