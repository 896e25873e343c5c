import asyncio
import dataclasses

import pytest

from reactor import Agent, BuildError, Event, Machine, Row, before, load
from reactor.testing import (
    Behaviour,
    Call,
    EventLine,
    Expect,
    Fault,
    ModelLine,
    Scenario,
    UserLine,
    explore,
    simulate,
    sweep,
)
from reactor_handlers.children import as_execute, as_tool

PAY = Scenario([EventLine("pay")], context={"receipt": None})


def order(charges, *, recovers=True):
    async def charge(t):
        await asyncio.sleep(1)
        charges.append(t.work.key)
        return Event("charged", "r1")

    table = (
        Machine.builder("order")
        .initial("new")
        .state("new")
        .state("paying", execute=charge, timeout=30)
        .state("paid", final=True, on_enter=lambda t: None)
        .on("new", "pay", "paying")
        .on("paying", "charged", "paid", update=lambda t: {"receipt": t.data})
        .on("paying", ("timeout", "interrupt"), "new")
    )
    return (table.on("paying", "failed", "new") if recovers else table).build()


def test_a_machine_runs_its_own_work():
    run = simulate(PAY, order, deps=list).check()
    assert (run.state, run.context, len(run.deps)) == ("paid", {"receipt": "r1"}, 1)
    assert load(run.journal, order([])).context == run.context


def test_a_states_work_can_be_scripted():
    scripted = PAY.replace(states={"paying": Behaviour(returns={"event": "charged", "data": "r2"})})
    run = simulate(scripted, order, deps=list).check()
    assert (run.context, run.deps) == ({"receipt": "r2"}, [])


def test_a_context_of_an_undeclared_type_replays():
    @dataclasses.dataclass(frozen=True)
    class Count:
        n: int

    table = Machine("a", [Row("a", "add", update=lambda t: Count(t.context.n + 1))])
    scenario = Scenario([EventLine("add")] * 2, context=Count(0))
    assert simulate(scenario, table).check().context == Count(2)
    sweep(scenario, table, faults=["crash", "fail"], invariants=[lambda run: run.context == Count(2)]).check()


def test_a_timer_keeps_its_deadline_through_a_crash():
    waiting = (
        Machine.builder()
        .initial("a")
        .state("a", timeout=30)
        .state("b", final=True)
        .on("a", "timeout", "b")
        .build()
    )
    run = simulate(Scenario(faults=[Fault("crash", 10, takes=10)]), waiting).check()
    assert (run.state, load(run.journal, waiting).snapshot.time) == ("b", 30)


def test_a_sound_machine_passes_the_sweep_and_the_search():
    @before
    async def audit(t):
        await asyncio.sleep(0.25)

    assert sweep(PAY, order, deps=list, hooks=[audit]).check().runs > 40
    explore(PAY, order, deps=list, hooks=[audit], runs=100).check()


def test_the_sweep_finds_a_state_with_no_row_for_a_crash():
    report = sweep(PAY, lambda charges: order(charges, recovers=False), deps=list, faults=["crash"])
    assert "cut off by a restart" in report.failures[0].problems[0].message


def test_work_that_hangs_with_no_timeout_is_a_deadlock():
    table = Machine("a", {("a", "done"): "b"})
    [problem] = simulate(Scenario(states={"a": Behaviour(hangs=True)}), table).problems
    assert problem.kind == "Deadlock" and "work a has hung" in problem.message


def test_until_stops_a_machine_that_runs_for_ever():
    table = Machine.builder().initial("a").state("a", timeout=1).on("a", "timeout", "a").build()
    assert len(simulate(Scenario(until=5.5, expect=Expect(state="a")), table).check().journal.records) == 6


def test_a_run_that_never_ends_is_reported(monkeypatch):
    monkeypatch.setattr("reactor.testing.simulation.simulator.MOST_TICKS", 300)
    table = Machine.builder().initial("a").state("a", timeout=1).on("a", "timeout", "a").build()
    assert [problem.kind for problem in simulate(Scenario(), table).problems] == ["Endless"]


