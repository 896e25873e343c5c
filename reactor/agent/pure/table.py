"""The turn table: every transition that an agent can make.

Rows are tried in order, a state's own before its parent's. One with no target stays put. After any row:

- Leaving TOOL_CALL gives every open call a result, in call order. In it, calls that are free to, start.
- Reaching IDLE ends the turn, with outcome `done` unless the row set another.
- In THINKING, a limit or a steering message is due before the model is asked.
- In IDLE, the next accepted message is due.
"""

from reactor.agent.pure import calls, endings, inbox, turns
from reactor.agent.pure.conversation import Conversation
from reactor.agent.pure.events import (
    Answer,
    Approval,
    Denial,
    Incoming,
    InitialContext,
    Settings,
    Stop,
    Summary,
)
from reactor.agent.pure.inbox import MESSAGES
from reactor.agent.pure.messages import Reply, ToolCall, ToolResult, UserMessage
from reactor.agent.pure.planning import COMPACTING, TurnMachine, resume
from reactor.machine.builder import Builder
from reactor.machine.five_rows import IDLE, RESPONDING, THINKING, TOOL_CALL

BUSY = "BUSY"
ANYWHERE = (IDLE, BUSY, COMPACTING)
MODEL_TROUBLE = ("model_failed", "model_timeout", "stall_timeout")
ANSWERS = ("approved", "refused", "approval_timeout")

# fmt: off
TURN_TABLE = (
    Builder[Conversation]("agent", InitialContext, TurnMachine).initial(IDLE)
    .state(IDLE).state(BUSY).state(COMPACTING)
    .state(THINKING, parent=BUSY).state(TOOL_CALL, parent=BUSY).state(RESPONDING, parent=BUSY)

    # A turn: the five rows, and the further results of a batch.
    .on(IDLE, MESSAGES, THINKING, guard=inbox.starts_turn, update=inbox.begin_turn)
    .on(THINKING, "tool_needed", TOOL_CALL, update=calls.open_calls)
    .on(TOOL_CALL, "tool_result", guard=calls.others_pending, update=calls.record_result)
    .on(TOOL_CALL, "tool_result", THINKING, update=calls.record_result)
    .on(THINKING, "ready_to_respond", RESPONDING, update=turns.record_reply)
    .on(RESPONDING, "response_sent", THINKING, guard=inbox.steering_waits)
    .on(RESPONDING, "response_sent", IDLE)

    # Messages are accepted at any time, and enter between turns or between steps.
    .on(ANYWHERE, "message_accepted", guard=inbox.can_accept, update=inbox.accept)
    .on((IDLE, THINKING), MESSAGES, update=inbox.take_in)

    # One call of a batch.
    .on(TOOL_CALL, "tool_started", update=calls.start_call)
    .on(TOOL_CALL, "tool_timeout", update=calls.time_out_call)
    .on(TOOL_CALL, "approval_needed", update=calls.ask)
    .on(TOOL_CALL, ANSWERS, guard=calls.is_asked, update=calls.answer)

    # A hook said no.
    .on(THINKING, "denied", TOOL_CALL, guard=turns.denies_tool_calls, update=calls.deny_calls)
    .on(THINKING, "denied", guard=turns.denies_answer, update=turns.add_feedback)
    .on((IDLE, THINKING), "denied", update=inbox.deny_message)

    # The model failed or went quiet.
    .on(THINKING, MODEL_TROUBLE, guard=turns.can_retry, update=turns.back_off)
    .on(THINKING, MODEL_TROUBLE, IDLE, update=endings.end_turn)
    .on(THINKING, "retry", update=turns.ask_again)

    # Backstops.
    .on(THINKING, ("max_steps", "budget"), IDLE, update=endings.end_turn)
    .on(BUSY, ("turn_timeout", "aborted", "failed"), IDLE, update=endings.end_turn)
    .on(IDLE, ("aborted", "failed"), guard=endings.concerns_message, update=endings.end_turn)

    # Interrupts: of what is under way, of turns that have not begun, or by a message when there is neither.
    .on((BUSY, COMPACTING), "interrupt", IDLE, guard=endings.stops_current, update=endings.interrupt)
    .on((BUSY, COMPACTING), "interrupt", guard=endings.stops_queued, update=endings.interrupt)
    .on(IDLE, "interrupt", IDLE, guard=endings.stops_queued, update=endings.interrupt)
    .on(IDLE, "interrupt", guard=endings.brings_message, update=endings.interrupt)

    # Compaction: before a model step, or on request between turns.
    .on(THINKING, "compacted", update=turns.compact)
    .on(IDLE, "compact", COMPACTING, update=turns.begin_compacting)
    .on(COMPACTING, "compacted", IDLE, update=turns.compact)
    .on(COMPACTING, ("model_timeout", "aborted", "failed"), IDLE)

    # A journal is reopened.
    .on(ANYWHERE, "resumed", update=resume)

    .event("message_accepted", data=Incoming).event(MESSAGES, data=UserMessage)
    .event(("tool_needed", "ready_to_respond"), data=Reply).event("tool_result", data=ToolResult)
    .event("tool_started", data=ToolCall).event("tool_timeout", data=str)
    .event("approval_needed", data=Approval).event(ANSWERS, data=Answer).event("denied", data=Denial)
    .event(tuple(endings.OUTCOMES), data=Stop).event("compacted", data=Summary)
    .event("resumed", data=Settings)
    .build()
)
# fmt: on
