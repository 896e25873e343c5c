"""One session of a report, as the plain data that the page's scripts draw."""

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import msgspec

from reactor import Approval, Message, Reply, ToolCall, ToolResult, UserMessage
from reactor_handlers.logs import SessionReport, Step
from reactor_handlers.viewer.outline import Outlines, arrow_of
from reactor_handlers.viewer.spans import spans_of, tone_of

Json = dict[str, Any]
SUMMARY_LENGTH = 120
STATE_TONES = {"THINKING": "model", "RESPONDING": "model", "COMPACTING": "model", "TOOL_CALL": "tool"}


def session_data(session: SessionReport, outlines: Outlines, with_file: bool) -> Json:
    tools, problems = _tool_names(session), len(session.problems)
    began, times = _times(session.steps)
    steps: list[Json] = [
        _step(session, step, tools) | {"time": time} for step, time in zip(session.steps, times, strict=True)
    ]
    for key, tone, remarks in (
        ("notes", "notable", session.findings),
        ("problems", "problem", session.problems),
    ):
        for remark in remarks if steps else ():
            step = steps[min(remark.step, len(steps) - 1)]
            step.setdefault(key, []).append(remark.message)
            step["tone"] = tone
    states = session.machine.states if session.machine else ()
    is_agent = "THINKING" in states and "TOOL_CALL" in states
    verdict = f"{problems:,} problem{'s' * (problems > 1)}" if problems else "Valid"
    return {
        "name": f"{PurePath(session.file).name}: {session.id}" if with_file else session.id,
        "verdict": verdict if session.complete else f"{verdict}, incomplete",
        "tone": "problem" if problems else "valid" if session.complete else "notable",
        "figures": _figures(session, is_agent),
        "began": began,
        "timed": any(times),
        "diagram": outlines.index_of(session),
        "steps": steps,
        "spans": [dataclasses.asdict(span) for span in spans_of(session.steps, tools, is_agent)],
        "messages": _messages(session, tools),
    }


def _figures(session: SessionReport, is_agent: bool) -> list[tuple[str, str]]:
    counts = [("Events", len(session.steps))]
    if is_agent:
        counts += [("Turns", session.turns), ("Tool calls", session.tool_calls)]
    if session.usage.total_tokens:
        counts.append(("Tokens", session.usage.total_tokens))
    return [*((name, f"{number:,}") for name, number in counts), ("Format", session.format)]


def _times(steps: Sequence[Step]) -> tuple[float, list[float]]:
    """The first time, and each step's seconds since. One with no time, or an earlier one, stands still."""
    known = [
        t if (t := step.time) is not None and math.isfinite(t) and abs(t) < 1e15 else None for step in steps
    ]
    began = latest = next((time for time in known if time is not None), 0.0)
    times = []
    for time in known:
        latest = latest if time is None else max(latest, time)
        times.append(round(latest - began, 6))
    return began, times


def _tool_names(session: SessionReport) -> dict[str, str]:
    names = {call.id: call.name for message in session.history for call in message.tool_calls}
    for step in session.steps:
        names.update((call.id, call.name) for message in step.messages for call in message.tool_calls)
        if isinstance(step.data, dict) and isinstance(calls := step.data.get("calls"), dict):
            names.update((id, str(name)) for id, name in calls.items())
    return names


def _step(session: SessionReport, step: Step, tools: dict[str, str]) -> Json:
    skipped = step.kind not in ("transition", "problem")
    summary = " ".join(_summary(step, tools)[: SUMMARY_LENGTH * 4].split())[:SUMMARY_LENGTH]
    return {
        "where": step.where,
        "source": step.source,
        "event": step.event,
        "target": step.target,
        "arrow": arrow_of(session.machine, step),
        "summary": f"({step.kind}) {summary}" if skipped else summary,
        "detail": _detail(step),
        "tone": "wait" if skipped else STATE_TONES.get(step.target, "wait"),
    }


def _summary(step: Step, tools: dict[str, str]) -> str:
    data = step.data if step.data is not None else next(iter(step.messages), None)
    data = getattr(data, "message", data)
    if isinstance(data, Reply) and data.tool_calls:
        return ", ".join(call.name for call in data.tool_calls)
    if isinstance(data, ToolResult):
        name = data.name or tools.get(data.call_id, data.call_id)
        return name if data.status == "ok" else f"{name}: {data.status}"
    if isinstance(data, UserMessage | Reply):
        return data.text
    if isinstance(data, ToolCall | Approval):
        return data.name if isinstance(data, ToolCall) else data.call.name
    if isinstance(data, str):
        return tools.get(data, data)
    if isinstance(data, dict) and "tool" in data:
        return str(data["tool"])
    arrived = step.target if step.target != step.source else ""
    return str(getattr(data, "reason", None) or ", ".join(step.outcomes) or arrived)


def _detail(step: Step) -> str:
    """The event's data, less what the conversation shows and a provider's opaque blocks."""
    data = step.data
    if isinstance(data, UserMessage | Reply | ToolResult):
        shown = ("text", "tool_calls") if data in step.messages else ()
        fields = msgspec.structs.asdict(data)
        data = {name: value for name, value in fields.items() if value and name not in (*shown, "blocks")}
    elif isinstance(reply := getattr(data, "reply", None), Reply):
        data = msgspec.structs.replace(data, reply=msgspec.structs.replace(reply, blocks=()))
    return "" if data is None or data == {} else _json(data, indent=2)


def _json(value: Any, indent: int | None = None) -> str:
    try:
        plain = msgspec.to_builtins(value, builtin_types=[bytes], enc_hook=repr)
        return json.dumps(
            plain, indent=indent, ensure_ascii=False, default=lambda raw: f"({len(raw):,} bytes)"
        )
    except RecursionError:
        return "(nested too deeply to show)"


def _messages(session: SessionReport, tools: dict[str, str]) -> list[Json]:
    """Every message that was ever in the conversation, with the steps that added and removed it."""
    present = [_message(message, -1, tools) for message in session.history]
    ever = [{"role": "system", "text": session.instructions, "step": -1}] if session.instructions else []
    ever += present
    for index, step in enumerate(session.steps):
        for _ in range(min(step.dropped, len(present))):
            present.pop()["until"] = index
        added = [_message(message, index, tools) for message in step.messages]
        present += added
        ever += added
    return ever


def _message(message: Message, step: int, tools: dict[str, str]) -> Json:
    data: Json = {"source": message.source, "images": len(message.images)}
    if isinstance(message, Reply):
        calls = [{"id": c.id, "name": c.name, "arguments": _json(c.arguments)} for c in message.tool_calls]
        data |= {"calls": calls, "partial": message.partial}
    elif isinstance(message, ToolResult):
        data |= {"call_id": message.call_id, "name": message.name or tools.get(message.call_id)}
        if message.status != "ok":
            data |= {"status": message.status, "tone": tone_of(message.status)}
    return {"role": message.role, "text": message.text, "step": step} | {k: v for k, v in data.items() if v}
