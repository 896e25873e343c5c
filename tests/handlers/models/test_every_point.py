"""A tool-using turn is stopped at every point, and each provider must accept the next request."""

import asyncio
import itertools

import anyio
import pytest

from reactor import (
    Agent,
    Limits,
    MemoryJournal,
    after,
    after_model,
    after_tool,
    before_model,
    before_tool,
    tool,
)
from tests.handlers.models.wire import as_text, happens, history_in, stall_is_reached
from tests.strict_server import APIS, Answer, Stream, chunk_count

TURN = [
    Answer("I will look.", [("look", {"at": "a"}), ("change", {}), ("look", {"at": "b"})], "Three calls."),
    Answer(calls=[("look", {"at": "c"})], thinking="One more."),
    Answer("All is well.", thinking="Done."),
]
LIMITS = Limits(
    turn_timeout=1000, model_timeout=None, stall_timeout=None, tool_timeout=None, hook_timeout=None
)


class Points:
    """Holds the turn at its nth point: in a tool, or in a hook around a tool or the model."""

    def __init__(self):
        self.left, self.reached = -1, asyncio.Event()

    def hold_at(self, number):
        self.left, self.reached = number, asyncio.Event()

    async def point(self, _=None):
        self.left -= 1
        if self.left == -1:
            self.reached.set()
            await anyio.sleep_forever()

    def agent(self, model):
        async def look(at: str) -> str:
            await self.point()
            return ""

        async def change() -> None:
            await self.point()

        hooks = [at(self.point) for at in (before_model, after_model, before_tool, after_tool)]
        return Agent(model, tools=[look, tool(change, parallel=False)], hooks=hooks, limits=LIMITS)


@pytest.fixture
def agents(server):
    points = Points()
    models = {api: server.model(api) for api in APIS}
    models["anthropic"] = server.model("anthropic", thinking={"type": "enabled", "budget_tokens": 1024})
    return points, {api: points.agent(model) for api, model in models.items()}


async def stop_a_turn(agent, how, reached, skip_time):
    journal = MemoryJournal()
    with anyio.CancelScope() as process:
        async with agent.session(journal=journal) as session:
            turn = await session.send("Check everything.")
            await reached()
            if how == "crash":
                process.cancel()
            elif how == "interrupted":
                session.interrupt()
            else:
                await skip_time(1001)
            assert (await turn.result()).outcome == how
    return journal.records


async def assert_that_any_api_goes_on(server, agents, records):
    for api, agent in agents.items():
        server.script = [Answer("Going on.", thinking="Hm.")]
        async with agent.session(journal=MemoryJournal(records)) as session:
            result = await (await session.send("And now?")).result()
        assert (result.outcome, result.text, server.refused) == ("done", "Going on.", []), api
        assert "And now?" in as_text(history_in(server.requests[-1]))


HOWS = pytest.mark.parametrize("how", ["interrupted", "timeout", "crash"])


@HOWS
@pytest.mark.exhaustive
async def test_after_a_stop_at_any_chunk_the_next_request_is_accepted(server, agents, api, how, skip_time):
    for step, answer in enumerate(TURN):
        for upto in range(chunk_count(api, answer)):
            server.script = [*TURN[:step], Stream(answer, upto, "stall")]
            records = await stop_a_turn(agents[1][api], how, lambda: stall_is_reached(server), skip_time)
            await happens(server.hung_up)
            await assert_that_any_api_goes_on(server, {api: agents[1][api]}, records)


@HOWS
@pytest.mark.exhaustive
async def test_after_a_stop_in_any_tool_or_hook_the_next_request_is_accepted(
    server, agents, api, how, skip_time
):
    points, agents = agents
    for number in range(3 * 2 + 4 * 3):  # Two hooks for each step; two hooks and the tool for each call.
        server.script = list(TURN)
        points.hold_at(number)
        records = await stop_a_turn(agents[api], how, points.reached.wait, skip_time)
        await assert_that_any_api_goes_on(server, agents, records)


async def test_after_an_interrupt_at_any_transition_the_next_request_is_accepted(server, agents, api):
    for number in itertools.count():
        seen, journal = itertools.count(), MemoryJournal()
        server.script = list(TURN)

        def interrupt(t, seen=seen, number=number):
            if next(seen) == number:
                session.interrupt()

        async with agents[1][api].replace(hooks=[after(interrupt)]).session(journal=journal) as session:
            result = await (await session.send("Check everything.")).result()
        await assert_that_any_api_goes_on(server, agents[1], journal.records)
        if result.outcome == "done":
            break
    assert number >= 8


async def test_after_a_crash_at_any_record_the_next_request_is_accepted(server, agents, api):
    server.script, journal = list(TURN), MemoryJournal()
    assert (await agents[1][api].run("Check everything.", journal=journal)).text == "All is well."
    for kept in range(1, len(journal.records) + 1):
        await assert_that_any_api_goes_on(server, agents[1], journal.records[:kept])


async def test_after_any_tool_times_out_the_next_request_is_accepted(server, agents, api, skip_time):
    points, agents = agents
    agent = agents[api].replace(hooks=[], limits=Limits(tool_timeout=10))
    for number in range(4):
        server.script = list(TURN)
        points.hold_at(number)
        async with agent.session() as session:
            turn = await session.send("Check everything.")
            await points.reached.wait()
            await skip_time(11)
            result = await turn.result()
        assert [message.status for message in result.messages].count("timeout") == 1
        assert (result.text, server.refused) == ("All is well.", [])
