"""Claude Code session files: Anthropic messages, a block to a line, in a tree linked by `parentUuid`.

Every branch is read, in the order that it was written. Going back to an earlier line is a rewind.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from reactor import Message, Reply, ToolResult, UserMessage
from reactor_handlers.logs.entries import Entry, Happening, Rewind, gathered
from reactor_handlers.logs.options import Part
from reactor_handlers.logs.readers.anthropic import reply_in, user_items
from reactor_handlers.logs.readers.values import as_object, as_text, as_time, text_in, word
from reactor_handlers.logs.scanner import Record

_LOOK_AHEAD, _LOOK_BACK = 200, 50_000
_INTERRUPTED = "[Request interrupted by user"
_REFUSED = "The user doesn't want to proceed with this tool use"
_NOT_PROMPTS = (_INTERRUPTED, "<command-", "<local-command-", "<bash-", "<task-notification>")


class _Path(Struct, frozen=True, gc=False):
    """What the lines from the root down to one line hold: their last message and their last reply."""

    session: str
    order: int = 0
    line: int = 0
    reply: str | None = None
    answered: bool = False
    reply_order: int = 0


def recognises(line: dict[str, Any]) -> bool:
    if "parentUuid" in line and "uuid" in line:
        return True
    return word(line, "type") in ("user", "assistant") and "content" in as_object(line.get("message"))


def entries(part: Part) -> Iterator[Entry]:
    return gathered(_entries(part), patient=False)


def _entries(part: Part) -> Iterator[Entry]:
    paths: OrderedDict[str, _Path] = OrderedDict()
    tips: dict[str, _Path] = {}
    for order, record in enumerate(_parents_first(part.records), 1):
        line = as_object(record.value)
        uuid, time = as_text(line.get("uuid")), as_time(line.get("timestamp"))
        if uuid in paths:
            part.scanner.skip_kind("repeated line")
            continue
        path = paths.get(_parent(line))
        if path is None or (line.get("isSidechain") and "/" not in path.session):
            session = _session(line, part.id)
            path = tips.get(session, _Path(session))
        items = list(_items(line))
        if not items:
            part.scanner.skip(record.value)
        for item, block in items:
            tip, group = tips.get(path.session, path), None
            if isinstance(item, Reply):
                group = as_text(line["message"].get("id")) or f"line {record.number}"
            if _leaves(tip, path, item, group):
                yield Entry(Rewind(path.line), record, time, path.session)
                tip = tips[path.session] = path
            yield Entry(item, record, time, path.session, block, group, _goes_on(line, item))
            if not isinstance(item, Happening):
                path = tips[path.session] = _extended(tip, item, group, order, record.number)
        if uuid:
            paths[uuid] = path
            if len(paths) > _LOOK_BACK:
                paths.popitem(last=False)


def _extended(tip: _Path, item: Message, group: str | None, order: int, line: int) -> _Path:
    if group:
        return _Path(tip.session, order, line, group, False, order)
    return replace(tip, order=order, line=line, answered=tip.answered or isinstance(item, ToolResult))


def _leaves(tip: _Path, path: _Path, item: Message | Happening, group: str | None) -> bool:
    """Whether a line starts a branch that leaves messages behind. Parallel results fork, but leave none."""
    if isinstance(item, ToolResult | Happening) or (group and group == tip.reply):
        return False
    if path.reply != tip.reply:
        return True
    is_prompt = isinstance(item, UserMessage) and not item.source
    return not path.answered and path.order < (tip.order if is_prompt else tip.reply_order)


def _goes_on(line: dict[str, Any], item: Message | Happening) -> bool:
    return isinstance(item, Reply) and (not item.text or line["message"].get("stop_reason") == "tool_use")


def _parent(line: dict[str, Any]) -> str:
    return as_text(line.get("parentUuid") or line.get("logicalParentUuid"))


def _session(line: dict[str, Any], default: str) -> str:
    session = as_text(line.get("sessionId") or line.get("session_id")) or default
    agent = line.get("parent_tool_use_id")
    if line.get("isSidechain"):  # Older versions write subagents into their parent's file, with no id.
        agent = line.get("agentId") or line.get("parentUuid") or line.get("uuid")
    return f"{session}/{as_text(agent)}" if agent else session


def _parents_first(records: Iterable[Record]) -> Iterator[Record]:
    """A line is sometimes written a little before its parent."""
    waiting: OrderedDict[object, Record] = OrderedDict()

    def release() -> Iterator[Record]:
        chain = [waiting.popitem(last=False)[1]]
        while parent := waiting.pop(_parent(as_object(chain[-1].value)), None):
            chain.append(parent)
        return reversed(chain)

    for record in records:
        uuid = as_text(as_object(record.value).get("uuid"))
        waiting[uuid if uuid and uuid not in waiting else object()] = record
        if len(waiting) > _LOOK_AHEAD:
            yield from release()
    while waiting:
        yield from release()


def _items(line: dict[str, Any]) -> Iterator[tuple[Message | Happening, Any]]:
    kind, message = word(line, "type"), as_object(line.get("message"))
    attachment = as_object(line.get("attachment"))
    if kind == "assistant" and line.get("isApiErrorMessage"):
        yield Happening("model_failed", text_in(message.get("content"))), None
    elif kind == "assistant" and message:
        yield reply_in(message), None
    elif kind == "user" and line.get("isCompactSummary"):
        yield Happening("compacted", text_in(message.get("content"))), None
    elif kind == "user" and message:
        yield from _user_items(line, message.get("content"))
    elif kind == "system" and line.get("subtype") == "api_error":
        yield Happening("retry"), None
    elif attachment.get("type") == "queued_command":
        yield from _user_items(line, attachment.get("prompt"))


def _user_items(line: dict[str, Any], content: Any) -> Iterator[tuple[Message | Happening, Any]]:
    for item, block in user_items(content):
        if isinstance(item, ToolResult):
            refused = item.status == "error" and item.text.startswith(_REFUSED)
            yield (replace(item, status="denied") if refused else item), block
            continue
        if item.text.startswith(_INTERRUPTED):
            yield Happening("interrupt", item.text.strip("[]")), None
        is_prompt = not (line.get("isMeta") or item.text.lstrip().startswith(_NOT_PROMPTS))
        yield (item if is_prompt else replace(item, source="claude-code")), None
