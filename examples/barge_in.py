"""Voice-style barge-in: the caller talks over the agent, which then remembers only what was heard.

    python examples/barge_in.py

The speaker prints a word at a time, and the model is a stand-in, so no audio or key is needed.
"""

import re

import anyio

from reactor import Agent, ModelRequest, Reply

MENU = "Today we have tomato soup, a mushroom pie, grilled trout, and a lemon tart to finish."


class Speaker:
    """Plays a reply, and knows how much of it has been played. A real one asks its audio device."""

    def __init__(self) -> None:
        self.heard = ""

    async def say(self, text: str) -> None:
        print("agent:  ", end="")
        try:
            for word in re.findall(r"\s*\S+", text):
                print(word, end="", flush=True)
                self.heard += word
                await anyio.sleep(0.15)
        finally:  # An interrupt cancels `respond`: this is where playback stops.
            print()
            self.heard = ""


async def model(request: ModelRequest) -> Reply:
    if len(request.messages) == 1:
        return Reply(MENU)
    last_word = request.messages[-2].text.split()[-1].strip(",.")
    return Reply(f"The {last_word}, then. Anything else?")


async def main() -> None:
    speaker = Speaker()
    async with Agent(model, respond=speaker.say).session() as session:
        print("caller: What is on the menu?")
        turn = await session.send("What is on the menu?")

        while "pie" not in speaker.heard:  # Stands in for a voice detector.
            await anyio.sleep(0.01)
        # Stop as soon as the caller makes a sound. Their words come later, from the transcriber.
        session.interrupt("the caller spoke", delivered=len(speaker.heard))
        await turn.result()
        await anyio.sleep(0.3)

        print("caller: That one, please.")
        turn = await session.send("That one, please.")
        await turn.result()

    print("\nWhat the model remembers:")
    for message in session.messages:
        print(f"  {message.role}: {message.text}")


if __name__ == "__main__":
    anyio.run(main)
