"""An agent in a host program: streamed text, an interrupt during a tool, and a conversation that goes on."""

import asyncio

from reactor import Agent, ToolCall
from reactor.testing import ScriptedModel


async def weather(city: str) -> str:
    """Today's weather in a city."""
    await asyncio.sleep(0.01 if city == "Oslo" else 3600)
    return "3 °C"


async def main() -> None:
    both = [ToolCall(name="weather", arguments={"city": city}) for city in ("Oslo", "Atlantis")]
    agent = Agent(ScriptedModel(both, "Oslo is cold. Atlantis did not answer."), tools=[weather])
    async with agent.session() as session:
        turn = await session.send("Weather in Oslo and Atlantis?")
        async for update in turn.updates():
            if update.kind == "tool_result":
                print(f"[{update.result.status}]")
                session.interrupt("the user lost patience")

        turn = await session.send("What do you have so far?")
        async for update in turn.updates():
            if update.kind == "text":
                print(update.text, end="", flush=True)
        print()


if __name__ == "__main__":
    asyncio.run(main())
