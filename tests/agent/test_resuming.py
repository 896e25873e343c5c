import anyio
import pytest

from reactor import Agent, Ask, Limits, MemoryJournal, before_tool, load, tool
from reactor.testing import ScriptedModel
from tests.agents import Crash, call, statuses, wait
from tests.backends import Stopwatch


async def crash_and_resume(agent, *, up, down, then=None):
    """The turn's result, and how long it took after the restart."""
    journal = MemoryJournal()
    with anyio.move_on_after(up):
        async with agent.session(journal=journal) as session:
            await (await session.send("Go")).result()
    await anyio.sleep(down)
    watch = Stopwatch()
    async with (then or agent).session(journal=journal) as session:
        result = await session.turn.result()
    assert load(journal).messages == result.messages
    return result, watch.elapsed


def calling(*calls, tools, hooks=(), **limits):
    return Agent(ScriptedModel(list(calls), "Done"), tools=tools, hooks=hooks, limits=Limits(**limits))


async def test_a_restarted_idempotent_tool_gets_its_full_timeout(clock):
    agent = calling(call("wait", seconds=99), tools=[tool(wait, idempotent=True)], tool_timeout=10)
    result, took = await crash_and_resume(agent, up=4, down=1000)
    assert (statuses(result.messages), took) == (["timeout"], 10)


async def test_a_host_calls_timeout_leaves_out_downtime(clock):
    async def ask_user() -> str: ...

    agent = calling(call("ask_user"), call("wait", seconds=3), tools=[ask_user, wait], tool_timeout=10)
    result, took = await crash_and_resume(agent, up=4, down=1000)
    assert (statuses(result.messages), took) == (["timeout", "ok"], 7)


async def test_an_approval_keeps_its_deadline(clock):
    ask = before_tool(lambda call: Ask())
    agent = calling(call("wait", seconds=1), tools=[wait], hooks=[ask], approval_timeout=30, turn_timeout=5)
    result, took = await crash_and_resume(agent, up=4, down=16)
    assert (result.outcome, statuses(result.messages), took) == ("done", ["denied"], 10)


async def test_the_turn_keeps_the_time_that_it_had_used(clock):
    tools = [tool(wait, idempotent=True)]
    agent = calling(call("wait", seconds=3), call("wait", seconds=99), tools=tools, turn_timeout=10)
    result, took = await crash_and_resume(agent, up=4, down=1000)
    assert (result.outcome, took) == ("timeout", 7)


async def test_calls_of_a_tool_that_is_gone_are_closed(clock):
    tools = [tool(wait, idempotent=True)]
    agent = calling(call("wait", seconds=9), call("wait", seconds=9), tools=tools, max_parallel_tools=1)
    result, _ = await crash_and_resume(agent, up=4, down=1, then=agent.replace(tools=[]))
    assert (result.outcome, statuses(result.messages)) == ("done", ["unknown", "cancelled"])


async def test_a_hook_added_since_the_crash_sees_the_calls_that_had_not_started(clock):
    agent = calling(call("wait", seconds=9), call("wait", seconds=9), tools=[wait], max_parallel_tools=1)
    stricter = agent.replace(hooks=[before_tool(lambda call: Ask())], limits=Limits(approval_timeout=1))
    result, _ = await crash_and_resume(agent, up=4, down=1, then=stricter)
    assert statuses(result.messages) == ["unknown", "denied"]


@pytest.mark.parametrize("down", [0, 1000])
async def test_a_response_is_not_delivered_twice(clock, down):
    spoken = []

    async def speak(text):
        spoken.append(text)
        await anyio.sleep(9)

    result, _ = await crash_and_resume(Agent(ScriptedModel("Hi"), respond=speak), up=4, down=down)
    assert (result.outcome, result.text, spoken) == ("failed", "Hi", ["Hi"])


async def test_an_approval_that_expired_in_the_downtime_cannot_be_given(clock):
    ask, journal = before_tool(lambda call: Ask()), MemoryJournal()
    agent = calling(call("wait", "c", seconds=1), tools=[wait], hooks=[ask], approval_timeout=60)
    async with agent.session(journal=journal) as session:
        await session.send("Go")
    await anyio.sleep(3600)
    async with agent.session(journal=journal) as session:
        with pytest.raises(LookupError):
            await session.approve("c")
    assert statuses(session.messages) == ["denied"]


async def test_a_stop_just_before_the_block_fails_is_not_undone_by_the_resume(clock):
    agent, journal = calling(call("wait", seconds=9), tools=[wait]), MemoryJournal()
    with pytest.raises(Crash):
        async with agent.session(journal=journal) as session:
            await session.send("Go")
            await anyio.sleep(1)
            session.interrupt()
            raise Crash
    assert [result.outcome for result in load(journal).results] == ["interrupted"]


async def test_a_call_that_was_in_its_hooks_meets_them_again_and_runs(clock):
    agent = calling(call("wait", seconds=1), tools=[wait], hooks=[before_tool(lambda _: anyio.sleep(9))])
    result, took = await crash_and_resume(agent, up=4, down=1)
    assert (statuses(result.messages), took) == (["ok"], 10)


async def test_a_running_call_whose_tool_has_become_the_hosts_is_not_handed_out_again(clock):
    async def for_the_host(seconds: int) -> str: ...

    agent = calling(call("wait", seconds=9), tools=[wait])
    result, _ = await crash_and_resume(
        agent, up=4, down=1, then=agent.replace(tools=[tool(for_the_host, name="wait")])
    )
    assert statuses(result.messages) == ["unknown"]


async def test_a_model_step_that_is_asked_again_gets_its_full_timeout(clock):
    agent = Agent(ScriptedModel("Hi", delay=8, repeat=True), limits=Limits(model_timeout=10, model_retries=0))
    result, took = await crash_and_resume(agent, up=4, down=1000)
    assert (result.outcome, took) == ("done", 8)


@pytest.mark.parametrize("at_once", [1, 2])
async def test_running_and_waiting_calls_take_on_todays_timeout(at_once, clock):
    calls, tools = [call("wait", seconds=9)] * 2, [tool(wait, idempotent=True)]
    agent = calling(*calls, tools=tools, max_parallel_tools=at_once)
    stricter = agent.replace(tools=[tool(wait, idempotent=True, timeout=2)])
    result, _ = await crash_and_resume(agent, up=4, down=1, then=stricter)
    assert statuses(result.messages) == ["timeout", "timeout"]


async def test_reopening_an_idle_session_writes_nothing():
    agent, journal = Agent(ScriptedModel("Hi")), MemoryJournal()
    await agent.run("Go", journal=journal)
    written = list(journal.records)
    async with agent.session(journal=journal):
        pass
    assert journal.records == written
