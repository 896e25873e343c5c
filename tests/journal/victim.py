"""A process for the crash tests to kill. Its tools count their own starts outside the journal."""

import asyncio
import os
import signal
import sys
from pathlib import Path

from reactor import (
    Agent,
    FileJournal,
    JournalError,
    Limits,
    Machine,
    Reactor,
    Reply,
    ToolCall,
    tool,
)
from reactor.testing import VirtualClock

folder, script, *options = Path(sys.argv[1]), *sys.argv[2:]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class DyingJournal(FileJournal):
    """Kills the process half way through its nth write, or just after it."""

    def __init__(self, path, writes, torn):
        super().__init__(path)
        self.write, self.append_nowait, self.left, self.torn = self.append_nowait, self.dying, writes, torn

    def dying(self, seq, record):
        self.left -= 1
        if self.left == 0 and self.torn:
            with self.path.open("ab") as file:
                file.write(record[: len(record) // 2])
            die()
        self.write(seq, record)
        if self.left == 0:
            die()


async def pay(to: str) -> str:
    with (folder / "starts").open("a", encoding="utf-8") as starts:
        starts.write(f"{to}\n")
    if to == "killer" and "kill" in options:
        die()
    if to == "filler" and "fill" in options:
        import resource

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        room = (folder / "journal").stat().st_size + 20
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    return "paid"


async def model(request):
    if request.messages[-1].role == "tool":
        return Reply("Done")
    return Reply(tool_calls=[ToolCall("", "pay", {"to": name}) for name in script.split(",")])


async def converse():
    journal = folder / "journal"
    if "after" in options or "during" in options:
        journal = DyingJournal(journal, int(options[-1]), "during" in options)
    tools = [tool(pay, idempotent="idempotent" in options)]
    try:
        async with Agent(model, tools=tools, limits=Limits(max_parallel_tools=1)).session(
            journal=journal
        ) as session:
            await (await session.send("Pay them", id="only")).result()
    except JournalError as error:
        print(error)


async def wait(clock):
    builder = Machine.builder().initial("waiting").state("waiting", timeout=30).state("late", final=True)
    async with Reactor(builder.on("waiting", "timeout", "late").build(), journal=folder / "journal") as r:
        if "kill" in options:
            die()
        await r.wait_for("late")
    print(clock.now)


if script == "timer":
    clock = VirtualClock(epoch=float(options[-1]))
    clock.run(wait, clock)
else:
    asyncio.run(converse())
