"""Messages between being accepted and entering the conversation. The next to enter is always the first."""

from collections.abc import Iterable

from msgspec.structs import replace

from reactor.agent.pure.conversation import (
    Accepted,
    Conversation,
    Outcome,
    TurnResult,
    TurnState,
    TurnTransition,
)
from reactor.agent.pure.events import Incoming
from reactor.agent.pure.turns import change_turn, limit_reached
from reactor.machine.five_rows import IDLE

MESSAGES = ("user_message", "notice")
JOINING = ("steer", "note")
WAKING = ("queue", "steer")


def _steering_first(inbox: Iterable[Accepted]) -> tuple[Accepted, ...]:
    return tuple(sorted(inbox, key=lambda entry: entry.mode not in JOINING))


def is_repeat(c: Conversation, incoming: Incoming) -> bool:
    return incoming.id is not None and c.accepted.find(incoming.id) is not None


def put(c: Conversation, incoming: Incoming) -> Conversation:
    number = len(c.accepted) + 1
    mode = "queue" if incoming.mode == "reject" else incoming.mode
    inbox = (*c.inbox, Accepted(number, incoming.message, mode))
    accepted = c.accepted.add(number, () if incoming.id is None else (incoming.id,))
    return replace(
        c, accepted=accepted, inbox=_steering_first(inbox) if c.turn and mode in JOINING else inbox
    )


def end_queued_turn(c: Conversation, entry: Accepted, outcome: Outcome, reason: str) -> Conversation:
    """End the turn of a message that has not entered the conversation."""
    if entry.mode not in WAKING:
        return c
    ending = TurnResult((entry.number,), outcome, reason, len(c.messages), len(c.messages))
    return replace(c, endings=c.endings.add(ending, ending.numbers))


def drop_next(c: Conversation, outcome: Outcome, reason: str) -> Conversation:
    return end_queued_turn(replace(c, inbox=c.inbox[1:]), c.inbox[0], outcome, reason)


def _enter(t: TurnTransition) -> Conversation:
    c = t.context
    return replace(c, inbox=c.inbox[1:], messages=c.messages.add(t.data or c.inbox[0].message))


# Guards


def can_accept(t: TurnTransition) -> bool:
    c = t.context
    busy = t.source != IDLE or any(entry.mode in WAKING for entry in c.inbox)
    return not is_repeat(c, t.data) and not (busy and t.data.mode == "reject")


def starts_turn(t: TurnTransition) -> bool:
    return t.context.inbox[0].mode in WAKING


def steering_waits(t: TurnTransition) -> bool:
    return any(entry.mode == "steer" for entry in t.context.inbox) and not limit_reached(t.context)


# Updates


def accept(t: TurnTransition) -> Conversation:
    return put(t.context, t.data)


def begin_turn(t: TurnTransition) -> Conversation:
    c, turn = _enter(t), TurnState((t.context.inbox[0].number,), len(t.context.messages), t.time)
    return replace(c, turn=turn, inbox=_steering_first(c.inbox) if c.inbox else ())


def take_in(t: TurnTransition) -> Conversation:
    c, entry = _enter(t), t.context.inbox[0]
    return change_turn(c, numbers=(*c.running.numbers, entry.number)) if entry.mode == "steer" else c


def deny_message(t: TurnTransition) -> Conversation:
    return drop_next(t.context, "denied", t.data.reason)
