import contextvars

import anyio
import pytest
import structlog.testing

from reactor import Agent, BuildError, MemoryJournal, ToolCall, around_turn
from reactor.testing import ScriptedModel

label = contextvars.ContextVar("label", default="")


def noting(name, log):
    def hook(ctx):
        log.append(f"{name} begins {ctx.turn_messages[0].text}")
        label.set(label.get() + name)
        result = yield
        log.append(f"{name} ends {result and result.outcome}")

    return around_turn(hook)


async def test_hooks_nest_and_what_they_set_is_seen_by_that_turns_work_alone():
    def read() -> str:
        return label.get()

    log, model = [], ScriptedModel(ToolCall(name="read"), "done", repeat=True)
    async with Agent(model, tools=[read], hooks=[noting("a", log), noting("b", log)]).session() as session:
        for text in "12":
            await session.send(text)
    assert [message.text for message in session.messages if message.role == "tool"] == ["ab", "ab"]
    assert log[:5] == ["a begins 1", "b begins 1", "b ends done", "a ends done", "a begins 2"]
    assert label.get() == ""


@pytest.mark.parametrize(("journal", "end"), [(MemoryJournal, "None"), (lambda: None, "interrupted")])
async def test_a_hook_ends_once_when_the_session_closes_in_mid_turn(clock, journal, end):
    log = []
    with anyio.move_on_after(1):
        await Agent(ScriptedModel("done", delay=5), hooks=[noting("a", log)]).run("go", journal=journal())
    assert log == ["a begins go", f"a ends {end}"]


async def test_a_hook_that_raises_is_logged_and_the_turn_goes_on():
    @around_turn
    def broken(ctx):
        yield 1 / 0

    with structlog.testing.capture_logs() as logs:
        result = await Agent(ScriptedModel("done"), hooks=[broken]).run("go", log=structlog.get_logger())
    assert result.outcome == "done" and [line["event"] for line in logs].count("reactor.hook_failed") == 1


def test_a_function_that_is_not_a_generator_is_refused():
    with pytest.raises(BuildError, match="plain generator"):
        around_turn(lambda ctx: None)
