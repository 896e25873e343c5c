"""OpenAI Responses items. Nothing marks the items of one reply: they are those that follow one another."""

from collections.abc import Iterable, Iterator
from typing import Any

from reactor import Message, Reply, ToolCall, ToolResult
from reactor_handlers.logs.entries import Entry, merge_replies
from reactor_handlers.logs.options import Part
from reactor_handlers.logs.readers.values import (
    arguments_in,
    as_object,
    as_text,
    as_time,
    images_in,
    lower_field,
    text_in,
    user_message,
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
    """Whether an item is a call, a result or reasoning, in this API's form."""
    kind = lower_field(item, "type")
    return (
        kind in _OUTPUTS
        or (kind in _CALLS and "call_id" in item)
        or (kind == "reasoning" and "summary" in item)
    )


def entries(part: Part) -> Iterator[Entry]:
    return merge_replies(group_replies(_entries(part)), late_results=True)


def _entries(part: Part) -> Iterator[Entry]:
    # A request that continues a stored response opens with the results of that response's calls.
    answers_stored_calls = bool(
        part.container.get("previous_response_id") or part.container.get("conversation")
    )
    # In a request, an `item_reference` stands for a stored item, which may be a call. So each one excuses one
    # result that has no call.
    references = 0
    call_ids: set[str] = set()
    for record in part.records:
        item = as_object(record.value)
        message = message_in(item)
        if isinstance(message, Reply):
            answers_stored_calls = False
        if part.array is not None:
            if lower_field(item, "type") == "item_reference":
                references += 1
            elif isinstance(message, Reply):
                call_ids.update(call.id for call in message.tool_calls)
        if isinstance(message, ToolResult):
            if references and message.call_id not in call_ids:
                references -= 1
                message = None
            elif answers_stored_calls:
                message = None
        if message is None:
            part.scanner.skip(record.value)
        else:
            yield Entry(message, record, as_time(item.get("timestamp")), block=item)


def group_replies(ungrouped: Iterable[Entry]) -> Iterator[Entry]:
    """Give the parts of each reply the same `group`. An entry's `block` is its item, if it has one."""
    group = 0
    for entry in ungrouped:
        if isinstance(entry.item, Reply):
            phase = lower_field(entry.block, "phase")
            entry.group = group
            # Only a message, which has a role, can end a turn. Reasoning cannot.
            entry.continues_turn = phase == "commentary" or "role" not in entry.block
            if phase == "final_answer":
                group += 1
        elif entry.block is not None:
            group += 1
        yield entry


def message_in(item: dict[str, Any]) -> Message | None:
    """An item as a message, or None if it is not one. A `Reply` may be only one part of a reply."""
    kind = lower_field(item, "type")
    role = lower_field(item, "role")
    call_id = as_text(item.get("call_id") or item.get("id"))
    if kind in _CALLS:
        name = as_text(item.get("name")) or kind.removesuffix("_call")
        call = ToolCall(call_id, name, arguments_in(item.get(_CALLS[kind])))
        return Reply(tool_calls=(call,), provider=PROVIDER)
    if kind in _OUTPUTS:
        output = item.get("output")
        failed = item.get("status") == "failed"
        return ToolResult(call_id, text_in(output), "error" if failed else "ok", "", images_in(output))
    # Any other call is one that the provider runs itself, and needs no result.
    if kind == "reasoning" or (kind.endswith("_call") and kind != "tool_search_call"):
        return Reply(provider=PROVIDER, blocks=(item,))
    if kind not in ("", "message"):
        return None
    if role == "assistant":
        return Reply(text_in(item.get("content")), provider=PROVIDER)
    if role in ("user", "system", "developer"):
        return user_message(item.get("content"), None if role == "user" else "system")
    return None
