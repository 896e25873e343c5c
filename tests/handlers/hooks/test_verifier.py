import threading

import anyio
import pytest

from reactor import Agent, BuildError, Limits, MemoryJournal, RunContext, ToolCall
from reactor.testing import ScriptedModel
from reactor_handlers.hooks import verifier


async def fix(ctx: RunContext) -> None:
    ctx.deps["fixed"] = True


async def test_a_false_done_is_sent_back_to_work_with_the_reason():
    seen = []

    @verifier
    async def is_fixed(reply, ctx):
        seen.append(reply.text)
        return None if ctx.deps else "test_add fails"

    model = ScriptedModel("Done!", ToolCall(name="fix"), "Done now.")
    result = await Agent(model, tools=[fix], hooks=[is_fixed]).run("go", deps={})
    assert (result.outcome, result.text, seen) == ("done", "Done now.", ["Done!", "Done now."])
    assert "test_add fails" in model.requests[1].messages[-1].text


@pytest.mark.parametrize("said", [False, "", "broken"])
async def test_each_turn_has_its_own_tries_and_the_last_ends_it(said):
    agent = Agent(ScriptedModel("Done!", repeat=True), hooks=[verifier(lambda reply: said, tries=2)])
    async with agent.session() as session:
        results = [await (await session.send("go")).result() for _ in range(2)]
    assert [(each.outcome, each.steps) for each in results] == [("aborted", 2)] * 2


async def test_tries_are_still_counted_after_a_restart(clock):
    def agent():
        return Agent(ScriptedModel("Done!", repeat=True, delay=10), hooks=[verifier(fails, tries=3)])

    async def fails(reply):
        return False

    journal = MemoryJournal()
    with anyio.move_on_after(25):
        await agent().run("go", journal=journal)
    second = agent()
    async with second.session(journal=journal) as session:
        assert (await session.turn.result()).outcome == "aborted"
    assert len(second.model.requests) == 1


async def test_a_sync_check_does_not_block_the_loop():
    check = verifier(lambda reply: threading.current_thread() is not threading.main_thread())
    assert (await Agent(ScriptedModel("Done!"), hooks=[check]).run("go")).outcome == "done"


@pytest.mark.parametrize(("seconds", "outcome"), [(500, "done"), (700, "failed")])
async def test_a_slow_check_is_bounded_by_its_own_timeout_alone(clock, seconds, outcome):
    async def slow(reply):
        await anyio.sleep(seconds)

    agent = Agent(ScriptedModel("Done!"), hooks=[verifier(slow)], limits=Limits(model_timeout=5))
    assert (await agent.run("go")).outcome == outcome


@pytest.mark.parametrize("check", [lambda reply: 1 / 0, lambda reply: 1, lambda reply: 0])
async def test_a_check_that_raises_or_returns_an_exit_status_is_never_a_pass(check):
    assert (await Agent(ScriptedModel("Done!"), hooks=[verifier(check)]).run("go")).outcome == "failed"


@pytest.mark.parametrize("build", [lambda: verifier(tries=0), lambda: verifier(lambda a, b: None)])
def test_a_malformed_verifier_is_refused(build):
    with pytest.raises(BuildError):
        build()
