import subprocess
import sys

import structlog
from structlog.testing import capture_logs

from reactor import Agent, after
from reactor.testing import ScriptedModel
from tests.agents import call


async def echo(text: str) -> str:
    return text


async def logged(**options):
    agent = Agent(ScriptedModel(call("echo", "c1", text="s3cret"), "s3cret"), tools=[echo])
    with capture_logs() as lines:
        await agent.run("s3cret", id="chat", **options)
    return lines


async def test_every_transition_is_one_log_event_with_its_ids():
    lines = await logged()
    assert [line["seq"] for line in lines] == [1, 2, 3, 4, 5, 6]
    wanted = {"session": "chat", "source": "TOOL_CALL", "trigger": "tool_result", "target": "THINKING"}
    assert lines[3].items() >= (wanted | {"call_id": "c1", "status": "ok", "turn": 1}).items()
    assert lines[-1]["outcome"] == "done"


async def test_text_and_arguments_are_logged_only_when_asked_for():
    assert "s3cret" not in repr(await logged())
    assert "s3cret" in repr(await logged(log_data=True))


def test_the_library_is_silent_and_light_until_the_host_asks():
    program = """
import sys, anyio, reactor
assert not {"click", "rich", "yaml", "trio", "reactor_handlers"} & set(sys.modules)
import structlog
async def model(request): return reactor.Reply("hi")
anyio.run(reactor.Agent(model).run, "hi")
assert not structlog.is_configured()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


async def test_a_failed_hooks_traceback_is_logged_as_text_so_that_no_renderer_shows_locals():
    with capture_logs() as lines:
        await Agent(ScriptedModel("s3cret"), hooks=[after(lambda t: 1 / 0, target="IDLE")]).run("s3cret")
    assert "ZeroDivisionError" in lines[-1]["exception"] and "exc_info" not in lines[-1]


async def test_a_broken_logger_does_not_stop_the_run():
    log = structlog.wrap_logger(None, processors=[lambda *_: 1 / 0])
    assert (await Agent(ScriptedModel("Hi")).run("Go", log=log)).text == "Hi"
