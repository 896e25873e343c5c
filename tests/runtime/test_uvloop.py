"""uvloop's real timers count whole milliseconds, and may ring before their deadline."""

import anyio
import pytest

from reactor import Agent, Limits, ToolCall, load
from reactor.testing import ScriptedModel

uvloop = pytest.importorskip("uvloop")


def test_timeouts_of_a_millisecond_and_less_all_fire(tmp_path):
    async def hang() -> str:
        await anyio.sleep_forever()

    for number, seconds in enumerate([0.0001, 0.0004, 0.001, 0.0014]):
        model = ScriptedModel(*[ToolCall(name="hang")] * 5, "Gave up.")
        agent = Agent(model, tools=[hang], limits=Limits(tool_timeout=seconds))
        result = uvloop.run(agent.run("Go", journal=tmp_path / str(number)))
        assert [message.status for message in result.messages if message.role == "tool"] == ["timeout"] * 5
        assert load(tmp_path / str(number)).messages == result.messages
