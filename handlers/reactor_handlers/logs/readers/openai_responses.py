"""OpenAI Responses items. Nothing marks the items of one reply: they are those that follow one another."""

from collections.abc import Iterable, Iterator
from typing import Any

from reactor import Message, Reply, ToolCall, ToolResult
from reactor_handlers.logs.entries import Entry, gathered
from reactor_handlers.logs.options import Part
from reactor_handlers.logs.readers.values import (
    arguments_in,
    as_object,
    as_text,
    as_time,
    images_in,
    text_in,
    user_message,
    word,
)

PROVIDER = "openai-responses"
# The calls that the client must answer, and the field that holds the arguments of each.
_CALLS = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "local_shell_call": "action",
    "shell_call": "action",
    "computer_call": "action",
    "apply_patch_call": "operation",
}
_OUTPUTS = {f"{kind}_output" for kind in _CALLS}


def is_item(item: dict[str, Any]) -> bool:
    kind = word(item, "type")
    return (
        kind in _OUTPUTS
        or (kind in _CALLS and "call_id" in item)
        or (kind == "reasoning" and "summary" in item)
    )


def entries(part: Part) -> Iterator[Entry]:
    return gathered(grouped(_entries(part)), patient=True)


def _entries(part: Part) -> Iterator[Entry]:
    # A request that continues a stored response opens with the results of that response's calls.
    continues = bool(part.holder.get("previous_response_id") or part.holder.get("conversation"))
    references, called = 0, set[str]()
    for record in part.records:
        item = as_object(record.value)
        message = message_in(item)
        continues = continues and not isinstance(message, Reply)
        references += part.array is not None and word(item, "type") == "item_reference"
        if isinstance(message, Reply) and part.array is not None:
            called.update(call.id for call in message.tool_calls)
        elif isinstance(message, ToolResult) and references and message.call_id not in called:
            # Its call may be the stored item that a reference stands for.
            references, message = references - 1, None
        if message is None or (continues and isinstance(message, ToolResult)):
            part.scanner.skip(record.value)
        else:
            yield Entry(message, record, as_time(item.get("timestamp")), block=item)


def grouped(ungrouped: Iterable[Entry]) -> Iterator[Entry]:
    """Mark the parts of each reply. Each entry's `block` is its item."""
    group = 0
    for entry in ungrouped:
        if isinstance(entry.item, Reply):
            phase = word(entry.block, "phase")
            entry.group, entry.goes_on = group, phase == "commentary" or "role" not in entry.block
            group += phase == "final_answer"
        elif entry.block is not None:
            group += 1
        yield entry


def message_in(item: dict[str, Any]) -> Message | None:
    kind, role = word(item, "type"), word(item, "role")
    call_id = as_text(item.get("call_id") or item.get("id"))
    if kind in _CALLS:
        name = as_text(item.get("name")) or kind.removesuffix("_call")
        call = ToolCall(call_id, name, arguments_in(item.get(_CALLS[kind])))
        return Reply(tool_calls=(call,), provider=PROVIDER)
    if kind in _OUTPUTS:
        output = item.get("output")
        failed = item.get("status") == "failed"
        return ToolResult(call_id, text_in(output), "error" if failed else "ok", "", images_in(output))
    if kind == "reasoning" or (kind.endswith("_call") and kind != "tool_search_call"):
        return Reply(provider=PROVIDER, blocks=(item,))
    if kind not in ("", "message"):
        return None
    if role == "assistant":
        return Reply(text_in(item.get("content")), provider=PROVIDER)
    if role in ("user", "system", "developer"):
        return user_message(item.get("content"), None if role == "user" else "system")
    return None
