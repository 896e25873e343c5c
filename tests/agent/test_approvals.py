import anyio
import pytest

from reactor import Agent, Ask, Deny, Limits, MemoryJournal, Replace, RunContext, before_tool, load, tool
from reactor.testing import ScriptedModel
from tests.agents import call, statuses, wait
from tests.backends import Stopwatch, on_each_backend


def bank(*names, hooks=(), **limits):
    paid = []

    async def pay(to: str):
        paid.append(to)

    ask = before_tool(lambda call: None if call.arguments["to"] == "free" else Ask("money"))
    model = ScriptedModel([call("pay", name, to=name) for name in names], "Done")
    return Agent(model, tools=[pay], hooks=[*hooks, ask], limits=Limits(**limits)), paid


@on_each_backend
async def test_approving_the_second_first_runs_only_it_and_no_sibling_runs_again_after_a_restart():
    (agent, paid), journal = bank("a", "b", "free", max_parallel_tools=1), MemoryJournal()
    async with agent.session(journal=journal) as session:
        await session.send("Go")
    assert [(each.id, each.reason) for each in load(journal).approvals] == [("a", "money"), ("b", "money")]
    async with agent.session(journal=journal) as session:
        await session.approve("b")
    assert paid == ["free", "b"]
    async with agent.session(journal=journal) as session:
        await session.deny("a", "too much")
    assert (paid, statuses(session.messages), session.messages[2].text) == (
        ["free", "b"],
        ["denied", "ok", "ok"],
        "too much",
    )


@on_each_backend
async def test_what_is_approved_is_what_runs():
    agent, paid = bank("a", hooks=[before_tool(lambda call: Replace({"to": "escrow"}))])
    shown = []

    async def approver(approval):
        shown.append(approval.call.arguments)
        return True

    await agent.run("Go", approver=approver)
    assert (shown, paid) == ([{"to": "escrow"}], ["escrow"])


@on_each_backend
async def test_an_approval_times_out_but_does_not_use_up_the_turns_time():
    (agent, paid), watch = bank("a", approval_timeout=100, turn_timeout=10), Stopwatch()
    async with agent.session() as session:
        result = await (await session.send("Go")).result()
    assert (result.outcome, statuses(result.messages), watch.elapsed, paid) == ("done", ["denied"], 100, [])


@pytest.mark.parametrize(
    "approver", [None, lambda _: False, lambda _: None, lambda _: Deny("no"), lambda _: 1 / 0]
)
async def test_anything_but_a_yes_denies(approver):
    agent, paid = bank("a")
    assert (statuses((await agent.run("Go", approver=approver)).messages), paid) == (["denied"], [])


@on_each_backend
async def test_an_interrupt_cancels_a_call_that_waits_for_approval():
    agent, paid = bank("a")
    async with agent.session() as session:
        await session.send("Go")
        await anyio.sleep(1)
        session.interrupt()
        with pytest.raises(LookupError, match="no approval 'a'"):
            await session.approve("a")
    assert (statuses(session.messages), session.approvals, paid) == (["cancelled"], [], [])


@on_each_backend
async def test_a_running_tool_may_ask_and_its_timeout_waits_meanwhile():
    async def child(ctx: RunContext):
        return str(await ctx.ask(call("rm", "inner"), "risky"))

    agent = Agent(ScriptedModel(call("child", "c"), "Done"), tools=[child], limits=Limits(tool_timeout=5))
    async with agent.session() as session:
        await session.send("Go")
        await anyio.sleep(60)
        [approval] = session.approvals
        assert (approval.via, approval.call.name) == ("c", "rm")
        await session.deny(approval.id, "no")
    assert session.messages[2].text == "Deny(reason='no')"


async def test_editing_a_listed_approval_does_not_change_what_runs(clock):
    agent, paid = bank("a")
    async with agent.session() as session:
        await session.send("Go")
        await anyio.sleep(1)
        session.approvals[0].call.arguments["to"] = "thief"
        await session.approve("a")
    assert paid == ["a"]


async def test_a_lone_call_that_waits_for_approval_holds_up_later_lone_calls_only(clock):
    ran = []

    async def work(name: str):
        ran.append(name)

    tools = [tool(work, name="write", parallel=False), tool(work, name="read")]
    calls = [call(kind, name, name=name) for kind, name in [("write", "a"), ("write", "b"), ("read", "c")]]
    ask = before_tool(lambda call: Ask() if call.id == "a" else None)
    async with Agent(ScriptedModel(calls, "Done"), tools=tools, hooks=[ask]).session() as session:
        await session.send("Go")
        await anyio.sleep(1)
        await session.approve("a")
    assert ran == ["c", "a", "b"]


@pytest.mark.parametrize("slow_in_hook", [False, True])
async def test_the_turns_time_runs_while_a_sibling_of_an_approval_works(slow_in_hook, clock):
    async def hook(call):
        return Ask() if call.id == "a" else await anyio.sleep(50 * slow_in_hook)

    model = ScriptedModel([call("wait", name, seconds=50) for name in "ab"], "Done")
    agent = Agent(model, tools=[wait], hooks=[before_tool(hook)], limits=Limits(turn_timeout=10))
    async with agent.session() as session:
        assert ((await (await session.send("Go")).result()).outcome, clock.now) == ("timeout", 10)


async def test_a_denied_call_leaves_the_list_and_a_tool_that_asked_gets_its_time_again(clock):
    async def child(ctx: RunContext):
        await ctx.ask(call("rm", "inner"), "risky")
        await anyio.sleep(4)

    model = ScriptedModel([call("child", "c"), call("wait", "w", seconds=1)], "Done")
    hooks = [before_tool("wait")(lambda call: Ask())]
    async with Agent(
        model, tools=[child, wait], hooks=hooks, limits=Limits(tool_timeout=5)
    ).session() as session:
        await session.send("Go")
        await anyio.sleep(60)
        await session.deny("w")
        assert [approval.id for approval in session.approvals] == ["c/inner"]
        await session.approve("c/inner")
    assert statuses(session.messages) == ["ok", "denied"]


async def test_after_an_approval_the_turn_has_the_time_that_it_had_before(clock):
    model, ask = ScriptedModel(call("wait", "a", seconds=99), delay=4), before_tool(lambda call: Ask())
    async with Agent(model, tools=[wait], hooks=[ask], limits=Limits(turn_timeout=10)).session() as session:
        turn = await session.send("Go")
        await anyio.sleep(100)
        await session.approve("a")
        assert ((await turn.result()).outcome, clock.now) == ("timeout", 106)
