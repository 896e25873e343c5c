import enum
import itertools

import pytest

from reactor import Event, EventDeclined, Machine, run_state_machine

ROWS = {
    ("IDLE", "user_message"): "THINKING",
    ("THINKING", "tool_needed"): "TOOL_CALL",
    ("THINKING", "ready_to_respond"): "RESPONDING",
    ("TOOL_CALL", "tool_result"): "THINKING",
    ("RESPONDING", "response_sent"): "IDLE",
}
door = Machine(initial="closed", transitions={("closed", "open"): "ajar", ("ajar", "close"): "closed"})


def test_run_state_machine_knows_exactly_the_five_rows():
    names = [event for _, event in ROWS] + ["interrupt"]
    for length in range(6):
        for events in itertools.product(names, repeat=length):
            state = "IDLE"
            for event in events:
                state = ROWS.get((state, event), "INVALID")
            assert run_state_machine(list(events)) == state


def test_run_state_machine_stops_reading_at_the_first_miss():
    events = iter(["tool_needed", "user_message"])
    assert run_state_machine(events) == "INVALID"
    assert list(events) == ["user_message"]


@pytest.mark.parametrize("event", ["USER_MESSAGE", " user_message", "", None, 3, ["user_message"]])
def test_run_state_machine_is_exact(event):
    assert run_state_machine([event]) == "INVALID"


def test_a_declined_event_says_where_and_what_was_expected():
    with pytest.raises(EventDeclined) as caught:
        door.run(["open", "open"])
    error = caught.value
    assert (error.state, error.event, error.index, error.expected) == ("ajar", "open", 1, ("close",))
    assert str(error) == "event 1: 'open' is not valid in ajar (expected: close)"


def test_one_string_is_not_taken_for_a_list_of_letters():
    with pytest.raises(TypeError, match=r"\['open'\]"):
        door.run("open")


def test_states_and_events_may_be_enum_members():
    Door = enum.StrEnum("Door", "closed ajar open")
    assert Machine(Door.closed, {(Door.closed, Door.open): Door.ajar}).run(["open"]) is Door.ajar


def test_a_machine_cannot_be_changed():
    with pytest.raises(AttributeError):
        door.initial = "ajar"
    with pytest.raises(TypeError):
        door.states["new"] = None


def test_run_applies_guards_and_updates_but_no_effects():
    effects = []
    counter = (
        Machine.builder()
        .initial("low")
        .state("low")
        .state("high", final=True, on_enter=effects.append)
        .on("low", "add", "high", guard=lambda t: t.context + t.data >= 5)
        .on("low", "add", update=lambda t: t.context + t.data)
        .build()
    )
    assert counter.run([Event("add", 3)], context=0) == "low"
    assert counter.run([Event("add", 3), Event("add", 3)], context=0) == "high"
    assert effects == []


def test_a_parents_rows_cover_its_children_whose_own_come_first():
    nested = (
        Machine.builder()
        .initial("on")
        .state("on")
        .state("a", parent="on")
        .state("b", parent="on")
        .state("off", final=True)
        .on("a", "next", "b")
        .on("on", "next", "off")
        .build()
    )
    assert [nested.run(["next"] * n) for n in range(3)] == ["a", "b", "off"]
