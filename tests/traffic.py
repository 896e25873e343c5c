"""Load on a pool that notes, outside its store, each message accepted and each tool started.

`audit` then holds the store to those notes, whatever was killed or restarted meanwhile.
"""

import itertools
import json
import random
from collections import Counter, defaultdict

import anyio

from reactor import Agent, JournalError, Recording, Reply, RunContext, ToolCall, load
from reactor.testing.promises import broken_promises

CLIENTS = 12


def note(path, *fields):
    # The newline comes first, so that a line that a kill cuts short spoils no other.
    with open(path, "ab", buffering=0) as file:
        file.write(b"\n" + json.dumps(fields).encode())


def notes(path):
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return [tuple(json.loads(line)) for line in lines if line.endswith('"]')]


def paying_agent(folder):
    async def pay(ctx: RunContext):
        note(folder / "started", ctx.session_id, ctx.call_id)
        await anyio.sleep(random.uniform(0, 0.02))
        return "paid"

    async def model(request):
        request.stream("Well")
        await anyio.sleep(random.uniform(0, 0.005))
        if request.messages[-1].role == "tool":
            return Reply("Well, that is done.")
        return Reply("Well", [ToolCall(f"c{len(request.messages)}-{n}", "pay") for n in range(2)])

    return Agent(model, tools=[pay])


async def client(sessions, folder, id, name):
    """Sends for ever. After an error it sends the same message again, as a careful caller would."""
    note(folder / "sessions", id)
    for number in itertools.count():
        text = f"{name}-{number}"
        when_busy = random.choices(["queue", "steer", "interrupt"], [8, 1, 1])[0]
        while True:
            try:
                async with sessions.open(id) as session:
                    turn = await session.send(text, id=text, when_busy=when_busy)
                    note(folder / "accepted", id, text)
                    if random.random() < 0.6:
                        await turn.result()
                break
            except JournalError:
                await anyio.sleep(0.05)
        await anyio.sleep(random.uniform(0, 0.01))


async def audit(store, folder):
    """Let a last pool finish what is left, opening no session itself. Returns the counts and the faults."""
    async with paying_agent(folder).sessions(store, shutdown_timeout=120):
        pass
    accepted, started = defaultdict(set), Counter(notes(folder / "started"))
    for id, text in notes(folder / "accepted"):
        accepted[id].add(text)
    faults = [f"call {call} started {times} times" for call, times in started.items() if times > 1]
    counts, statuses = Counter(accepted=sum(map(len, accepted.values())), started=len(started)), {}
    for (id,) in set(notes(folder / "sessions")):
        lines = await store.journal(id).read()
        saved = load(lines) if lines else None
        messages = saved.messages if saved else []
        heard = Counter(message.text for message in messages if message.role == "user")
        faults += [f"{id}: {text} was lost" for text in accepted[id] if text not in heard]
        faults += [f"{id}: {text} came {times} times" for text, times in heard.items() if times > 1]
        statuses |= {(id, message.call_id): message.status for message in messages if message.role == "tool"}
        if saved:
            faults += [f"{id}: {broken}" for broken in broken_promises(Recording(lines))]
            faults += [f"{id}: left in {saved.state}"] * (saved.state != "IDLE")
            counts["resumed"] += sum(record.event == "resumed" for record, _ in Recording(lines))
    faults += [
        f"call {call} started unrecorded" for call in started if statuses.get(call) in (None, "cancelled")
    ]
    faults += [
        f"call {call} never ran" for call, how in statuses.items() if how == "ok" and call not in started
    ]
    faults += [f"{id}: still due" for id in await store.due()]
    return counts, faults
