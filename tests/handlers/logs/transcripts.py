"""Writes one small conversation in each transcript format.

A conversation is a list of `user(text)`, `calls(id, ...)`, `result(id)` and `says(text)`.
"""

import io
import json

from reactor_handlers.logs import replay


def user(text="Weather?"):
    return "user", text


def calls(*ids):
    return "calls", ids


def result(call_id):
    return "result", call_id


def says(text="Cold."):
    return "says", text


TALK = [
    user(),
    calls("c1", "c2"),
    result("c2"),
    result("c1"),
    says(),
    user("More?"),
    calls("c3"),
    result("c3"),
    says("No."),
]


def openai_chat(talk):
    messages = []
    for kind, value in talk:
        if kind == "calls":
            made = [
                {
                    "id": each,
                    "type": "function",
                    "function": {"name": "search", "arguments": json.dumps({"q": each})},
                }
                for each in value
            ]
            messages.append({"role": "assistant", "content": None, "tool_calls": made})
        elif kind == "result":
            messages.append({"role": "tool", "tool_call_id": value, "content": f"found {value}"})
        else:
            messages.append({"role": "user" if kind == "user" else "assistant", "content": value})
    return {"model": "any", "messages": messages}


def _use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "search", "input": {"q": call_id}}


def _blocks(kind, value):
    if kind == "calls":
        return "assistant", [_use(each) for each in value]
    if kind == "result":
        return "user", [{"type": "tool_result", "tool_use_id": value, "content": f"found {value}"}]
    return "user" if kind == "user" else "assistant", [{"type": "text", "text": value}]


def anthropic(talk):
    messages = []
    for role, blocks in (_blocks(*each) for each in talk):
        if role == "user" and messages and messages[-1]["role"] == "user":
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": role, "content": blocks})
    return {"model": "any", "system": "Be brief.", "messages": messages}


def openai_responses(talk):
    items = []
    for kind, value in talk:
        if kind == "calls":
            items += [
                {
                    "type": "function_call",
                    "call_id": each,
                    "name": "search",
                    "arguments": json.dumps({"q": each}),
                }
                for each in value
            ]
        elif kind == "result":
            items.append({"type": "function_call_output", "call_id": value, "output": f"found {value}"})
        else:
            role, part = ("user", "input_text") if kind == "user" else ("assistant", "output_text")
            items.append({"type": "message", "role": role, "content": [{"type": part, "text": value}]})
    return {"model": "any", "input": items}


def stamp(second):
    return f"2026-01-01T00:{second // 60:02}:{second % 60:02}.000Z"


def codex(talk):
    lines = [{"type": "session_meta", "payload": {"id": "s1"}}]
    lines += [{"type": "response_item", "payload": item} for item in openai_responses(talk)["input"]]
    return [{"timestamp": stamp(second), **line} for second, line in enumerate(lines)]


def claude_code(talk):
    lines = []
    for number, (role, blocks) in enumerate(_blocks(*each) for each in talk):
        for block in blocks:
            message = {"role": role, "content": [block]} | (
                {"id": f"m{number}"} if role == "assistant" else {}
            )
            links = {"parentUuid": f"u{len(lines)}" if lines else None, "uuid": f"u{len(lines) + 1}"}
            lines.append(
                {**links, "sessionId": "s1", "type": role, "message": message, "timestamp": stamp(len(lines))}
            )
    return lines


FORMATS = {
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
    "anthropic": anthropic,
    "claude-code": claude_code,
    "codex": codex,
}


def as_text(value):
    """A request body as one document, and a list of records as one to a line."""
    return (
        json.dumps(value) + "\n"
        if isinstance(value, dict)
        else "".join(json.dumps(each) + "\n" for each in value)
    )


def as_file(value):
    return io.BytesIO(
        value if isinstance(value, bytes) else (value if isinstance(value, str) else as_text(value)).encode()
    )


def read(value, **options):
    """The one session in a value, or in text."""
    return replay(as_file(value), **{"steps": True} | options).only()


def counts(session):
    return session.state, session.turns, session.tool_calls, session.tool_results
