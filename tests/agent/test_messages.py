import contextvars

import anyio
import pytest

from reactor import Agent, BuildError, Busy, DataError, Deny, Limits, MemoryJournal, before
from reactor.testing import ScriptedModel
from tests.agents import call, statuses, streaming, talk, wait
from tests.backends import Stopwatch, on_each_backend


def working(*then, **options):
    return Agent(
        ScriptedModel([call("wait", seconds=2), call("wait", seconds=3)], *then), tools=[wait], **options
    )


@on_each_backend
async def test_steering_joins_the_turn_after_the_whole_batch_and_ahead_of_queued_turns():
    async with working("One", "Two").session() as session:
        first = await session.send("Go")
        await anyio.sleep(1)
        await session.send("queued")
        steering = await session.send("steer", when_busy="steer")
        assert [message.text for message in session.queued] == ["steer", "queued"]
        assert await steering.result() == await first.result()
    assert talk(session.messages)[3:] == [
        "tool: waited 3",
        "user: steer",
        "assistant: One",
        "user: queued",
        "assistant: Two",
    ]


@pytest.mark.parametrize(("max_steps", "steps"), [(2, 2), (1, 1)])
@on_each_backend
async def test_steering_during_the_last_step_is_still_answered(max_steps, steps):
    async with Agent(
        ScriptedModel("One", "Two", delay=2), limits=Limits(max_steps=max_steps)
    ).session() as session:
        first = await session.send("Go")
        await anyio.sleep(1)
        result = await (await session.send("And?", when_busy="steer")).result()
        assert (result.text, result.steps, (await first.result()).outcome) == ("Two", steps, "done")


@on_each_backend
async def test_a_message_may_interrupt_and_start_its_own_turn():
    async with working("Sure").session() as session:
        first = await session.send("Go")
        await anyio.sleep(2.5)
        second = await session.send("No, this", when_busy="interrupt")
        assert [(await turn.result()).outcome for turn in (first, second)] == ["interrupted", "done"]
    assert statuses(session.messages) == ["ok", "unknown"]


@pytest.mark.parametrize("when_busy", ["queue", "steer", "interrupt", "reject"])
async def test_every_policy_starts_a_turn_when_idle_and_knows_a_repeated_id(when_busy, clock):
    journal, agent = MemoryJournal(), Agent(ScriptedModel("Hi", delay=1))
    async with agent.session(journal=journal) as session:
        turn = await session.send("Go", when_busy=when_busy, id="m1")
        assert await session.send("Go", when_busy=when_busy, id="m1") is turn is session.turn
    async with agent.session(journal=journal) as session:
        assert (await (await session.send("Go", when_busy=when_busy, id="m1")).result()).text == "Hi"
    assert len(session.messages) == 2


@on_each_backend
async def test_reject_raises_busy_and_keeps_nothing():
    async with working("Done").session() as session:
        await session.send("Go")
        with pytest.raises(Busy):
            await session.send("Me too", when_busy="reject")
    assert "user: Me too" not in talk(session.messages)


@on_each_backend
async def test_news_reaches_the_next_step_marked_with_its_source():
    agent = working("Seen")
    async with agent.session() as session:
        await session.send("Go")
        await anyio.sleep(1)
        await session.notify("CI failed", source="ci")
    last = agent.model.requests[1].messages[-1]
    assert (last.text, last.source) == ("CI failed", "ci")


@on_each_backend
async def test_news_starts_a_turn_only_if_it_wakes():
    async with Agent(ScriptedModel("Seen")).session() as session:
        assert await session.notify("quiet", source="ci") is None
        await (await session.notify("loud", source="ci", wake=True)).result()
    assert talk(session.messages) == ["user: quiet", "user: loud", "assistant: Seen"]


