"""Tools, pictures and settings that a provider would refuse as they stand, in every request."""

import dataclasses

import pytest

from reactor import Agent, Image, Reply, ToolCall, ToolResult, UserMessage, tool
from tests.handlers.models.wire import as_text, hello, weather


@dataclasses.dataclass
class Table:
    rows: list


async def accepted(server, model, request):
    assert (await model(request)).text == "Hello." and server.refused == []
    return as_text(server.requests[-1].body)


async def test_a_tool_with_alternatives_at_its_top_is_accepted_and_still_states_them(server, api):
    either = [{"properties": {name: {"type": "string"}}, "required": [name]} for name in ("city", "postcode")]
    awkward = dataclasses.replace(tool(weather), parameters={"oneOf": either})
    sent = await accepted(server, server.model(api), hello(tools=[awkward]))
    assert '"postcode": {"type": "string"}' in sent and "must also fit" in sent


async def test_lists_of_anything_and_tuples_are_accepted(server, api):
    async def plot(default: list, at: tuple[int, int], table: Table | None = None):
        return "drawn"

    server.script = ['{"rows": [1]}']
    result = await Agent(server.model(api), tools=[plot], output=Table).run("Go.")
    assert (result.output, server.refused) == (Table([1]), [])


async def test_a_picture_is_sent_as_what_its_bytes_say(server, api):
    request = hello().replace(messages=[UserMessage(images=(Image(b"\xff\xd8\xff\xe0"),))])
    assert "image/jpeg" in await accepted(server, server.model(api), request)


@pytest.mark.parametrize("image", [Image(), Image(b"<svg/>", "image/svg+xml"), Image(b"Not found")])
async def test_a_picture_that_no_provider_reads_becomes_a_note(server, api, image):
    request = hello().replace(messages=[UserMessage(images=(image,))])
    assert "An image is left out" in await accepted(server, server.model(api), request)


async def test_a_failed_call_may_return_a_picture(server, api):
    failed = ToolResult("a", "No such button.", "error", images=(Image(b"GIF89a"),))
    request = hello().replace(messages=[UserMessage("Go."), Reply("", (ToolCall("a", "click"),)), failed])
    sent = await accepted(server, server.model(api), request)
    assert "[error] No such button." in sent and "R0lGODlh" in sent


async def test_a_large_thinking_budget_leaves_room_for_the_answer(server):
    model = server.model("anthropic", thinking={"type": "enabled", "budget_tokens": 20_000})
    assert '"max_tokens": 36384' in await accepted(server, model, hello())
