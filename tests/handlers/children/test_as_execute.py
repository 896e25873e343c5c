import dataclasses

import anyio
import pytest

from reactor import (
    Agent,
    BuildError,
    Event,
    Limits,
    Machine,
    MemoryJournal,
    Reactor,
    Reply,
    RunContext,
    TurnError,
    Usage,
    load,
)
from reactor.testing import ScriptedModel
from reactor_handlers.children import Approvals, as_execute
from reactor_handlers.hooks import permissions
from tests.handlers.children.test_as_tool import clerk, one_round


def around(execute, timeout=None, data=object):
    builder = (
        Machine.builder("job")
        .initial("working")
        .state("working", execute=execute, idempotent=True, timeout=timeout)
        .state("over", final=True)
        .on("working", "again", "working")
        .on("working", ("done", "failed", "interrupt", "timeout"), "over", update=lambda t: [t.event, t.data])
    )
    return (builder if data is object else builder.event("done", data=data)).build()


async def finish(machine, **options):
    async with Reactor(machine, **options) as run:
        await run.wait_for()
    return run.context


@dataclasses.dataclass
class Review:
    good: bool


async def test_the_typed_answer_chooses_the_event_and_each_entry_is_a_new_conversation():
    model, journal = ScriptedModel('{"good": false}', '{"good": true}'), MemoryJournal()
    review = as_execute(
        Agent(model, output=Review),
        lambda t: f"entered by {t.event}",
        lambda result: "done" if result.output.good else "again",
    )
    machine = around(review, data=Review)
    assert await finish(machine, journal=journal) == ["done", Review(True)] == load(journal, machine).context
    assert [[m.text for m in each.messages] for each in model.requests] == [
        ["entered by start"],
        ["entered by again"],
    ]


async def test_an_event_can_carry_the_usage_up():
    agent = Agent(ScriptedModel(Reply("ok", usage=Usage(3))))
    execute = as_execute(agent, "go", lambda result: Event("done", result.usage))
    assert await finish(around(execute, data=Usage), journal=MemoryJournal()) == ["done", Usage(3)]


async def test_a_turn_that_is_not_done_yields_failed(clock):
    execute = as_execute(clerk(limits=Limits(max_steps=1)), "go", "done", deps=[])
    assert await finish(around(execute)) == ["failed", str(TurnError("max_steps", "reached max_steps=1"))]


async def test_a_choice_of_no_event_yields_failed_rather_than_a_machine_that_waits_for_ever():
    event, why = await finish(around(as_execute(Agent(ScriptedModel("ok")), "go", lambda result: None)))
    assert event == "failed" and "not None" in why


@pytest.mark.parametrize("event", ["interrupt", "timeout"])
async def test_leaving_the_state_stops_the_child_and_its_usage_is_told(clock, event):
    log, spent, journal = [], [], MemoryJournal()
    execute = as_execute(clerk(), "go", "done", deps=log, on_usage=spent.append)
    async with Reactor(around(execute, timeout=5), journal=journal) as run:
        if event == "interrupt":
            await anyio.sleep(1)
            run.interrupt()
        await run.wait_for()
    assert (run.context[0], log, spent) == (event, ["started", "ended"], [Usage(10)])
    assert load(journal.child("working:0")).results[0].outcome == "interrupted"


async def test_the_states_timeout_is_the_childs_deadline(clock):
    async def left(ctx: RunContext) -> int:
        return round(ctx.deadline - anyio.current_time())

    execute = as_execute(Agent(one_round("left", delay=5), tools=[left]), "go", "done")
    assert await finish(around(execute, timeout=30)) == ["done", "25"]


async def test_after_a_restart_the_child_goes_on_where_it_was(clock, tmp_path):
    log, journal = [], tmp_path / "job.jsonl"
    with anyio.move_on_after(17):
        await finish(around(as_execute(clerk(delay=5), "go", "done", deps=log)), journal=journal)
    child = clerk()
    assert await finish(around(as_execute(child, "go", "done", deps=log)), journal=journal) == [
        "done",
        "paid",
    ]
    assert log == ["started", "ended"] and len(child.model.requests) == 1


async def test_an_approval_is_listed_again_under_the_same_id_after_a_restart(clock):
    approvals, journal, log = Approvals(), MemoryJournal(), []
    machine = around(as_execute(clerk(hooks=[permissions()]), "go", "done", deps=log, approver=approvals))
    async with Reactor(machine, journal=journal, id="job-1"):
        first = await approvals.next()
    assert (first.id, first.call.name, approvals.waiting, log) == ("job-1/working:0/pay", "pay", [], [])
    async with Reactor(machine, journal=journal) as run:
        assert await approvals.next() == first
        await approvals.approve(first.id)
        with pytest.raises(LookupError):
            await approvals.deny(first.id)
        await run.wait_for()
    assert run.context == ["done", "paid"]


async def test_two_runs_of_one_machine_are_answered_apart(clock):
    approvals = Approvals()
    machine = around(as_execute(clerk(hooks=[permissions()]), "go", "done", deps=[], approver=approvals))
    async with Reactor(machine, id="a") as a, Reactor(machine, id="b") as b:
        await anyio.sleep(1)
        await approvals.deny("a/working:0/pay", "no")
        await approvals.approve("b/working:0/pay")
        await b.wait_for()
    assert (a.context, b.context) == (["done", "no"], ["done", "paid"])


@pytest.mark.parametrize(
    ("approver", "said"), [(None, "nobody can give it"), (lambda approval: True, "paid")]
)
async def test_a_function_may_answer_and_with_no_approver_the_call_is_denied(clock, approver, said):
    execute = as_execute(clerk(hooks=[permissions()]), "go", "done", deps=[], approver=approver)
    assert said in (await finish(around(execute)))[1]


@pytest.mark.parametrize("arguments", [(print, "go", "done"), (Agent(print), None, "done")])
def test_a_malformed_child_is_refused(arguments):
    with pytest.raises(BuildError):
        as_execute(*arguments)
