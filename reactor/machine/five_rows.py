"""The five rows that every agent's turn is built on."""

from typing import Any

from reactor.errors import EventDeclined
from reactor.machine.table import Machine

IDLE, THINKING, TOOL_CALL, RESPONDING = "IDLE", "THINKING", "TOOL_CALL", "RESPONDING"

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
    """The state that these events lead to from IDLE, or 'INVALID' at the first that has no row."""
    try:
        return FIVE_ROWS.run(events)
    except EventDeclined:
        return "INVALID"
