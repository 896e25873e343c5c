"""The strict server must really refuse: each case breaks one rule in a request that it accepts."""

import pytest

from reactor import Agent
from tests.strict_server import APIS, Answer, StrictServer, refusals

# The API, where in the history, the new value (or ... to remove it), and words of the refusal.
BREAKS = [
    ("openai-chat", [2], ..., "has no result"),
    ("openai-chat", [1], ..., "answers no open call"),
    ("openai-chat", [2], {"role": "user", "content": "Hi"}, "very next messages"),
    ("openai-chat", [1, "tool_calls"], [], "empty array"),
    ("openai-chat", [0, "content"], None, "null only"),
    ("openai-chat", [1, "tool_calls", 0, "id"], "x" * 41, "1 to 40"),
    ("openai-chat", [1, "tool_calls", 0, "function", "arguments"], "{", "not JSON"),
    ("openai-chat", [2, "content"], [{"type": "image_url"}], "cannot hold"),
    ("openai-responses", [4], ..., "no tool output"),
    ("openai-responses", [3], ..., "no open call"),
    ("openai-responses", [1], ..., "required reasoning item"),
    ("openai-responses", [slice(2, None)], ..., "required following item"),
    ("openai-responses", [1, "encrypted_content"], ..., "not persisted"),
    ("openai-responses", [1, "encrypted_content"], "sealed:other", "not be verified"),
    ("anthropic", [2], ..., "has no result"),
    ("anthropic", [0], ..., "the first must"),
    ("anthropic", [2, "content", slice(0)], [{"type": "text", "text": "Hi"}], "must come first"),
    ("anthropic", [1, "content", 1, "text"], " ", "non-whitespace"),
    ("anthropic", [1, "content", 2, "id"], "a:b", "does not match"),
    ("anthropic", [1, "content", 0, "thinking"], "Edited.", "Invalid `signature`"),
    ("anthropic", [0, "content"], "Edited.", "different conversation"),
    ("anthropic", [1, "content", slice(1, None)], ..., "final block"),
    ("anthropic", [2, "content", 0, "content"], [], "cannot be empty"),
]


@pytest.mark.parametrize("api", APIS)
async def test_a_request_that_breaks_a_rule_is_refused(api):
    for _, (*path, last), value, words in (each for each in BREAKS if each[0] == api):
        with StrictServer(Answer("Looking.", [("unknown", {})], "Hm."), "Done.") as server:
            assert (await Agent(server.model(api)).run("Go.")).text == "Done."
        body = server.requests[-1].body
        place = body.get("input") or body["messages"]
        for step in path:
            place = place[step]
        if value is ...:
            del place[last]
        else:
            place[last] = value
        assert words in " ".join(refusals(api, body))
