"""Holds many sessions in one pool, each in the middle of a tool, under a limit on open files. Linux only.

python -m tests.benchmarks.live_sessions [--sessions 10000] [--files 1024] [--store folder|sqlite|CONNINFO]
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anyio

from reactor import Agent, Reply, ToolCall, load
from tests.benchmarks.kills import store_in
from tests.benchmarks.process import open_files, resident_bytes

SECOND_WRITER = """
import asyncio, pathlib, sys, reactor
async def refused(path):
    journal = reactor.FileJournal(path)
    try:
        await journal.open()
    except reactor.JournalConflict:
        return True
    await journal.close()
    return False
async def main():
    print(sum([await refused(path) for path in pathlib.Path(sys.argv[1]).glob("*.jsonl")]))
asyncio.run(main())
"""


async def measure(count, folder, kind):
    go, all_waiting, waiting = anyio.Event(), anyio.Event(), 0

    async def wait():
        nonlocal waiting
        if (waiting := waiting + 1) == count:
            all_waiting.set()
        await go.wait()

    async def model(request):
        return Reply("Done.") if request.messages[-1].role == "tool" else Reply("", [ToolCall("c", "wait")])

    store, refused = store_in(folder, kind), count
    async with Agent(model, tools=[wait]).sessions(store, idle_timeout=None) as sessions:
        before, began = resident_bytes(), time.perf_counter()
        for number in range(count):
            async with sessions.open(f"s{number}") as session:
                await session.send("Wait.")
        await all_waiting.wait()
        print(f"{len(sessions)} live sessions, opened in {time.perf_counter() - began:.1f} s")
        print(f"{(resident_bytes() - before) / count / 1000:.1f} KB each; {open_files()} files open")
        if kind == "folder":
            refused = int(subprocess.check_output([sys.executable, "-c", SECOND_WRITER, store.path]))
            print(f"a second process was refused at {refused} of {count} journals")
        began, done = time.perf_counter(), 0
        go.set()
        for number in range(count):
            async with sessions.open(f"s{number}") as session:
                await session.wait_until_idle()
        print(f"all turns finished in {time.perf_counter() - began:.1f} s")
        for number in range(count):
            done += load(await store.journal(f"s{number}").read()).results[0].outcome == "done"
    print(f"{done} journals replay to a finished turn")
    return done == refused == count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=10_000)
    parser.add_argument("--files", type=int, default=1024)
    parser.add_argument("--store", default="folder")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (options.files, options.files))
    with tempfile.TemporaryDirectory() as name:
        sys.exit(not anyio.run(measure, options.sessions, Path(name), options.store))


if __name__ == "__main__":
    main()
