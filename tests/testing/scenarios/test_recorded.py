import pytest

from reactor import BuildError, Machine, Reply, ToolCall, ToolResult, UserMessage
from reactor.testing import Behaviour, EventLine, Fault, Scenario, simulate
from tests.testing.three_rounds import PARALLEL, PLAIN


def story(run):
    return [(m.role, m.text, m.status) for m in run.messages], [result.outcome for result in run.results]


def test_a_conversation_is_played_again_with_its_repeated_ids():
    messages = [
        UserMessage("Two things."),
        *(Reply("", (ToolCall("c", "get", {"n": 1}),)), ToolResult("c", "one")),
        *(Reply("", (ToolCall("c", "get", {"n": 2}),)), ToolResult("c", "no such thing", "error")),
        Reply("Only one."),
        UserMessage("Thanks."),
        Reply("Any time."),
    ]
    run = simulate(Scenario.from_messages(messages)).check()
    assert story(run) == ([(m.role, m.text, m.status) for m in messages], ["done", "done"])


def test_a_turn_longer_than_the_default_limit_is_played_whole():
    rounds = [m for n in range(60) for m in (Reply("", (ToolCall(f"c{n}", "t"),)), ToolResult(f"c{n}", "ok"))]
    assert story(simulate(Scenario.from_messages([*rounds, Reply("End.")])))[1] == ["done"]


def test_an_empty_conversation_is_refused():
    with pytest.raises(BuildError, match="empty"):
        Scenario.from_messages([])


@pytest.mark.parametrize("scenario", [PLAIN, PARALLEL], ids=["plain", "parallel"])
@pytest.mark.parametrize(
    "fault",
    [
        Fault("interrupt", 0.75),
        Fault("interrupt", 1.5),
        Fault("interrupt", "after tool 1"),
        Fault("message", 1.5),
        Fault("message", 1.5, when_busy="steer"),
        Fault("message", 1.5, when_busy="interrupt"),
        Fault("news", 1.5),
        Fault("hang", "before tool 1"),
        Fault("hang", "during model 1, wait 1"),
        Fault("fail", "during model 2"),
        Fault("crash", 0.5, takes=30),
        Fault("crash", 1.5, takes=30),
    ],
    ids=str,
)
def test_a_journal_gives_the_same_incident_at_the_same_times(scenario, fault):
    incident = simulate(scenario.with_faults(fault))
    again = simulate(Scenario.from_journal(incident.journal)).check()
    assert story(again) == story(incident)
    assert again.context.time == pytest.approx(incident.context.time, abs=0.01)


def test_a_plain_machines_journal_gives_its_events_at_their_times():
    table = Machine("new", {("new", "pay"): "paying", ("paying", "charged"): "paid"})
    work = {"paying": Behaviour(returns="charged")}
    incident = simulate(Scenario([EventLine("pay", {"cents": 3}, at=7)], states=work), table)
    again = simulate(Scenario.from_journal(incident.journal).replace(states=work), table)
    assert again.journal.records == incident.journal.records
