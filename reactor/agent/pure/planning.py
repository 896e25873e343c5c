"""What holds after every row of the turn table, and the work and timers that follow from a conversation."""

from msgspec.structs import replace

from reactor.agent.pure import calls, turns
from reactor.agent.pure.conversation import Call, Conversation, TurnTransition
from reactor.agent.pure.endings import close_turn
from reactor.agent.pure.events import Answer, InitialContext, Settings
from reactor.agent.pure.inbox import JOINING
from reactor.agent.pure.shared_list import SharedList
from reactor.core import Job, Plan, PlannedMachine, Timer
from reactor.machine.five_rows import IDLE, RESPONDING, THINKING, TOOL_CALL
from reactor.machine.types import Event

COMPACTING = "COMPACTING"
_ASK_MODEL, _RESPOND, _COMPACT = Job("model", None, True), Job("respond"), Job("compact", None, True)


class TurnMachine(PlannedMachine[Conversation]):
    def seed(self, initial: InitialContext) -> Conversation:
        return Conversation(initial.settings, calls.paired(initial.history), SharedList(), SharedList())

    def settle(self, state: str, context: Conversation, time: float) -> Conversation:
        c = context
        if state == TOOL_CALL:
            c = calls.schedule(c, time)
        elif c.calls:  # Leaving TOOL_CALL closes the open calls, whatever the row.
            c = calls.close_batch(c)
        if turn := c.turn:
            paused = state == TOOL_CALL and calls.waits_for_approval(c)
            if paused or turn.paused:
                c = turns.change_turn(c, paused=paused, began=turn.began + (time - c.time) * turn.paused)
            if state == IDLE:
                c = close_turn(c)
            elif state == THINKING and not turn.asking and turn.retry_at is None and not _before_step(c):
                c = turns.ask_model(c, time, turn.steps + 1, 0)
        return replace(c, time=time, compacting_since=c.compacting_since if state == COMPACTING else None)

    def plan(self, state: str, context: Conversation) -> Plan:
        c, turn, limits = context, context.turn, context.settings.limits
        jobs: dict[str, Job] = {}
        timers: dict[str, Timer] = {}
        due = None
        if turn is None:
            if c.compacting_since is not None:
                jobs[token := f"compact:{c.serial}"] = _COMPACT
                if limits.model_timeout:
                    timers[f"{token}/timeout"] = Timer(
                        c.compacting_since + limits.model_timeout, "model_timeout"
                    )
            return Plan(jobs, timers, _next_message(c) if c.inbox and state == IDLE else None)
        if limits.turn_timeout and not turn.paused:
            timers[f"turn:{turn.numbers[0]}"] = Timer(turn.began + limits.turn_timeout, "turn_timeout")
        if state == TOOL_CALL:
            for call in c.calls:
                _plan_call(c, call, jobs, timers)
                if call.phase == "refused" and due is None:
                    due = Event("tool_result", call.result)
        elif state == RESPONDING:
            if c.settings.responds:
                jobs[f"respond:{c.serial}"] = _RESPOND
            else:
                due = Event("response_sent")
        elif turn.asking:
            jobs[turn.asking] = _ASK_MODEL
            if limits.model_timeout:
                timers[f"{turn.asking}/timeout"] = Timer(
                    turn.asked_at + limits.model_timeout, "model_timeout"
                )
            if limits.stall_timeout:
                timers[f"{turn.asking}/stall"] = Timer(turn.asked_at + limits.stall_timeout, "stall_timeout")
        elif turn.retry_at is not None:
            timers[f"retry:{c.serial}"] = Timer(turn.retry_at, "retry")
        else:
            due = _before_step(c)
        return Plan(jobs, timers, due)


def _before_step(c: Conversation) -> Event | None:
    if limit := turns.limit_reached(c):
        return Event(limit)
    return _next_message(c) if c.inbox and c.inbox[0].mode in JOINING else None


def _next_message(c: Conversation) -> Event:
    message = c.inbox[0].message
    return Event("user_message" if message.source is None else "notice", message)


def _plan_call(c: Conversation, call: Call, jobs: dict[str, Job], timers: dict[str, Timer]) -> None:
    call_id, limits = call.call.id, c.settings.limits
    if call.phase == "checking":
        jobs[f"check:{call_id}"] = Job("check", call, True)
    elif call.phase == "running":
        jobs[f"tool:{call_id}"] = Job("tool", call, call.traits.idempotent or call.traits.host)
        if not call.asks and (seconds := call.traits.timeout or limits.tool_timeout):
            timers[f"tool:{call_id}/timeout"] = Timer(call.since + seconds, "tool_timeout", call_id)
    for approval, since in call.asks:
        jobs[f"approval:{approval.id}"] = Job("approval", approval, True)
        if seconds := limits.approval_timeout:
            refusal = Answer(approval.id, f"Nobody approved this call within {seconds:g} s.")
            timers[f"approval:{approval.id}/timeout"] = Timer(since + seconds, "approval_timeout", refusal)


def resumed_event(state: str, c: Conversation, settings: Settings) -> Event | None:
    """What a session takes first when it is reopened, if anything."""
    changed = c.settings != settings
    return Event("resumed", settings if changed else None) if changed or state != IDLE else None


def resume(t: TurnTransition) -> Conversation:
    """Take on today's settings, and leave the downtime out of every timeout but an approval's."""
    c, downtime = t.context, t.time - t.context.time
    settings: Settings = t.data or c.settings
    batch = tuple(_resume_call(call, settings, t.time, downtime) for call in c.calls)
    turn = c.turn and replace(c.turn, began=c.turn.began + downtime, asked_at=t.time)
    return replace(c, settings=settings, calls=batch, turn=turn, time=t.time, compacting_since=t.time)


def _resume_call(call: Call, settings: Settings, time: float, downtime: float) -> Call:
    traits = settings.traits_of(call.call.name)
    if call.result:
        return call
    if call.phase == "running":
        if traits and traits.host and call.traits.host:
            return replace(call, traits=traits, since=call.since + downtime)
        if traits and traits.idempotent:
            return replace(call, traits=traits, since=time)
        result = calls.result_for(call.call, "unknown", calls.CUT_OFF)
    elif traits:
        return replace(call, traits=traits)
    else:
        result = calls.result_for(call.call, "cancelled", calls.NEVER_STARTED)
    return replace(call, phase="refused", result=result, asks=())
