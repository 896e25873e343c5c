import anyio
import pytest

from reactor import (
    Agent,
    Limits,
    MemoryJournal,
    Reply,
    Usage,
    after,
    after_model,
    after_tool,
    before,
    before_tool,
    load,
)
from reactor.testing import ScriptedModel
from tests.agents import call, records, statuses, streaming, talk, wait
from tests.backends import Stopwatch, on_each_backend


async def interrupted(agent, at=2, **options):
    journal, watch = MemoryJournal(), Stopwatch()
    async with agent.session(journal=journal) as session:
        turn = await session.send("Go")
        await anyio.sleep(at)
        session.interrupt("stop", **options)
        result = await turn.result()
        assert (result.outcome, result.error, session.state, watch.elapsed) == (
            "interrupted",
            "stop",
            "IDLE",
            at,
        )
    assert load(journal).messages == result.messages
    return result


@on_each_backend
async def test_finished_running_and_unstarted_calls_are_ok_unknown_and_cancelled():
    started = []

    async def work(seconds: int):
        started.append(seconds)
        await anyio.sleep(seconds)

    model = ScriptedModel([call("work", seconds=s) for s in (1, 99, 3)], "Done")
    result = await interrupted(Agent(model, tools=[work], limits=Limits(max_parallel_tools=1)))
    assert (statuses(result.messages), started) == (["ok", "unknown", "cancelled"], [1, 99])


@on_each_backend
async def test_a_tool_that_ignores_cancellation_and_returns_in_the_next_turn_is_in_no_message():
    async def stubborn():
        try:
            await anyio.sleep(99)
        except anyio.get_cancelled_exc_class():
            await anyio.sleep(2)
        return "late"

    journal, model = (
        MemoryJournal(),
        ScriptedModel(call("stubborn", "c"), call("wait", "c", seconds=4), "Done"),
    )
    async with Agent(model, tools=[stubborn, wait]).session(journal=journal) as session:
        await session.send("Go")
        await anyio.sleep(1)
        session.interrupt()
        await session.send("Again")
    assert [m.role for m in model.requests[1].messages] == ["user", "assistant", "tool", "user"]
    assert statuses(session.messages) == ["unknown", "ok"]
    assert "late" not in repr(session.messages)
    assert [record["token"] for record in records(journal) if record.get("kind") == "stale"] == ["tool:c"]


@on_each_backend
async def test_streamed_text_is_kept_and_later_text_is_not():
    async def model(request):
        try:
            await streaming("So far")(request)
        finally:
            request.stream(" too late")

    result = await interrupted(Agent(model))
    assert (result.text, result.messages[-1].partial) == ("So far", True)


@on_each_backend
async def test_an_interrupt_before_any_text_adds_no_empty_reply():
    assert talk((await interrupted(Agent(ScriptedModel("Hi", delay=9)))).messages) == ["user: Go"]


@pytest.mark.parametrize(
    ("delivered", "kept"), [(5, ["assistant: Hello"]), (0, []), (99, ["assistant: Hello you"])]
)
@pytest.mark.parametrize("responding", [False, True])
@on_each_backend
async def test_only_what_the_listener_heard_is_kept(delivered, kept, responding):
    async def speak(text):
        await anyio.sleep(len(text))

    agent = Agent(ScriptedModel("Hello you" if responding else streaming("Hello you")), respond=speak)
    assert talk((await interrupted(agent, delivered=delivered)).messages) == ["user: Go", *kept]


@on_each_backend
async def test_stop_with_two_messages_queued_restarts_nothing_and_loses_neither():
    model = ScriptedModel(streaming("So"))
    async with Agent(model).session() as session:
        turns = [await session.send(text) for text in "abc"]
        await anyio.sleep(1)
        session.interrupt()
        assert [(await turn.result()).outcome for turn in turns] == ["interrupted"] * 3
    assert (talk(session.messages), len(model.requests)) == (
        ["user: a", "assistant: So", "user: b", "user: c"],
        1,
    )


@pytest.mark.parametrize(
    ("which", "outcomes"), [(0, ["interrupted", "done", "done"]), (1, ["done", "interrupted", "done"])]
)
@on_each_backend
async def test_interrupting_one_turn_leaves_the_others(which, outcomes):
    async with Agent(ScriptedModel("Hi", delay=5, repeat=True)).session() as session:
        turns = [await session.send(text) for text in "abc"]
        turns[which].interrupt()
        assert [(await turn.result()).outcome for turn in turns] == outcomes
    assert [m.text for m in session.messages if m.role == "user"] == ["a", "b", "c"]


