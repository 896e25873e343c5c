"""A Temporal worker for one agent: the workflow, and the two activities that do all of its work."""

import asyncio
import dataclasses
import json
import math
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import temporalio.worker
from temporalio import activity
from temporalio.client import Client
from temporalio.common import RawValue

from reactor import Agent, BuildError
from reactor.worker import Worker
from reactor_handlers.temporal.client import StoreLike, WorkflowLink, as_store, check_task_queue
from reactor_handlers.temporal.payloads import session_of, with_store, wrap
from reactor_handlers.temporal.workflow import OPEN, PERFORM, Pace, SessionWorkflow

SHORTEST_HISTORY = 50
# Journal writes are activities too. With Temporal's 100 slots, 100 waiting tools would halt every session.
ACTIVITY_SLOTS = 10_000


def temporal_worker(
    client: Client,
    store: StoreLike,
    agent: Agent[Any],
    *,
    task_queue: str,
    deps: Callable[[str], Any] | None = None,
    heartbeat: float = 1,
    lost_after: float = 20,
    idle_timeout: float = 60,
    max_history: int = 4000,
    log: Any = None,
    **options: Any,
) -> temporalio.worker.Worker:
    """A worker that serves this agent's sessions. Start it with `async with`, or `await worker.run()`.

    Args:
        client: A connected Temporal client.
        store: A store that every worker and client shares, or the path of a folder that they do.
        agent: The agent.
        task_queue: The task queue. Each agent has its own.
        deps: Called with the session's id before each job, for `ctx.deps`. It may be async.
        heartbeat: Seconds between running work's heartbeats, which is when it learns of an interrupt.
        lost_after: Seconds without a heartbeat, after which work is taken as lost with its worker.
        idle_timeout: Seconds that an idle session's workflow stays open. The next message starts another.
        max_history: Events in a workflow's history, after which it continues as new.
        log: A structlog logger. By default the host's, if it has configured structlog.
        options: Further arguments for Temporal's own `Worker`.
    """
    numbers = {"heartbeat": heartbeat, "lost_after": lost_after, "idle_timeout": idle_timeout}
    for name, value in (numbers | {"max_history": max_history}).items():
        if not isinstance(value, int | float):
            raise BuildError(f"{name} is a number, not {value!r}")
    if not 0 < heartbeat <= lost_after / 2 < math.inf:
        raise BuildError("heartbeat is a number of seconds above 0, and at most half of lost_after")
    if not 0 <= idle_timeout < math.inf:
        raise BuildError(f"idle_timeout is a number of seconds, 0 or more, not {idle_timeout!r}")
    if not max_history >= SHORTEST_HISTORY:
        raise BuildError(f"max_history is at least {SHORTEST_HISTORY} events, not {max_history!r}")
    check_task_queue(task_queue)
    store = as_store(store)
    client, worker = with_store(client, store), Worker(agent, store, deps=deps, log=log)
    pace = Pace(lost_after, idle_timeout, max_history)

    @activity.defn(name=OPEN)
    async def open_session(session: str) -> RawValue:
        records, profile = await worker.open(session)
        told = {"profile": json.loads(profile), "pace": dataclasses.asdict(pace)}
        return wrap(session, json.dumps(told).encode(), with_records=records)

    @activity.defn(name=PERFORM)
    async def perform(order: RawValue) -> RawValue:
        session = session_of(order)
        beating = asyncio.create_task(_beat(heartbeat))
        try:
            link = WorkflowLink(client, task_queue, session)
            outcome = await worker.perform(session, order.payload.data, link, suspended=_suspended)
            return wrap(session, outcome)
        finally:
            beating.cancel()

    defaults: dict[str, Any] = {
        "max_heartbeat_throttle_interval": timedelta(seconds=heartbeat),
        # How long a session waits for the worker that has it in memory, before any other may take it.
        "sticky_queue_schedule_to_start_timeout": timedelta(seconds=min(lost_after, 5)),
    }
    if not options.get("tuner"):
        defaults["max_concurrent_activities"] = ACTIVITY_SLOTS
    return temporalio.worker.Worker(
        client,
        task_queue=task_queue,
        workflows=[SessionWorkflow],
        activities=[open_session, perform],
        **defaults | options,
    )


async def _beat(seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        activity.heartbeat()


def _suspended() -> bool:
    why = activity.cancellation_details()
    return why is not None and not why.cancel_requested
