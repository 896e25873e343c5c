"""Replay's speed beside `json.loads`, and its memory on large logs: `replay [MEGABYTES [FORMAT...]]`."""

import asyncio
import gc
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from reactor import Agent, Reply, ToolCall, Usage, load
from reactor_handlers.logs import replay
from tests.handlers.logs.runs import json_logger
from tests.handlers.logs.transcripts import as_text, calls, claude_code, codex, result, says, user

ROUNDS_IN_A_TURN = 10
RESULT = "A line of a file that a tool has read.\n" * 50
# Its own peak, which `ru_maxrss` is not: that starts from the parent's.
_PEAK = """
import sys
from reactor_handlers.cli import main
try:
    main(["replay", sys.argv[1]])
finally:
    with open("/proc/self/status", encoding="utf-8") as status:
        print(next(line.split()[1] for line in status if line.startswith("VmHWM")), file=sys.stderr)
"""


async def run(enough, text, **options):
    """Turns of tool rounds, each with its own call id and arguments, until there is enough."""
    serial = itertools.count()

    async def read(page: int) -> str:
        return text

    async def model(request):
        if (n := next(serial)) % (ROUNDS_IN_A_TURN + 1) == ROUNDS_IN_A_TURN:
            return Reply("Done.", usage=Usage(900, 20))
        return Reply(tool_calls=[ToolCall(f"call_{n:024}", "read", {"page": n})], usage=Usage(900, 20))

    async with Agent(model, tools=[read]).session(**options) as session:
        while not enough(session):
            (await (await session.send("Read on.")).result()).check()


def speed(folder):
    for name, text in (("short results", "ok"), ("2 KB results", RESULT)):
        path = folder / f"{name}.jsonl"
        asyncio.run(run(lambda session: len(session.messages) > 20_000, text, journal=path))
        lines = path.read_bytes().splitlines()

        def parse(lines=lines):
            for line in lines:
                json.loads(line)

        works = {"json.loads": parse, "load": lambda p=path: load(p), "replay": lambda p=path: replay(p)}
        best = dict.fromkeys(works, float("inf"))
        for _, (label, work) in itertools.product(range(7), works.items()):
            gc.collect()
            start = time.process_time()
            work()
            best[label] = min(best[label], time.process_time() - start)
        floor = best["json.loads"]
        print(f"a journal of {len(lines):,} records, {name}:")
        for label, seconds in best.items():
            print(f"  {label:10} {seconds / len(lines) * 1e6:6.2f} us each  {seconds / floor:.2f}x")


def write_journal(path, size):
    asyncio.run(run(lambda _: path.stat().st_size >= size, RESULT, journal=path))


def write_structlog(path, size):
    out, log = json_logger()
    asyncio.run(run(lambda session: len(session.messages) > 200, "ok", log=log, id="SESSION"))
    text = out.getvalue()
    _repeat(path, size, lambda n: text.replace("SESSION", f"{n:032}"))


def write_transcript(write):
    rounds = [each for n in range(ROUNDS_IN_A_TURN) for each in (calls(f"TURN_{n}"), result(f"TURN_{n}"))]
    lines = [line for line in write([user(), *rounds, says()]) if line["type"] != "session_meta"]
    for line in lines:
        if "uuid" in line:
            parent = line["parentUuid"]
            line["parentUuid"] = f"TURN{parent}" if parent else f"BEFOREu{len(lines)}"
            line["uuid"], line["message"]["id"] = f"TURN{line['uuid']}", f"TURN{line['uuid']}"
    text = as_text(lines).replace("found", json.dumps(RESULT)[1:-1])
    return lambda path, size: _repeat(
        path, size, lambda n: text.replace("TURN", f"{n + 1:024}").replace("BEFORE", f"{n:024}")
    )


def _repeat(path, size, piece):
    with path.open("w", encoding="utf-8") as file:
        for n in itertools.takewhile(lambda _: file.tell() < size, itertools.count()):
            file.write(piece(n))


WRITERS = {
    "journal": write_journal,
    "structlog": write_structlog,
    "claude-code": write_transcript(claude_code),
    "codex": write_transcript(codex),
}


def memory(folder, megabytes, formats):
    for format in formats:
        WRITERS[format](path := folder / "large.jsonl", megabytes * 2**20)
        start = time.perf_counter()
        done = subprocess.run([sys.executable, "-c", _PEAK, path], capture_output=True, text=True, check=True)
        seconds, peak = time.perf_counter() - start, int(done.stderr.split()[-1]) / 1024
        print(
            f"{format} {megabytes} MB: peak {peak:.0f} MB, {seconds:.0f} s; {done.stdout.splitlines()[-1]}",
            flush=True,
        )
        path.unlink()


if __name__ == "__main__":
    megabytes = int(sys.argv[1]) if sys.argv[1:] else 1024
    with tempfile.TemporaryDirectory() as scratch:
        if not sys.argv[2:]:
            speed(Path(scratch))
        if megabytes and sys.platform == "linux":
            memory(Path(scratch), megabytes, sys.argv[2:] or WRITERS)
