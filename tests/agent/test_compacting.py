import anyio
import pytest

from reactor import (
    Agent,
    BuildError,
    Busy,
    Limits,
    MemoryJournal,
    ModelError,
    Summary,
    TurnError,
    Usage,
    load,
)
from reactor.testing import ScriptedModel
from tests.agents import call, talk, wait
from tests.backends import Stopwatch, on_each_backend


def summarising(upto, when="request", takes=0):
    async def compaction(request, why):
        if why != when:
            return None
        await anyio.sleep(takes)
        return Summary(f"{len(request.messages)} so far", upto, Usage(5))

    return compaction


def agent_with(compaction, *lines, **limits):
    model = ScriptedModel([call("wait", seconds=1), call("wait", seconds=1)], *lines)
    return Agent(model, tools=[wait], compaction=compaction, limits=Limits(**limits))


@pytest.mark.parametrize(("upto", "left"), [(1, 4), (2, 4), (3, 4), (4, 1), (5, 0), (99, 0)])
async def test_a_summary_changes_what_the_model_sees_and_never_parts_a_call_from_its_result(
    upto, left, clock
):
    agent, journal = agent_with(summarising(upto), "One", "Two"), MemoryJournal()
    async with agent.session(journal=journal) as session:
        await session.send("Go")
        assert await session.compact()
        await session.send("More")
    first, *seen = agent.model.requests[-1].messages
    assert (first.text, first.source, seen) == ("5 so far", "summary", session.messages[5 - left : 6])
    assert (len(load(journal).messages), session.usage) == (7, Usage(5))


@pytest.mark.parametrize("upto", [1, 2])
async def test_a_second_summary_counts_the_first_as_one_message(upto):
    agent = Agent(ScriptedModel("One", repeat=True), compaction=summarising(upto))
    async with agent.session() as session:
        for text in ("a", "b"):
            await session.send(text)
        assert await session.compact() and await session.compact()
        await session.send("c")
    whole = ["user: a", "assistant: One", "user: b", "assistant: One", "user: c"]
    assert talk(agent.model.requests[-1].messages) == [f"user: {5 - upto} so far", *whole[2 * upto - 1 :]]


async def test_a_summary_of_nothing_changes_nothing():
    async with Agent(ScriptedModel("One"), compaction=summarising(0)).session() as session:
        await session.send("Go")
        assert not await session.compact()


@on_each_backend
async def test_an_overflow_is_compacted_once_and_the_model_gets_its_full_time_again():
    async def slow_answer(request):
        await anyio.sleep(8)
        return "Done"

    full = ModelError("too long", overflow=True)
    agent = agent_with(summarising(1, "overflow", 8), full, slow_answer, full, full, model_timeout=10)
    async with agent.session() as session:
        results = [await (await session.send(text)).result() for text in ("Go", "More")]
    assert [(result.outcome, result.usage) for result in results] == [
        ("done", Usage(5)),
        ("failed", Usage(5)),
    ]


@on_each_backend
async def test_a_message_sent_while_compacting_waits_and_is_delivered():
    async with agent_with(summarising(1, takes=5), "One", "Two").session() as session:
        await (await session.send("Go")).result()
        async with anyio.create_task_group() as group:
            group.start_soon(session.compact)
            await anyio.sleep(1)
            with pytest.raises(Busy):
                await session.send("Now", when_busy="reject")
            turn = await session.send("More")
            assert session.state == "COMPACTING"
        assert (await turn.result()).text == "Two"


@pytest.mark.parametrize(("stop", "outcome", "at"), [(True, "interrupted", 0), (False, "timeout", 10)])
@on_each_backend
async def test_a_compaction_that_is_cut_short_changes_nothing(stop, outcome, at):
    async def compaction(request, why):
        if why == "request":
            if stop:
                session.interrupt()
            await anyio.sleep_forever()

    agent = Agent(ScriptedModel("One", "Two"), compaction=compaction, limits=Limits(model_timeout=10))
    async with agent.session() as session:
        await (await session.send("Go")).result()
        await anyio.sleep(100)
        watch = Stopwatch()
        with pytest.raises(TurnError, match=outcome):
            await session.compact()
        assert watch.elapsed == at
        await session.send("More")
    assert len(agent.model.requests[-1].messages) == 3


async def test_an_agent_with_no_compaction_says_how_to_get_one():
    async with Agent(ScriptedModel()).session() as session:
        with pytest.raises(BuildError, match="compaction="):
            await session.compact()


async def test_the_compacted_view_indexes_as_a_list_does(clock):
    agent = agent_with(summarising(4), "One", "Two")
    async with agent.session() as session:
        await session.send("Go")
        await session.compact()
        await session.send("More")
    view = agent.model.requests[-1].messages
    assert [view[index].text for index in range(-3, 3)] == ["5 so far", "One", "More"] * 2
    with pytest.raises(IndexError):
        view[3]


async def test_a_cut_inside_a_later_batch_moves_back_only_to_its_reply(clock):
    agent = agent_with(summarising(7), "One", [call("wait", seconds=1)], "Two", "Three")
    async with agent.session() as session:
        for text in ("Go", "Again"):
            await session.send(text)
        assert await session.compact()
        await session.send("More")
    assert agent.model.requests[-1].messages[1:] == session.messages[6:10]
