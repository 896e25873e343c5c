"""Real providers' recorded streams, served over HTTP to the real SDKs."""

import json
import os
from pathlib import Path

import pytest

from reactor import Abort, Agent, Limits, ModelError, after, after_model
from tests.handlers.models.wire import as_text, happens, hello, history_in, stall_is_reached
from tests.needs import public_data
from tests.strict_server import Stream

_FOLDER = Path(os.environ.get("REACTOR_TEST_DATA", ""), "streams")
NAMES = sorted(path.relative_to(_FOLDER).as_posix() for path in _FOLDER.glob("*/*.sse")) or ["none"]


@pytest.fixture(params=NAMES)
def recording(request):
    expected = json.loads(public_data("streams", "expected.json").read_bytes())
    assert sorted(expected) == NAMES
    return Stream.of_file(public_data("streams", request.param)), expected[request.param]


def places_in(stream):
    """Every chunk in CI. Elsewhere, for speed, a spread of them and the last few."""
    every = range(len(stream.chunks))
    return every if os.environ.get("CI") else sorted({*every[:: len(every) // 4 + 1], *every[-3:]})


def reasoning_of(reply):
    def texts(parts):
        return "".join(part.get("text") or "" for part in parts or ())

    if reply.provider.startswith("anthropic"):
        return "".join(block.get("thinking", "") for block in reply.blocks)
    if reply.provider.startswith("openai-responses"):
        return "".join(texts(item.get("summary")) + texts(item.get("content")) for item in reply.blocks)
    fields = reply.blocks[0] if reply.blocks else {}
    thinking = "".join(texts(part["thinking"]) for part in fields.get("content", ()))
    return fields.get("reasoning") or thinking


def summary_of(reply):
    return {
        "format": reply.provider.partition("@")[0],
        "text_length": len(reply.text),
        "reasoning_length": len(reasoning_of(reply)),
        "tool_calls": [{"id": c.id, "name": c.name, "arguments": c.arguments} for c in reply.tool_calls],
        "finish_reason": reply.stop_reason,
        "error": None,
    }


async def test_a_recorded_stream_gives_what_is_expected(server, recording):
    stream, expected = recording
    server.script, streamed = [stream], []
    asking = server.model(expected["format"])(hello(stream=streamed.append))
    if expected["error"]:
        with pytest.raises(ModelError, match=expected["error"]) as failure:
            await asking
        assert not failure.value.retryable
        assert len("".join(streamed)) == expected["text_length"]
    else:
        reply = await asking
        assert summary_of(reply) == expected
        assert "".join(streamed) == reply.text
        assert reply.usage.input_tokens > 0 < reply.usage.output_tokens


async def test_a_recorded_stream_reads_the_same_with_crlf_and_in_pieces_of_any_size(server, recording):
    stream, expected = recording
    raw = b"".join(stream.chunks).replace(b"\n", b"\r\n")
    server.script = [Stream([raw[at : at + 61] for at in range(0, len(raw), 61)])]
    try:
        assert summary_of(await server.model(expected["format"])(hello())) == expected
    except ModelError as error:
        assert expected["error"] and expected["error"] in str(error)


@pytest.mark.parametrize("ending", ["drop", "end", "stall"])
async def test_a_recorded_stream_that_breaks_at_any_chunk_is_retried(server, recording, ending, skip_time):
    whole, expected = recording
    replies, stalls = [], []
    hooks = [
        after_model(lambda reply: replies.append(reply) or Abort("enough")),
        after(event="stall_timeout")(lambda t: stalls.append(t)),
    ]
    limits = Limits(retry_delay=0, model_timeout=None)
    agent = Agent(server.model(expected["format"]), hooks=hooks, limits=limits)
    for upto in places_in(whole):
        server.script = [Stream(whole.chunks, upto, ending), whole]
        del replies[:], stalls[:], server.requests[:]
        async with agent.session() as session:
            turn = await session.send("Hello")
            if ending == "stall":
                await stall_is_reached(server)
                while not (stalls or turn.done):
                    await skip_time(301)
                await happens(server.hung_up)
            result = await turn.result()
        if expected["error"]:
            assert result.outcome == "failed" and expected["error"] in result.error, upto
        else:
            assert [summary_of(reply) for reply in replies] == [expected], upto
        only_the_closing_is_missing = upto >= len(whole.chunks) - 2
        assert len(server.requests) == 2 or only_the_closing_is_missing, upto


async def test_a_recorded_reply_goes_back_to_its_api_whole_and_to_the_others_bare(server, recording, api):
    stream, expected = recording
    server.script = [stream, "Fine."]
    first = await Agent(server.model(expected["format"])).run("Hello")
    second = await Agent(server.model(api)).run("And then?", history=first.messages)
    assert (second.text, server.refused) == ("Fine.", [])
    sent = as_text(history_in(server.requests[-1]))
    for seal in _seals(first.messages[1].blocks if len(first.messages) > 1 else ()):
        assert (seal in sent) == (api == expected["format"])


def _seals(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        if key in ("signature", "data", "encrypted_content"):
            yield inner
        elif isinstance(inner, dict | list):
            yield from _seals(inner)
