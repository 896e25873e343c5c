"""Codex rollouts: Responses items, each in a `response_item` line, among lines that tell of the run.

Early rollouts have a header and then the bare items.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from reactor import Usage, UserMessage
from reactor_handlers.logs.entries import Entry, Happening, Rewind, gathered
from reactor_handlers.logs.options import Part
from reactor_handlers.logs.readers.openai_responses import grouped, message_in
from reactor_handlers.logs.readers.values import as_count, as_object, as_text, as_time, word

_TYPES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
_EARLY_HEADER = {"id", "timestamp", "instructions", "git"}
_LOOK_BACK = 1000
_NOT_PROMPTS = (
    "# AGENTS.md instructions",
    "<user_instructions>",
    "<environment_context>",
    "<turn_aborted>",
    "<user_shell_command>",
    "<subagent_notification>",
    "<skill>",
)


def recognises(line: dict[str, Any]) -> bool:
    return _is_early_header(line) or (word(line, "type") in _TYPES and isinstance(line.get("payload"), dict))


def _is_early_header(line: dict[str, Any]) -> bool:
    return {"id", "timestamp", "instructions"} <= line.keys() <= _EARLY_HEADER


def _kind_and_payload(line: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if "payload" in line:
        return word(line, "type"), as_object(line["payload"])
    return ("session_meta" if _is_early_header(line) else "response_item" if "type" in line else ""), line


def entries(part: Part) -> Iterator[Entry]:
    return gathered(grouped(_entries(part)), patient=True)


def _entries(part: Part) -> Iterator[Entry]:
    session, previous, total = None, "", None
    prompts = deque[int](maxlen=_LOOK_BACK)
    for record in part.records:
        line = as_object(record.value)
        kind, payload = _kind_and_payload(line)
        inner, time = word(payload, "type"), as_time(line.get("timestamp"))
        if kind == "session_meta" and previous != kind:  # A fork's own is followed by its parent's.
            prompts.clear()
            session = as_text(payload.get("id")) or None
            text = as_object(payload.get("base_instructions")).get("text") or payload.get("instructions")
            yield Entry(UserMessage(as_text(text), source="system"), record, time, session)
        elif kind == "response_item" and (message := message_in(payload)):
            if message.role == "user" and not message.source and message.text.startswith(_NOT_PROMPTS):
                message = replace(message, source="codex")
            if message.role == "user" and not message.source:
                prompts.append(record.number)
            yield Entry(message, record, time, session, payload)
        elif inner == "thread_rolled_back" and (
            turns := min(as_count(payload.get("num_turns")), len(prompts))
        ):
            undone = [prompts.pop() for _ in range(turns)]
            yield Entry(Rewind(undone[-1] - 1), record, time, session)
        elif happening := _happening(kind, inner, payload):
            yield Entry(happening, record, time, session)
        elif inner == "token_count":
            info = as_object(payload.get("info"))
            if info and info.get("total_token_usage") != total:  # The same count is often told twice.
                total = info.get("total_token_usage")
                yield Entry(_usage(as_object(info.get("last_token_usage"))), record, time, session)
        elif inner and payload is not line:
            part.scanner.skip_kind(f"{kind}/{inner}")
        else:
            part.scanner.skip(record.value)
        previous = kind


def _happening(kind: str, inner: str, payload: dict[str, Any]) -> Happening | None:
    if kind == "compacted":
        return Happening("compacted", as_text(payload.get("message")))
    if kind != "event_msg":
        return None
    if inner in ("task_complete", "turn_complete"):
        return Happening("response_sent")
    if inner == "turn_aborted":
        return Happening("interrupt", as_text(payload.get("reason")))
    if inner in ("error", "stream_error"):
        return Happening("model_failed" if inner == "error" else "retry", as_text(payload.get("message")))
    return None


def _usage(usage: dict[str, Any]) -> Usage:
    return Usage(
        input_tokens=as_count(usage.get("input_tokens")),
        output_tokens=as_count(usage.get("output_tokens")),
        cache_read_tokens=as_count(usage.get("cached_input_tokens")),
        reasoning_tokens=as_count(usage.get("reasoning_output_tokens")),
    )