@on_each_backend
async def test_an_interrupt_while_idle_or_for_a_finished_turn_does_nothing():
    async with Agent(ScriptedModel("One", "Two", delay=1)).session() as session:
        session.interrupt()
        first = await session.send("1")
        await first.result()
        second = await session.send("2")
        first.interrupt()
        assert [(await turn.result()).outcome for turn in (first, second)] == ["done", "done"]


@pytest.mark.parametrize("hook", [before, after])
@on_each_backend
async def test_calls_do_not_start_once_an_interrupt_is_queued(hook):
    started = []

    async def pay():
        started.append(True)

    stop = hook(lambda t: session.interrupt(), event="tool_needed")
    async with Agent(ScriptedModel(call("pay")), tools=[pay], hooks=[stop]).session() as session:
        await session.send("Go")
    assert (started, statuses(session.messages)) == ([], ["cancelled"])


async def slow(_):
    await anyio.sleep(50)


@pytest.mark.parametrize(
    ("hook", "line", "kept"),
    [
        (before(slow, event="ready_to_respond"), "Answer", [("assistant", None)]),
        (after_model(slow), "Answer", [("assistant", None)]),
        (
            before(slow, event="tool_needed"),
            call("wait", seconds=1),
            [("assistant", None), ("tool", "cancelled")],
        ),
        (before_tool(slow), call("wait", seconds=1), [("assistant", None), ("tool", "cancelled")]),
        (after_tool(slow), call("wait", seconds=1), [("assistant", None), ("tool", "ok")]),
        (before(slow, event="tool_result"), call("wait", seconds=1), [("assistant", None), ("tool", "ok")]),
    ],
)
@on_each_backend
async def test_an_interrupt_cancels_a_waiting_hook_and_keeps_what_it_held_up(hook, line, kept):
    result = await interrupted(Agent(ScriptedModel(line), tools=[wait], hooks=[hook]))
    assert [(m.role, m.status) for m in result.messages[1:]] == kept
    assert not result.messages[1].partial


@on_each_backend
async def test_a_call_does_not_start_while_the_interrupt_waits_on_a_hook_of_its_own():
    started = []

    async def pay():
        started.append(True)

    @after(event="tool_needed")
    async def stop_and_linger(t):
        session.interrupt()
        await anyio.sleep(1)

    hooks = [stop_and_linger, before(slow, event="interrupt")]
    async with Agent(ScriptedModel(call("pay")), tools=[pay], hooks=hooks).session() as session:
        await session.send("Go")
    assert (started, statuses(session.messages)) == ([], ["cancelled"])


@pytest.mark.parametrize("delivered", [0, 2])
@pytest.mark.parametrize("responding", [False, True])
async def test_a_reply_that_was_cut_still_costs_what_it_cost(delivered, responding, clock):
    model = ScriptedModel(Reply("Hello", usage=Usage(1, 2, 3, 4, 5), model="m"))
    agent = Agent(model, respond=slow) if responding else Agent(model, hooks=[after_model(slow)])
    result = await interrupted(agent, delivered=delivered)
    assert result.usage == Usage(1, 2, 3, 4, 5)
    assert result.messages[1:] == [Reply("He", usage=result.usage, model="m", partial=True)][:delivered]


async def test_interrupting_a_turn_ends_its_steering_too_but_not_the_queue(clock):
    async with Agent(ScriptedModel("Hi", delay=5, repeat=True)).session() as session:
        turns = [await session.send("Go", when_busy=mode) for mode in ("queue", "queue", "steer")]
        turns[0].interrupt("stop")
        assert [(await turn.result()).error for turn in turns] == ["stop", None, "stop"]


async def test_between_turns_a_message_interrupts_only_the_next_and_a_turn_only_itself(clock):
    agent = Agent(ScriptedModel("Hi", repeat=True), hooks=[before(slow, event="user_message")])
    async with agent.session() as session:
        turns = [await session.send(text) for text in "abc"]
        turns[2].interrupt()
        turns.append(await session.send("d", when_busy="interrupt"))
        outcomes = [(await turn.result()).outcome for turn in turns]
    assert outcomes == ["interrupted", "done", "interrupted", "done"]


@pytest.mark.parametrize(("delivered", "kept"), [(1, Reply("T", partial=True)), (3, Reply("Two"))])
async def test_barging_in_on_a_later_turn_cuts_that_turns_reply(delivered, kept, clock):
    async with Agent(ScriptedModel("One", "Two"), respond=slow).session() as session:
        await (await session.send("a")).result()
        await session.send("b")
        await anyio.sleep(1)
        session.interrupt(delivered=delivered)
    assert session.messages[1:] == [Reply("One"), session.messages[2], kept]


async def test_messages_equal_only_a_list_of_the_same():
    messages = (await Agent(ScriptedModel("Hi")).run("Go")).messages
    assert messages == list(messages) and messages != list(messages)[:1]
