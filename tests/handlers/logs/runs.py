"""Real runs of a small agent, for their journals and logs."""

import io

import anyio
import structlog

from reactor import Agent, MemoryJournal, ModelError, Reply, ToolCall, Usage


async def wait(seconds: float) -> str:
    """Wait for a while."""
    await anyio.sleep(seconds)
    return f"waited {seconds:g}"


async def model(request):
    """Does as the user says: `wait 1 2` makes two calls, `think 5` takes that long, `loop` never stops."""
    start = max(index for index, message in enumerate(request.messages) if message.role == "user")
    command, *numbers = request.messages[start].text.split()
    usage = Usage(10, 2)
    if command == "loop" or (command == "wait" and request.messages[-1].role == "user"):
        calls = [ToolCall("c", "wait", {"seconds": float(each)}) for each in numbers]
        return Reply(tool_calls=calls, usage=usage)
    if command == "think":
        request.stream("Let me")
        await anyio.sleep(float(numbers[0]))
    if command == "fail":
        raise ModelError("overloaded", retryable=True)
    return Reply("Done.", usage=usage)


AGENT = Agent(model, tools=[wait])


def json_logger():
    out = io.StringIO()
    return out, structlog.wrap_logger(structlog.PrintLogger(out), [structlog.processors.JSONRenderer()])


async def record(*prompts, agent=AGENT, stop_after=None, journal=None, **options):
    """Each prompt is a turn. With `stop_after`, each is interrupted that many seconds in."""
    journal = journal or MemoryJournal()
    async with agent.session(journal=journal, **options) as session:
        for prompt in prompts:
            turn = await session.send(prompt)
            if stop_after:
                await anyio.sleep(stop_after)
                session.interrupt("enough")
            await turn.result()
    return journal


def text_of(journal):
    return b"".join(line + b"\n" for line in journal.records).decode()
