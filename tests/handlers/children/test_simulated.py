"""Simulation reaches through both kinds of child: faults land in the parent and in the child."""

from reactor import Agent, RunContext
from reactor.testing import ScriptedModel, simulate, sweep
from reactor_handlers.children import as_execute, as_tool
from reactor_handlers.hooks import permissions
from tests.handlers.children.test_as_execute import around

CLERK = {
    "script": [
        {"model": "", "calls": [{"tool": "pay", "takes": 5}], "usage": {"input_tokens": 10}},
        {"model": "Paid."},
    ]
}
DELEGATION = {
    "script": [
        {"user": "Pay the bill."},
        {"model": "", "calls": [{"tool": "clerk", "arguments": {"task": "Pay."}}]},
        {"model": "It is paid."},
    ],
    "children": {"clerk": CLERK},
}


async def pay(ctx: RunContext) -> str:
    ctx.deps.append("paid")
    return "ok"


def clerk(*hooks):
    return Agent(ScriptedModel(), tools=[pay], name="clerk", hooks=hooks)


def boss():
    return Agent(ScriptedModel(), tools=[as_tool(clerk(permissions()), "Pays.")])


def job(deps):
    return around(as_execute(clerk(), "Pay.", "done", deps=deps), timeout=60)


def paid_at_most_once(run):
    return len(run.deps) <= 1


def test_a_scripted_child_runs_and_asks_under_its_parent():
    run = simulate(DELEGATION, boss, deps=list).check()
    assert (run.messages[2].text, run.deps, run.results[0].usage.input_tokens) == ("Paid.", ["paid"], 10)


def test_no_fault_breaks_a_promise_in_an_agent_that_is_a_tool():
    assert sweep(DELEGATION, boss, deps=list, invariants=[paid_at_most_once], every=9).check().runs > 50


def test_no_fault_breaks_a_promise_in_an_agent_that_is_a_states_work():
    scenario = {"children": {"clerk": CLERK}, "expect": {"state": "over"}}
    assert simulate(scenario, job, deps=list).check().context == ["done", "Paid."]
    assert sweep(scenario, job, deps=list, invariants=[paid_at_most_once], every=9).check().runs > 20
