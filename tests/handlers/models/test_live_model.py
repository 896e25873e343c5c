"""A real small model on llama.cpp's server. These test the wire, and not the answers."""

from typing import Literal

import pytest

from reactor import Agent, Limits, ModelError, ModelRequest, TextDelta, UserMessage
from reactor_handlers.models import Anthropic, OpenAIChat, OpenAIResponses
from tests.needs import need
from tests.strict_server import APIS


def live(api, tokens):
    url = need("REACTOR_TEST_MODEL", "llama.cpp's server")
    if api == "anthropic":
        return Anthropic("smol", base_url=url, api_key="none", temperature=0, max_tokens=tokens)
    if api == "openai-chat":
        return OpenAIChat("smol", base_url=f"{url}/v1", temperature=0, max_tokens=tokens)
    return OpenAIResponses(
        "smol", base_url=f"{url}/v1", api_key="none", temperature=0, max_output_tokens=tokens
    )


async def weather(city: Literal["Oslo", "Paris", "Lima"]) -> str:
    """Today's weather in a city."""
    return f"3 degrees in {city}"


async def test_a_tool_round_an_interrupt_in_mid_stream_and_a_next_turn(api, tmp_path):
    journal = tmp_path / "chat.jsonl"
    # One retry, since this server may close a kept connection just as it is used again.
    agent = Agent(live(api, 40), tools=[weather], limits=Limits(max_steps=2, model_retries=1))
    first = await agent.run("Use the weather tool for Oslo.", journal=journal)
    assert first.outcome in ("done", "max_steps") and first.steps == 2, first.error
    assert (first.messages[2].status, first.messages[2].text) == ("ok", "3 degrees in Oslo")
    assert first.messages[3].usage.input_tokens > first.messages[1].usage.input_tokens

    async with agent.replace(model=live(api, 1000), tools=[]).session(journal=journal) as session:
        turn = await session.send("Tell me a long story about a dragon.")
        async for update in turn.updates():
            if isinstance(update, TextDelta) and update.text.strip():
                turn.interrupt()
        stopped = await turn.result()
    assert stopped.outcome == "interrupted" and stopped.text and stopped.messages[-1].partial

    for each in APIS:
        result = await agent.replace(model=live(each, 8), tools=[]).run("Say hello.", journal=journal)
        assert result.outcome == "done" and result.text, result.error


async def test_a_real_overflow_is_named_as_one(api):
    with pytest.raises(ModelError) as failure:
        await live(api, 8)(ModelRequest(messages=[UserMessage("word " * 5000)]))
    assert failure.value.overflow
