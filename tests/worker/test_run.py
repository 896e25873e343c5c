"""A `Run` and a `Worker`, under a small engine on virtual time, keep to the live loop."""

import anyio
import pytest

from reactor import Agent, DataError, Limits, MemoryJournal, Reply, ToolCall, after, load, tool
from reactor.testing import ScriptedModel
from tests.worker.cases import CASES, Case, World, calls, outline, run_locally
from tests.worker.engine import Engine, OneJournal

pytestmark = pytest.mark.usefixtures("clock")


async def run_remotely(case, **options):
    world = World()
    engine = Engine(world.agent(case), OneJournal(), **options)
    async with engine.running() as session:
        await case.act(session, world)
        await session.wait_until_idle()
    return outline(await session.load(), world), engine


@pytest.mark.parametrize("hand_over", [False, True])
@pytest.mark.parametrize("name", CASES)
async def test_the_conversation_is_the_live_loops(name, hand_over):
    remote, _ = await run_remotely(CASES[name], hand_over=hand_over)
    assert remote == await run_locally(CASES[name])


async def test_a_run_hands_over_between_jobs_without_cutting_one_off():
    (messages, *_), engine = await run_remotely(Case([calls("a", "b"), calls("c")]), hand_over=True)
    assert engine.runs > 4
    assert [m.status for m in messages if m.role == "tool"] == ["ok"] * 3


def paying(started, idempotent=False, **options):
    async def model(request):
        asked = request.messages[-1].role == "user"
        return (
            Reply(tool_calls=[ToolCall(f"c{n}", "pay", {"n": n}) for n in (1, 2)])
            if asked
            else Reply("Paid.")
        )

    @tool(idempotent=idempotent)
    async def pay(n: int) -> str:
        started.append(n)
        await anyio.sleep(n)
        return "paid"

    return Agent(model, tools=[pay], **options)


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize("moment", ["before", "after"])
async def test_whichever_order_is_lost_the_turn_ends_and_no_tool_starts_twice(moment, idempotent):
    seen = set()
    for lost in range(1, 11):
        started = []
        engine = Engine(paying(started, idempotent), OneJournal(), lose={lost: moment}.get)
        async with engine.running() as session:
            result = await (await session.send("Pay.")).result()
        assert result.text == "Paid."
        assert idempotent or len(started) == len(set(started))
        seen.add(tuple(m.status for m in result.messages if m.role == "tool"))
    assert seen == {("ok", "ok")} | (set() if idempotent else {("unknown", "ok"), ("ok", "unknown")})


async def test_a_journal_cut_anywhere_goes_on_as_it_does_in_one_process():
    async with Engine(paying([]), whole := OneJournal()).running() as session:
        await session.send("Pay.")
    for cut in range(1, len(whole.kept.records)):
        here, there, near, far = (
            [],
            [],
            OneJournal(whole.kept.records[:cut]),
            OneJournal(whole.kept.records[:cut]),
        )
        async with paying(here).session(journal=near.kept):
            pass
        async with Engine(paying(there), far).running() as session:
            await session.wait_until_idle()
        assert (there, load(far.kept).messages) == (here, load(near.kept).messages)


async def test_a_tool_whose_record_was_still_being_written_at_an_interrupt_never_starts():
    started = []
    engine = Engine(paying(started), OneJournal(), delay=1)
    async with engine.running() as session:
        turn = await session.send("Pay.")
        while not any("model" in order.key for order in engine.orders[:-1]):
            await anyio.sleep(0.1)
        await session.interrupt()
    result = await turn.result()
    assert (started, [m.status for m in result.messages[2:]]) == ([], ["cancelled", "cancelled"])


async def test_a_turn_timeout_keeps_the_finished_result():
    async with Engine(paying([], limits=Limits(turn_timeout=1.5)), OneJournal()).running() as session:
        result = await (await session.send("Pay.")).result()
    assert (result.outcome, [m.status for m in result.messages[2:]]) == ("timeout", ["ok", "unknown"])


async def test_a_newly_deployed_agent_is_taken_on_between_steps():
    store = OneJournal()
    engine = Engine(paying([]), store)
    async with engine.running() as session:
        await (await session.send("Pay.")).result()
        engine.worker = Engine(paying([], limits=Limits(max_steps=1)), store).worker
        assert (await (await session.send("Again.")).result()).outcome == "max_steps"


async def test_a_full_queue_makes_the_sender_wait():
    async with Engine(paying([], limits=Limits(max_queued=1)), OneJournal()).running() as session:
        began = anyio.current_time()
        for text in "abc":
            await session.send(text)
        assert anyio.current_time() - began > 2
    assert [r.outcome for r in (await session.load()).results] == ["done"] * 3


@pytest.mark.parametrize(
    "request_",
    [b"[", b'{"event":{"name":"tool_needed","data":{}}}', b'{"event":{"name":"approved","data":3}}'],
)
async def test_what_is_not_a_request_is_refused_and_changes_nothing(request_):
    engine = Engine(paying([]), OneJournal())
    async with engine.running() as session:
        with pytest.raises(DataError):
            await engine.post(request_)
        with pytest.raises(LookupError):
            await session.approve("nothing")
        with pytest.raises(LookupError):
            await session.provide("nothing", 1)
        assert (await (await session.send("Pay.")).result()).outcome == "done"


class Counted(MemoryJournal):
    given = 0

    async def read(self, start=0):
        self.given += len(records := await super().read(start))
        return records


async def test_the_records_read_grow_linearly_even_when_a_hook_lags_far_behind():
    async def lag(transition):
        await anyio.sleep(1)

    async def read_for(rounds):
        store = OneJournal()
        store.kept = Counted()
        agent = paying([], limits=Limits(max_steps=None), hooks=[after(lag)]).replace(
            model=ScriptedModel(*[ToolCall("", "pay", {"n": 0})] * rounds, "Done.")
        )
        async with Engine(agent, store, delay=0.01).running() as session:
            await session.send("Go.")
        assert len(store.kept.records) > 2 * rounds
        return store.kept.given

    assert await read_for(60) < 3.2 * await read_for(20)


async def test_a_worker_does_not_mistake_a_session_begun_again_for_the_one_deleted():
    async def model(request):
        return Reply(" ".join(message.text for message in request.messages if message.role == "user"))

    store, worker = OneJournal(), None
    for texts in ("a", "bc", "d"):
        store.kept.records.clear()
        engine = Engine(Agent(model), store)
        worker = engine.worker = worker or engine.worker
        async with engine.running() as session:
            said = [(await (await session.send(text)).result()).text for text in texts]
        assert said[-1] == " ".join(texts)
