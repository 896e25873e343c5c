"""Real journals for the viewer's tests and pictures, written by stand-in agents on virtual time."""

from concurrent.futures import ThreadPoolExecutor

import anyio

from reactor import (
    Agent,
    Ask,
    Limits,
    Machine,
    ModelError,
    Reactor,
    Reply,
    ToolCall,
    Usage,
    before_tool,
    tool,
)
from reactor.testing import ScriptedModel, VirtualClock


def record(run, path):
    """Run in a thread, since Playwright keeps an event loop going in this one."""
    with ThreadPoolExecutor() as threads:
        threads.submit(VirtualClock(epoch=1_780_000_000).run, run, path).result()
    return path


async def error_rate(service: str) -> str:
    await anyio.sleep(3.1)
    return "5xx: 0.1% until 14:02, then 11.4%"


async def recent_deploys(service: str) -> str:
    await anyio.sleep(4.6)
    return "14:01  v2.41.0  Lower the pool size to 5"


@tool(timeout=8)
async def search_logs(query: str) -> str:
    await anyio.sleep_forever()


async def roll_back(service: str, to: str) -> str:
    await anyio.sleep(6.2)
    return f"{service} is at {to}"


def reply(seconds, text, *calls):
    async def line(request):
        await anyio.sleep(seconds)
        return Reply(text, calls, Usage(900 + 240 * len(request.messages), 20 + len(text) // 4))

    return line


async def incident(path):
    """Three turns, with parallel calls, a timeout, a retry, an approval, a long pause and an interrupt."""

    async def overloaded(request):
        await anyio.sleep(1.8)
        raise ModelError("the provider is overloaded", retryable=True, retry_after=4)

    async def approver(approval):
        await anyio.sleep(9)
        return True

    service = {"service": "checkout"}
    model = ScriptedModel(
        reply(
            3.4,
            "I'll check the errors, the deploys and the logs together.",
            ToolCall("call_1", "error_rate", service),
            ToolCall("call_2", "recent_deploys", service),
            ToolCall("call_3", "search_logs", {"query": "checkout level:error"}),
        ),
        overloaded,
        reply(
            4.2,
            "The errors began a minute after v2.41.0 shrank the pool. I'd roll it back.",
            ToolCall("call_4", "roll_back", service | {"to": "v2.40.3"}),
        ),
        reply(3.0, "Checkout is back on v2.40.3."),
        reply(
            2.6,
            "",
            ToolCall("call_5", "error_rate", service),
            ToolCall("call_6", "search_logs", {"query": "pool"}),
        ),
        reply(3.8, "A smaller pool broke checkout at 14:02, and it was rolled back."),
    )
    tools, ask = (
        [error_rate, recent_deploys, search_logs, roll_back],
        lambda call: Ask("It changes production."),
    )
    agent = Agent(model, tools=tools, hooks=[before_tool("roll_back")(ask)])
    async with agent.session(journal=path, id="incident", approver=approver) as session:
        await (await session.send("Checkout is failing. Find out why, and fix it.")).result()
        await anyio.sleep(1500)
        await session.send("Did that hold?")
        await anyio.sleep(8.4)
        await session.send("Never mind, just write the summary.", when_busy="interrupt")


async def long_run(path):
    """Over 10,000 events. One result holds a needle."""

    async def read(page: int) -> str:
        await anyio.sleep(0.2 + page % 7 / 10)
        return f"Page {page}. " + "hay " * 400 + ("a needle" if page == 3210 else "")

    calls = [ToolCall(f"c{page}", "read", {"page": page}) for page in range(5000)]
    limits = Limits(max_steps=None, turn_timeout=None)
    await Agent(ScriptedModel(*calls, "Read.", delay=1), tools=[read], limits=limits).run(
        "Read it", journal=path
    )


def machine_of(first, second, event):
    async def run(path):
        async with Reactor(
            Machine(first, {(first, event): second, (second, "back"): first}), journal=path
        ) as r:
            for name in (event, "back", event):
                await anyio.sleep(2)
                await r.send(name, data={"note": name})

    return run
