"""What the stock hooks and compaction do to a conversation leaves it one that every provider accepts."""

import pytest

from reactor import Agent, Limits
from reactor_handlers.compaction import compact_with
from reactor_handlers.hooks import Price, cost_budget, stop_loops, trim_results, verifier, wrap_up
from tests.strict_server import APIS, Answer, Failure, StrictServer

LOOK = Answer(calls=[("look", {}), ("look", {})], thinking="Let me look.")
ANSWER = Answer("Here it is.", thinking="Enough.")


async def look() -> str:
    return "nothing " * 100


@pytest.mark.parametrize("api", APIS)
async def test_a_warning_feedback_and_a_wrap_up_are_accepted_and_so_is_the_next_turn(api):
    checks = iter([False, True, True])
    hooks = [
        stop_loops(repeats=2),
        verifier(lambda reply: next(checks)),
        wrap_up(),
        trim_results(200),
        cost_budget(1, Price(1, 1)),
    ]
    with StrictServer(LOOK, LOOK, LOOK, ANSWER) as server:
        agent = Agent(server.model(api), tools=[look], hooks=hooks, limits=Limits(max_steps=5))
        async with agent.session() as session:
            results = [await (await session.send(text)).result() for text in ("look", "thanks")]
    assert ([(each.outcome, each.steps) for each in results], server.refused) == (
        [("done", 5), ("done", 1)],
        [],
    )
    assert "tool_choice" in server.requests[4].body


@pytest.mark.parametrize("api", APIS)
async def test_a_providers_overflow_is_compacted_and_the_shorter_request_accepted(api):
    overflow = Failure(400, {"type": "invalid_request_error", "message": "prompt is too long"})
    with StrictServer(LOOK, LOOK, LOOK, overflow, "The notes.", LOOK, ANSWER) as server:
        model = server.model(api)
        result = await Agent(model, tools=[look], compaction=compact_with(model)).run("look")
    assert (result.outcome, result.error) == ("done", None)
    # Anthropic refuses the kept thinking once, and its model then asks without it.
    assert len(server.refused) == (api == "anthropic")
    refused, _, shorter = (str(request.body) for request in server.requests[3:6])
    assert "The notes." in shorter and (refused.count("nothing"), shorter.count("nothing")) == (600, 200)