def test_an_event_that_finds_no_row_is_a_problem():
    [problem] = simulate(Scenario([EventLine("charged")]), order, deps=list).problems
    assert "never sent" in problem.message
    with pytest.raises(BuildError, match="did you mean 'pay'"):
        simulate(Scenario([EventLine("pai")]), order, deps=list)


async def real_model(request):
    raise AssertionError("the real model was called")


def look(query: str) -> str:
    return f"found {query}"


RESEARCHER = Agent(real_model, name="researcher", tools=[look])
PARENT = Agent(real_model, tools=[as_tool(RESEARCHER, "Looks things up.")])


def researching(**call):
    return {
        "researcher": Scenario([ModelLine(calls=[Call("look", {"query": "a"}, **call)]), ModelLine("A.")])
    }


DELEGATING = Scenario(
    [UserLine("Find a."), ModelLine(calls=[Call("researcher", {"task": "a"})])], children=researching()
)


def test_a_child_follows_its_own_script_and_goes_on_after_a_crash():
    run = simulate(DELEGATING.with_faults(Fault("crash", 2.5)), PARENT).check()
    assert run.messages[2].text == "A."
    assert [span.note for span in run.timeline.spans if span.lane == "researcher/look"] == ["found a"]


def test_a_childs_approval_is_answered_as_its_script_says():
    run = simulate(DELEGATING.replace(children=researching(approval="deny")), PARENT).check()
    assert [span.status for span in run.timeline.spans if span.lane == "researcher/approval"] == ["denied"]


def test_the_sweep_reaches_inside_a_child():
    def child_never_hears_unknown(run):
        return not any(s.lane == "researcher/look" and s.status == "unknown" for s in run.timeline.spans)

    report = sweep(DELEGATING, PARENT, faults=["interrupt", "crash"], invariants=[child_never_hears_unknown])
    assert {problem.kind for run in report.failures for problem in run.problems} == {
        "child_never_hears_unknown"
    }
    assert "during look 1" in [run.scenario.faults[0].at for run in report.failures]


def test_the_sweep_reaches_a_child_that_is_a_states_work():
    table = (
        Machine.builder()
        .initial("working")
        .state("working", execute=as_execute(RESEARCHER, "a", "done"), idempotent=True, timeout=60)
        .state("over", final=True)
        .on("working", ("done", "failed", "timeout", "interrupt"), "over")
        .build()
    )
    scenario = Scenario(children=researching(), expect=Expect(within=2))
    assert sweep(scenario, table).check().runs > 100


def test_a_misspelt_child_is_named():
    children = DELEGATING.children | {"reseacher": Scenario()}
    [problem] = simulate(DELEGATING.replace(children=children), PARENT).problems
    assert "did you mean 'researcher'" in problem.message


def test_the_sweep_finds_an_update_that_raises_at_a_double_click():
    table = Machine("a", [Row("a", "take", update=lambda t: {"left": t.context["stock"] - 1})])
    report = sweep(Scenario([EventLine("take")], context={"stock": 1}), table, faults=["event"])
    assert not report
    assert "KeyError" in report.failures[0].problems[0].message


@pytest.mark.parametrize(
    "changes",
    [{"states": {"paying": Behaviour(returns="chargd")}}, {"faults": [Fault("event", 1, "chargd")]}],
)
def test_a_misspelt_event_is_refused_wherever_it_stands(changes):
    with pytest.raises(BuildError, match="did you mean 'charged'"):
        simulate(PAY.replace(**changes), order([]))


def test_a_state_is_drawn_for_as_long_as_the_run_lasts():
    run = simulate(PAY.replace(states={"paying": Behaviour(hangs=True)}, until=5), order([]))
    assert [span.end for span in run.timeline.spans if span.lane == "paying"] == [5]


def test_a_file_says_when_it_cannot_hold_a_contexts_type():
    @dataclasses.dataclass
    class Cart:
        items: int

    assert "read back as plain data" in PAY.replace(context=Cart(1)).to_yaml()
    assert "#" not in PAY.to_yaml()
