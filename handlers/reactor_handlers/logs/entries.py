"""What a transcript's reader yields, and the gathering of a reply that is spread over several records."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from reactor import Message, Reply, ToolResult, Usage, UserMessage
from reactor_handlers.logs.scanner import Record

REACH = 1000


class Happening(Struct, frozen=True):
    """An event that is not a message. `text` is its reason, or a compaction's summary."""

    event: Literal["interrupt", "model_failed", "retry", "compacted", "response_sent"]
    text: str = ""


class Rewind(Struct, frozen=True):
    """The conversation goes back to how it stood after the record with this number."""

    number: int


class Entry(Struct):
    """One thing that a record says.

    Attributes:
        item: A system prompt is a `UserMessage` whose source is `system`.
        record: Where it says so.
        block: The part of the record that holds it, if it is not the whole.
        group: The parts of one reply share this. None if the reply is whole.
        goes_on: The reply has no calls, but does not end the turn.
        parts: The entries that a gathered reply was made of.
    """

    item: Message | Happening | Rewind | Usage
    record: Record
    time: float | None = None
    session: str | None = None
    block: Any = None
    group: Any = None
    goes_on: bool = False
    parts: tuple["Entry", ...] = ()


def gathered(entries: Iterable[Entry], *, patient: bool) -> Iterator[Entry]:
    """Make each reply one entry, followed at once by those of its results that came in time.

    A result is in time until the model's next reply or, if `patient`, its next reply to a new message.
    """
    source, ahead = iter(entries), deque[Entry]()

    def take() -> Entry | None:
        return ahead.popleft() if ahead else next(source, None)

    while first := take():
        if first.group is None:
            yield first
            continue
        parts, results, passed = [first], list[Entry](), list[Entry]()
        waiting, prompted = _call_ids(first), False
        while len(passed) < REACH and (entry := take()):
            item = entry.item
            if entry.session != first.session:
                passed.append(entry)
            elif entry.group == first.group:
                parts.append(entry)
                waiting += _call_ids(entry)
            elif isinstance(item, ToolResult) and item.call_id in waiting:
                waiting.remove(item.call_id)
                results.append(entry)
            else:
                passed.append(entry)
                prompted = prompted or isinstance(item, UserMessage)
                waits_on = patient and not prompted and waiting and set(waiting).isdisjoint(_call_ids(entry))
                if isinstance(item, Rewind) or (isinstance(item, Reply) and not waits_on):
                    break
        ahead.extendleft(reversed(passed))
        yield _joined(parts)
        yield from results


def _call_ids(entry: Entry) -> list[str]:
    return [call.id for call in entry.item.tool_calls] if isinstance(entry.item, Reply) else []


def _joined(parts: list[Entry]) -> Entry:
    if len(parts) == 1:
        return parts[0]
    replies = [part.item for part in parts if isinstance(part.item, Reply)]
    reply = replace(
        replies[-1],
        text="\n\n".join(each.text for each in replies if each.text),
        tool_calls=tuple(call for each in replies for call in each.tool_calls),
        blocks=tuple(block for each in replies for block in each.blocks),
    )
    time = next((part.time for part in parts if _call_ids(part)), parts[-1].time)
    return replace(parts[0], item=reply, time=time, goes_on=parts[-1].goes_on, parts=tuple(parts))
