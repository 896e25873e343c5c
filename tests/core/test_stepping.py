import pytest

from reactor import BuildError, Event, Limits, Machine
from reactor.core import begin, step

machine = (
    Machine.builder()
    .initial("new")
    .state("new")
    .state("paying", execute=lambda t: None, timeout=30)
    .on("new", "pay", "paying", update=lambda t: t.context + 1)
    .on("paying", ("timeout", "charged"), "new")
    .build()
)


def test_a_step_returns_its_effects_as_data_and_leaves_the_old_snapshot_alone():
    before = begin(machine, 0, 100).snapshot
    taken = step(machine, before, Event("pay"), 110)
    assert (before.state, before.context, before.plan.jobs) == ("new", 0, {})
    assert (taken.snapshot.context, taken.start) == (1, ("paying:1",))
    assert [timer.deadline for timer in taken.snapshot.plan.timers.values()] == [140]


def test_an_event_from_an_earlier_visit_to_the_state_is_stale():
    snapshot = begin(machine, 0, 0).snapshot
    for name in ("pay", "timeout", "pay"):
        snapshot = step(machine, snapshot, Event(name), 0).snapshot
    taken = step(machine, snapshot, Event("charged", token="paying:1"), 0)
    assert (taken.kind, taken.snapshot.state, taken.snapshot.plan) == ("stale", "paying", snapshot.plan)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"max_step": 3}, "did you mean 'max_steps'"),
        ({"max_steps": 0}, "above 0"),
        ({"max_steps": 2.5}, "whole number"),
        ({"max_steps": True}, "whole number"),
        ({"tool_timeout": "5s"}, "number of seconds"),
        ({"tool_timeout": float("nan")}, "number of seconds"),
    ],
)
def test_a_wrong_limit_is_refused(wrong, words):
    with pytest.raises(BuildError, match=words):
        Limits(**wrong)


def test_work_that_returns_an_event_is_over_even_if_the_row_stays_put():
    poller = Machine.builder().initial("on").state("on", execute=lambda t: "seen").on("on", "seen").build()
    assert (
        step(poller, begin(poller, None, 0).snapshot, Event("seen", token="on:0"), 0).snapshot.plan.jobs == {}
    )
