"""The five rows that every agent's turn is built on."""

from typing import Any

from reactor.errors import EventDeclined
from reactor.machine.table import Machine

IDLE = "IDLE"
THINKING = "THINKING"
TOOL_CALL = "TOOL_CALL"
RESPONDING = "RESPONDING"

FIVE_ROWS: Machine[Any] = Machine(
    name="five-rows",
    initial=IDLE,
    transitions={
        (IDLE, "user_message"): THINKING,
        (THINKING, "tool_needed"): TOOL_CALL,
        (THINKING, "ready_to_respond"): RESPONDING,
        (TOOL_CALL, "tool_result"): THINKING,
        (RESPONDING, "response_sent"): IDLE,
    },
)


def run_state_machine(events: list[str]) -> str:
    """Run events through the five rows, starting in IDLE.

    Args:
        events: The names of the events, in order.

    Returns:
        The last state, or "INVALID" as soon as an event has no row in the current state.
    """
    try:
        return FIVE_ROWS.run(events)
    except EventDeclined:
        return "INVALID"
