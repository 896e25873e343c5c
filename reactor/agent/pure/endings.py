"""How turns end early: interrupts, timeouts, limits, failures and aborts."""

from msgspec.structs import replace

from reactor.agent.pure import calls, inbox
from reactor.agent.pure.conversation import Accepted, Conversation, Outcome, TurnResult, TurnTransition
from reactor.agent.pure.events import Stop
from reactor.agent.pure.messages import Reply
from reactor.agent.pure.turns import add_reply, change_turn, spend
from reactor.machine.five_rows import IDLE, RESPONDING, THINKING

OUTCOMES: dict[str, Outcome] = {
    "interrupt": "interrupted",
    "turn_timeout": "timeout",
    "model_timeout": "timeout",
    "stall_timeout": "timeout",
    "max_steps": "max_steps",
    "budget": "budget",
    "model_failed": "failed",
    "failed": "failed",
    "aborted": "aborted",
}
_NO_STOP = Stop()


def reason_of(t: TurnTransition) -> str:
    if t.data and t.data.reason:
        return str(t.data.reason)
    limit = "token_budget" if t.event == "budget" else t.event
    value = getattr(t.context.settings.limits, limit, None)
    return OUTCOMES[t.event] if value is None else f"reached {limit}={value:.12g}"


def close_turn(c: Conversation) -> Conversation:
    turn = c.running
    ending = TurnResult(
        turn.numbers, turn.outcome, turn.error, turn.first, len(c.messages), turn.steps, turn.usage
    )
    return replace(c, turn=None, endings=c.endings.add(ending, turn.numbers))


def _heard(reply: Reply, delivered: int | None) -> Reply:
    if delivered is None or delivered >= len(reply.text):
        return reply
    return Reply(reply.text[:delivered], usage=reply.usage, model=reply.model, partial=True)


def _keep_reply(c: Conversation, state: str, stop: Stop) -> Conversation:
    reply = None
    if state == RESPONDING:
        last = c.messages[-1]
        if isinstance(last, Reply) and (heard := _heard(last, stop.delivered)) is not last:
            before = c.messages.upto(len(c.messages) - 1)
            return replace(c, messages=before.add(heard) if heard.text else before)
    elif state == THINKING and c.running.model_token:
        reply = _heard(stop.reply or Reply(stop.text, partial=True), stop.delivered)
    if reply and reply.tool_calls:
        return calls.open_batch(c, reply)
    return add_reply(c, reply) if reply and reply.text else spend(c, reply.usage if reply else None)


def _stopped(t: TurnTransition) -> tuple[bool, list[Accepted]]:
    """What an interrupt stops: what is under way now, and which turns that have not begun."""
    c, stop = t.context, t.data or _NO_STOP
    unbegun = [entry for entry in c.inbox if entry.mode in inbox.WAKING]
    if stop.then is None and stop.turn is None:
        return t.source != IDLE, unbegun
    if stop.then and inbox.is_repeat(c, stop.then):
        return False, []
    steering = [entry for entry in unbegun if entry.mode == "steer"] if c.turn else []
    current = (*c.turn.numbers, *(entry.number for entry in steering)) if c.turn else ()
    if t.source != IDLE and (stop.then or stop.turn in current):
        return True, steering
    return False, unbegun[:1] if stop.then else [entry for entry in unbegun if entry.number == stop.turn]


# Guards


def stops_current(t: TurnTransition) -> bool:
    return _stopped(t)[0]


def stops_queued(t: TurnTransition) -> bool:
    return bool(_stopped(t)[1])


def brings_message(t: TurnTransition) -> bool:
    return bool(t.data and t.data.then) and not inbox.is_repeat(t.context, t.data.then)


def concerns_message(t: TurnTransition) -> bool:
    return bool(t.data) and t.data.instead_of in inbox.MESSAGES


# Updates


def end_turn(t: TurnTransition) -> Conversation:
    c, stop = t.context, t.data or _NO_STOP
    if stop.instead_of in inbox.MESSAGES:
        c = inbox.drop_next(c, OUTCOMES[t.event], reason_of(t))
    if c.turn is None:
        return c
    c = spend(calls.apply_partial_results(_keep_reply(c, t.source, stop), stop), stop.usage)
    return change_turn(c, outcome=OUTCOMES[t.event], error=reason_of(t))


def interrupt(t: TurnTransition) -> Conversation:
    """Turns that had not begun end too, and their messages still enter, past the same hooks."""
    current, unbegun = _stopped(t)
    c = end_turn(t) if current else t.context
    if current and c.turn:
        c = close_turn(calls.close_batch(c))
    for entry in unbegun:
        c = inbox.end_queued_turn(c, entry, "interrupted", reason_of(t))
    numbers = {entry.number for entry in unbegun}
    c = replace(c, inbox=tuple(replace(e, mode="kept") if e.number in numbers else e for e in c.inbox))
    return inbox.put(c, t.data.then) if brings_message(t) else c
