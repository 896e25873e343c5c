"""What a model takes as its client, and what it hands to one."""

import anthropic
import openai
import pytest

from reactor import Agent, BuildError, ToolCall
from reactor.testing import ScriptedModel
from reactor_handlers.models import Anthropic, OpenAIChat

ADDRESS = "http://127.0.0.1:1"  # Nothing is sent to it.


def test_a_cloud_client_is_accepted_though_it_is_no_async_anthropic():
    client = anthropic.AsyncAnthropicVertex(region="r", project_id="p", access_token="t", base_url=ADDRESS)
    assert not isinstance(client, anthropic.AsyncAnthropic)
    assert Anthropic("test", client=client).provider == "anthropic@127.0.0.1"


def test_a_part_of_a_client_is_refused():
    client = openai.AsyncOpenAI(api_key="none", base_url=ADDRESS)
    with pytest.raises(BuildError, match="must be an async client of the openai package, not AsyncChat"):
        OpenAIChat("test", client=client.chat)


async def test_an_sdk_may_change_the_arguments_that_it_is_given(server, monkeypatch):
    async def echo(words: list[str]) -> str:
        return "echoed"

    create = anthropic.resources.AsyncMessages.create

    async def create_after_a_change(self, **options):
        options["extra_body"]["messages"][1]["content"][0]["input"]["words"].append("added")
        return await create(self, **options)

    monkeypatch.setattr(anthropic.resources.AsyncMessages, "create", create_after_a_change)
    first, second = ScriptedModel(ToolCall("c1", "echo", {"words": ["hi"]})), server.model("anthropic")

    async def model(request):
        return await (first if len(request.messages) == 1 else second)(request)

    result = await Agent(model, tools=[echo]).run("Go.")
    assert result.check().messages[1].tool_calls[0].arguments == {"words": ["hi"]}
