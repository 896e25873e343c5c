"""The five-row machine, with an async hook before and after, in Reactor, the floors and the peers."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable

Send = Callable[[str], Awaitable[object]]
ROWS = [
    ("IDLE", "user_message", "THINKING"),
    ("THINKING", "tool_needed", "TOOL_CALL"),
    ("TOOL_CALL", "tool_result", "THINKING"),
    ("THINKING", "ready_to_respond", "RESPONDING"),
    ("RESPONDING", "response_sent", "IDLE"),
]
STATES = ["IDLE", "THINKING", "TOOL_CALL", "RESPONDING"]
counts: defaultdict[str, int] = defaultdict(int)
consumers: list[asyncio.Task[None]] = []  # The loop holds its tasks only weakly.
blocks = contextlib.AsyncExitStack()


async def before() -> None:
    counts["before"] += 1


async def after() -> None:
    counts["after"] += 1


async def bare_machine() -> Send:
    table, state = {(source, event): target for source, event, target in ROWS}, "IDLE"

    async def send(event: str) -> None:
        nonlocal state
        target = table[state, event]
        await before()
        state = target
        await after()

    return send


async def queue_machine() -> Send:
    step, loop = await bare_machine(), asyncio.get_running_loop()
    queue: asyncio.Queue[tuple[str, asyncio.Future[object]]] = asyncio.Queue()

    async def consume() -> None:
        while True:
            event, done = await queue.get()
            done.set_result(await step(event))

    async def send(event: str) -> None:
        done = loop.create_future()
        queue.put_nowait((event, done))
        await done

    consumers.append(loop.create_task(consume()))
    return send


async def transitions_machine() -> Send:
    from transitions.extensions.asyncio import AsyncMachine

    machine = AsyncMachine(
        states=STATES,
        transitions=[[e, s, t] for s, e, t in ROWS],
        initial="IDLE",
        queued=True,
        auto_transitions=False,
        before_state_change=before,
        after_state_change=after,
    )
    return machine.trigger


async def statemachine_machine() -> Send:
    from statemachine import State, StateMachine

    class Machine(StateMachine):
        idle, thinking, tool_call, responding = State(initial=True), State(), State(), State()
        user_message = idle.to(thinking)
        tool_needed = thinking.to(tool_call)
        tool_result = tool_call.to(thinking)
        ready_to_respond = thinking.to(responding)
        response_sent = responding.to(idle)

        async def before_transition(self) -> None:
            counts["before"] += 1

        async def after_transition(self) -> None:
            counts["after"] += 1

    return Machine().send


async def reactor_machine() -> Send:
    import reactor

    hooks = [reactor.before(lambda _: before()), reactor.after(lambda _: after())]
    return (await blocks.enter_async_context(reactor.Reactor(reactor.FIVE_ROWS, hooks=hooks))).send


MACHINES = {
    "bare": bare_machine,
    "queue": queue_machine,
    "reactor": reactor_machine,
    "transitions": transitions_machine,
    "python-statemachine": statemachine_machine,
}
