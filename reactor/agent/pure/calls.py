"""One reply's batch of tool calls: opening it, deciding what may run, and closing it in call order."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from reactor.agent.pure.conversation import Call, Conversation, TurnTransition
from reactor.agent.pure.events import Answer, Approval, Stop, ToolOptions
from reactor.agent.pure.messages import Message, Reply, Status, ToolCall, ToolResult
from reactor.agent.pure.shared_list import SharedList
from reactor.agent.pure.turns import add_reply, spend
from reactor.suggestions import did_you_mean

# Replay writes these words again, so changing them would change stored conversations.
NEVER_STARTED = "This call was cancelled before it started."
CUT_OFF = "This call was cut off while it ran. It may or may not have taken effect."


def result_for(call: ToolCall, status: Status, text: str) -> ToolResult:
    return ToolResult(call.id, text, status, call.name)


def find(c: Conversation, call_id: str) -> Call:
    for call in c.calls:
        if call.call.id == call_id:
            return call
    raise ValueError(f"no open call has the id {call_id!r}")


def _change(c: Conversation, old: Call, **changes: Any) -> Conversation:
    return replace(c, calls=tuple([replace(old, **changes) if call is old else call for call in c.calls]))


def _with_unique_ids(reply: Reply, messages: SharedList[Message]) -> Reply:
    calls: dict[str, ToolCall] = {}
    for call in reply.tool_calls:
        call_id, attempt = call.id, len(calls)
        while not call_id or call_id in calls or messages.find(call_id):
            call_id, attempt = f"call_{len(messages)}_{attempt}", attempt + 1
        calls[call_id] = call if call_id == call.id else replace(call, id=call_id)
    unique = tuple(calls.values())
    return reply if unique == reply.tool_calls else replace(reply, tool_calls=unique)


def open_batch(c: Conversation, reply: Reply, denial: str | None = None) -> Conversation:
    reply, tools = _with_unique_ids(reply, c.messages), c.settings.tools
    batch = []
    for call in reply.tool_calls:
        traits = c.settings.traits_of(call.name)
        if denial is not None:
            refusal = result_for(call, "denied", denial)
        elif traits is None:
            refusal = result_for(
                call, "error", f"No tool is named {call.name!r}{did_you_mean(call.name, tools)}"
            )
        elif call.error is not None:
            refusal = result_for(call, "error", call.error)
        else:
            batch.append(Call(call, traits))
            continue
        batch.append(Call(call, ToolOptions(), "refused", result=refusal))
    return replace(add_reply(c, reply), calls=tuple(batch))


def schedule(c: Conversation, time: float) -> Conversation:
    """Start every call that is free to. One that waits for approval holds up only later `alone` calls."""
    room = c.settings.limits.max_parallel_tools or len(c.calls)
    active = 0
    for call in c.calls:
        if call.phase in ("checking", "running"):
            if call.traits.alone:
                return c
            active += 1
    calls, held_up = list(c.calls), False
    for index, call in enumerate(calls):
        alone = call.traits.alone
        if call.phase != "waiting" or call.asks or (alone and held_up):
            held_up = held_up or (alone and bool(call.asks))
            continue
        if active >= (1 if alone else room):
            break
        checked = alone or (call.traits.hooked and not call.cleared)
        calls[index] = replace(call, phase="checking" if checked else "running", since=time)
        active += 1
        if alone:
            break
    return replace(c, calls=tuple(calls))


def close_batch(c: Conversation) -> Conversation:
    """Give every call exactly one result, in call order."""
    messages = c.messages
    for call in c.calls:
        if call.result:
            messages = messages.add(call.result)
        elif call.phase == "running":
            messages = messages.add(result_for(call.call, "unknown", CUT_OFF))
        else:
            messages = messages.add(result_for(call.call, "cancelled", NEVER_STARTED))
    return replace(c, messages=messages, calls=())


def apply_partial_results(c: Conversation, stop: Stop) -> Conversation:
    """Apply what the runtime knew of the calls when the turn was stopped."""
    for call_id in stop.unstarted:
        c = _change(c, find(c, call_id), phase="waiting")
    for result in stop.results:
        c = _finish(c, result)
    return c


def _finish(c: Conversation, result: ToolResult) -> Conversation:
    call = find(c, result.call_id)
    if call.phase == "done":
        raise ValueError(f"call {result.call_id!r} has a result already")
    return spend(_change(c, call, phase="done", result=result, asks=()), result.usage)


def waits_for_approval(c: Conversation) -> bool:
    """Whether nothing can move until someone answers."""
    return any(call.asks for call in c.calls) and not any(
        call.phase in ("checking", "running", "refused") and not call.asks for call in c.calls
    )


def paired(history: Iterable[Message]) -> SharedList[Message]:
    """A host's own messages, with any unanswered call closed."""
    messages: SharedList[Message] = SharedList()
    calls: list[ToolCall] = []
    results: list[ToolResult | None] = []
    for index, message in enumerate((*history, None)):
        if isinstance(message, ToolResult):
            waiting = [at for at, call in enumerate(calls) if call.id == message.call_id and not results[at]]
            if not waiting:
                raise ValueError(f"history[{index}] answers {message.call_id!r}, which is not an open call")
            results[waiting[0]] = message
            continue
        for call, result in zip(calls, results, strict=True):
            messages = messages.add(result or result_for(call, "unknown", CUT_OFF))
        if message is not None:
            calls, results = list(message.tool_calls), [None] * len(message.tool_calls)
            messages = messages.add(message, [call.id for call in calls])
    return messages


# Guards


def others_pending(t: TurnTransition) -> bool:
    return any(call.phase != "done" and call.call.id != t.data.call_id for call in t.context.calls)


def is_asked(t: TurnTransition) -> bool:
    return any(approval.id == t.data.id for approval in t.context.approvals)


# Updates


def open_calls(t: TurnTransition) -> Conversation:
    return open_batch(t.context, t.data)


def deny_calls(t: TurnTransition) -> Conversation:
    return open_batch(t.context, t.data.reply, t.data.reason)


def start_call(t: TurnTransition) -> Conversation:
    return _change(t.context, find(t.context, t.data.id), call=t.data, phase="running", since=t.time)


def record_result(t: TurnTransition) -> Conversation:
    return _finish(t.context, t.data)


def time_out_call(t: TurnTransition) -> Conversation:
    call = find(t.context, t.data)
    seconds = call.traits.timeout or t.context.settings.limits.tool_timeout
    text = f"This call timed out after {seconds:g} s and was cancelled. It may have taken effect."
    return _change(t.context, call, phase="refused", result=result_for(call.call, "timeout", text), asks=())


def ask(t: TurnTransition) -> Conversation:
    approval: Approval = t.data
    call = find(t.context, approval.via or approval.id)
    asks = (*call.asks, (approval, t.time))
    if approval.via:
        return _change(t.context, call, asks=asks)
    return _change(t.context, call, call=approval.call, phase="waiting", cleared=True, asks=asks)


def answer(t: TurnTransition) -> Conversation:
    given: Answer = t.data
    call, approval = next(
        (call, approval) for call in t.context.calls for approval, _ in call.asks if approval.id == given.id
    )
    asks = tuple(pair for pair in call.asks if pair[0] is not approval)
    if approval.via:
        return _change(t.context, call, asks=asks, answers=(*call.answers, given), since=t.time)
    if given.reason is None:
        return _change(t.context, call, asks=asks)
    refusal = result_for(call.call, "denied", given.reason)
    return _change(t.context, call, asks=asks, phase="refused", result=refusal)
