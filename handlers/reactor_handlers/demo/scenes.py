"""The demo's scenes: real runs on the real clock, in which only the model is scripted.

A scene is given the path of its journal. The command prints the scene's docstring as its title.
"""

import subprocess
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path

import anyio

from reactor import Agent, Deny, Limits, ReactorError, Result, ToolCall, before_tool
from reactor.testing import ScriptedModel

THINKING_TIME = 0.15
Scene = Callable[[Path], Awaitable[Result[str]]]


async def weather(city: str) -> str:
    """Today's weather in a city."""
    await anyio.sleep(0.25)
    return "3 °C, sleet"


async def search(query: str) -> str:
    """Search a site that never answers."""
    await anyio.sleep_forever()
    return query


async def shell(command: str) -> str:
    """Pretend to run a command."""
    return f"ran {command}"


async def charge(ledger: str) -> str:
    """Charge a card, by adding a line to a file, and wait for the bank."""
    with Path(ledger).open("a", encoding="utf-8") as file:
        file.write("charged\n")
    print("charging", flush=True)
    await anyio.sleep(30)
    return "paid"


_WEATHER = ToolCall(name="weather", arguments={"city": "Oslo"})
_SEARCH = ToolCall(name="search", arguments={"query": "flights to Oslo"})


async def tool_call(journal: Path) -> Result[str]:
    """A tool call: the model asks, the tool answers, the model replies."""
    model = ScriptedModel(_WEATHER, "3 °C with sleet. Take a coat.", delay=THINKING_TIME)
    return await Agent(model, tools=[weather]).run("Weather in Oslo?", journal=journal)


async def denied_call(journal: Path) -> Result[str]:
    """A denied call: a hook refuses it, and the model is told why."""

    @before_tool("shell")
    async def no_root(call: ToolCall) -> Deny | None:
        await anyio.sleep(0.1)
        return Deny("no sudo") if "sudo" in call.arguments["command"] else None

    risky = ToolCall(name="shell", arguments={"command": "sudo reboot"})
    model = ScriptedModel(risky, "I may not use sudo.", delay=THINKING_TIME)
    return await Agent(model, tools=[shell], hooks=[no_root]).run("Restart the server", journal=journal)


async def interrupt(journal: Path) -> Result[str]:
    """An interrupt: the finished result is kept, and the hung call is answered."""
    model = ScriptedModel([_WEATHER, _SEARCH], "(never asked)", delay=THINKING_TIME)
    async with Agent(model, tools=[weather, search]).session(journal=journal) as session:
        turn = await session.send("Plan my trip")
        async for update in turn.updates():
            if update.kind == "tool_result":
                await anyio.sleep(0.25)
                session.interrupt("the user pressed Stop")
        return await turn.result()


async def timeout(journal: Path) -> Result[str]:
    """A timeout: only that call is cancelled, and the turn goes on."""
    model = ScriptedModel(_SEARCH, "The flight search is down.", delay=THINKING_TIME)
    agent: Agent[str] = Agent(model, tools=[search], limits=Limits(tool_timeout=0.4))
    return await agent.run("Find a flight", journal=journal)


async def max_steps(journal: Path) -> Result[str]:
    """Max-steps: a limit ends what the model won't."""
    model = ScriptedModel(_WEATHER, repeat=True, delay=THINKING_TIME / 2)
    agent: Agent[str] = Agent(model, tools=[weather], limits=Limits(max_steps=2))
    return await agent.run("Tell me when the sleet stops", journal=journal)


async def crash(journal: Path) -> Result[str]:
    """A crash: killed in mid-payment, the agent resumes and does not pay twice."""
    command = [sys.executable, "-m", "reactor_handlers.demo.payment_process", str(journal)]
    async with await anyio.open_process(command, stdin=subprocess.DEVNULL, stderr=None) as process:
        assert process.stdout
        try:
            await process.stdout.receive()  # `charge` prints once it has charged the card.
        except anyio.EndOfStream:
            raise ReactorError("the demo's child process ended before it could be killed") from None
        await anyio.sleep(0.2)
        process.kill()

    def answer(_: object) -> str:
        charges = len(ledger_of(journal).read_text(encoding="utf-8").splitlines())
        return f"Charges on the card: {charges}. I did not pay again."

    agent: Agent[str] = Agent(ScriptedModel(answer, delay=THINKING_TIME), tools=[charge])
    async with agent.session(journal=journal) as session:
        assert session.turn
        return await session.turn.result()


def ledger_of(journal: Path) -> Path:
    """The file in which `charge` records each payment."""
    return journal.with_suffix(".ledger")


SCENES: tuple[Scene, ...] = (tool_call, denied_call, interrupt, timeout, max_steps, crash)
