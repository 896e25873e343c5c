"""Whatever users do, and whichever orders are slow or lost, a `Run` keeps the promises."""

import contextlib
import random

import anyio
import pytest

from reactor import (
    Abort,
    Agent,
    Ask,
    Busy,
    Deny,
    Limits,
    Recording,
    Reply,
    RunContext,
    ToolCall,
    after,
    after_tool,
    before,
    before_tool,
    tool,
)
from reactor.testing.promises import broken_promises
from tests.worker.engine import Engine, OneJournal


def unruly_agent(chance, started):
    async def model(request):
        await anyio.sleep(chance.expovariate(1))
        names = chance.choices(["work", "alone", "by_host"], [5, 2, 1], k=chance.randrange(4))
        return Reply("Text.", [ToolCall("", name) for name in names])

    async def work(ctx: RunContext) -> str:
        started.append(ctx.call_id)
        await anyio.sleep(chance.expovariate(1))
        return "done"

    def by_host() -> str: ...

    def sometimes(*verdicts):
        async def hook(_):
            await anyio.sleep(chance.expovariate(4))
            return chance.choice(verdicts) if verdicts and chance.random() < 0.1 else None

        return hook

    hooks = [
        before(sometimes(Deny(), Abort())),
        after(sometimes()),
        before_tool(sometimes(Ask(), Ask(), Deny())),
        after_tool(sometimes(Deny(), Abort())),
    ]
    return Agent(
        model,
        tools=[work, by_host, tool(work, name="alone", parallel=False)],
        hooks=chance.sample(hooks, chance.randrange(5)),
        limits=Limits(max_steps=3, turn_timeout=8, tool_timeout=2, model_timeout=2, approval_timeout=2),
    )


async def meddle(session, chance):
    await session.send("Go.")
    for _ in range(10):
        await anyio.sleep(chance.expovariate(1))
        c = (await session.load()).context
        with contextlib.suppress(Busy, LookupError):
            if c.approvals:
                await session.approve(c.approvals[0].id)
            elif c.host_calls:
                await session.provide(c.host_calls[0].id, "by hand")
            elif chance.random() < 0.3:
                await session.interrupt()
            else:
                await session.send(
                    "More.", when_busy=chance.choice(["queue", "steer", "interrupt", "reject"])
                )


@pytest.mark.parametrize("seed", range(25))
async def test_the_promises_hold(clock, seed):
    chance, started, store = random.Random(seed), [], OneJournal()
    lost = {chance.randrange(100): chance.choice(["before", "after"]) for _ in range(8)}
    engine = Engine(unruly_agent(chance, started), store, 0.05, lost.get, hand_over=bool(seed % 2))
    with anyio.fail_after(1000):
        async with engine.running() as session:
            await meddle(session, chance)
    saved = await session.load()
    assert (saved.state, broken_promises(Recording(store.kept))) == ("IDLE", [])
    assert len(started) == len(set(started))
    assert not {m.call_id for m in saved.messages if m.status == "cancelled"}.intersection(started)