@on_each_backend
async def test_messages_are_accepted_while_a_hook_waits():
    watch, verifier = Stopwatch(), before(lambda t: anyio.sleep(500), event="ready_to_respond", timeout=600)
    async with Agent(ScriptedModel("One", "Two"), hooks=[verifier]).session() as session:
        await session.send("1")
        await anyio.sleep(1)
        await session.send("2")
        assert watch.elapsed == 1
    assert talk(session.messages) == ["user: 1", "assistant: One", "user: 2", "assistant: Two"]


@pytest.mark.parametrize("when_busy", ["queue", "steer"])
@on_each_backend
async def test_a_stopped_message_does_not_slip_past_its_hook(when_busy):
    guard = before(lambda t: Deny() if "bad" in t.data.text else None, event="user_message")
    async with Agent(ScriptedModel(streaming("So")), hooks=[guard]).session() as session:
        await session.send("Go")
        await session.send("bad", when_busy=when_busy)
        session.interrupt()
    assert "user: bad" not in talk(session.messages)


@on_each_backend
async def test_send_waits_for_room():
    watch = Stopwatch()
    async with Agent(
        ScriptedModel("Hi", delay=10, repeat=True), limits=Limits(max_queued=1)
    ).session() as session:
        for text in "abc":
            await session.send(text)
        assert watch.elapsed == 10


@pytest.mark.parametrize("when_busy", ["queue", "interrupt"])
@pytest.mark.parametrize("bad", ["\ud800", None, 3])
async def test_a_message_that_cannot_be_stored_fails_only_that_send(bad, when_busy, clock):
    async with working("Done").session() as session:
        turn = await session.send("Go")
        with pytest.raises(DataError):
            await session.send(bad, when_busy=when_busy)
        assert (await turn.result()).outcome == "done"


async def test_a_misspelt_policy_is_refused():
    async with working().session() as session:
        with pytest.raises(BuildError, match="did you mean 'steer'"):
            await session.send("Go", when_busy="stear")


@on_each_backend
async def test_a_turn_runs_with_its_senders_context_variables():
    who = contextvars.ContextVar("who")
    async with Agent(ScriptedModel(lambda request: who.get(), delay=1, repeat=True)).session() as session:
        for name in ("first", "second"):
            who.set(name)
            await session.send("Who?")
    assert [m.text for m in session.messages if m.role == "assistant"] == ["first", "second"]


async def test_senders_that_wait_for_room_get_in_in_order(clock):
    agent = Agent(ScriptedModel("Hi", delay=1, repeat=True), limits=Limits(max_queued=2))
    async with agent.session() as session, anyio.create_task_group() as group:
        for number in range(20):
            group.start_soon(session.send, str(number))
    assert [int(message.text) for message in session.messages[::2]] == list(range(20))


async def test_denying_one_queued_message_leaves_the_next(clock):
    guard = before(lambda t: Deny() if t.data.text == "b" else None, event="user_message")
    async with Agent(ScriptedModel("Hi", delay=1, repeat=True), hooks=[guard]).session() as session:
        for text in "abc":
            await session.send(text)
    assert talk(session.messages)[::2] == ["user: a", "user: c"]


async def test_news_is_its_own_event_so_a_hook_on_the_users_messages_does_not_see_it():
    async with Agent(
        ScriptedModel(), hooks=[before(lambda t: Deny(), event="user_message")]
    ).session() as session:
        await session.notify("CI failed", source="ci")
    assert len(session.messages) == 1


async def test_before_a_turn_begins_its_message_makes_the_session_busy_and_keeps_its_place(clock):
    slow = before(lambda t: anyio.sleep(1), event="user_message")
    async with Agent(ScriptedModel("Hi", repeat=True), hooks=[slow]).session() as session:
        await session.send("first")
        with pytest.raises(Busy):
            await session.send("no", when_busy="reject")
        await session.send("queued")
        await session.send("steer", when_busy="steer")
    assert [message.text for message in session.messages] == ["first", "steer", "Hi", "queued", "Hi"]
