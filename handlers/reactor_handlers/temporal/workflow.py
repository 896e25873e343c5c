"""The workflow: it keeps one session's `Run`, whose orders become activities and whose deadline a timer."""

import asyncio
import contextlib
import dataclasses
import functools
import json
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ApplicationError

from reactor import Busy, DataError, JournalError
from reactor.worker import Order, Run
from reactor_handlers.temporal.payloads import wrap

WORKFLOW, POST, QUERY, OPEN, PERFORM = "ReactorSession", "post", "status", "reactor_open", "reactor_perform"
OPENING = b"null"
_AGAIN = RetryPolicy(initial_interval=timedelta(seconds=0.1), maximum_interval=timedelta(seconds=10))
_ONCE = RetryPolicy(maximum_attempts=1)
_NO_LIMIT = timedelta(days=3650)  # The table's own timers end work, and heartbeats find a lost worker.


@dataclasses.dataclass(frozen=True)
class Pace:
    """The settings of the worker that opens a run. See `temporal_worker`."""

    lost_after: float
    idle_timeout: float
    max_history: int


# No sandbox: this is the pure core and nothing else, and none of the agent's code runs here.
@workflow.defn(name=WORKFLOW, sandboxed=False)
class SessionWorkflow:
    @workflow.init
    def __init__(self, session: str, handed_over_at: int | None) -> None:
        self._session = session
        self._run: Run | None = None
        self._failure: str | None = None
        self._activities: dict[str, workflow.ActivityHandle[RawValue]] = {}
        self._alarm: tuple[float, asyncio.Task[None]] | None = None
        self._changed = False

    @workflow.run
    async def run(self, session: str, handed_over_at: int | None) -> None:
        opened = await workflow.execute_activity(
            OPEN,
            session,
            result_type=RawValue,
            start_to_close_timeout=timedelta(minutes=1),
            retry_policy=_AGAIN,
        )
        head, *records = opened.payload.data.split(b"\n")
        told = json.loads(head)
        try:
            self._run = Run(
                session, records, json.dumps(told["profile"]).encode(), workflow.time(), handed_over_at
            )
        except JournalError as error:
            self._failure = f"session {session!r}: {error}"
        else:
            del opened, records
            await self._serve(self._run, Pace(**told["pace"]))
        if self._failure:
            await workflow.wait_condition(workflow.all_handlers_finished)
            raise ApplicationError(self._failure, type=JournalError.__name__, non_retryable=True)

    async def _serve(self, run: Run, pace: Pace) -> None:
        idle_since = None
        while not self._failure:
            self._changed, info = False, workflow.info()
            long = info.get_current_history_length() > pace.max_history
            run.winding_down = long or info.is_continue_as_new_suggested()
            start, cancel = run.advance(workflow.time())
            for key in cancel:
                self._activities[key].cancel()
            for order in start:
                self._start(run, order, pace)
            if run.drained and not workflow.all_handlers_finished():
                await workflow.wait_condition(lambda: self._changed or workflow.all_handlers_finished())
                continue
            if run.drained and run.winding_down:
                workflow.continue_as_new(args=[self._session, run.seq])
            idle_since = (idle_since or workflow.time()) if run.idle else None
            if idle_since and workflow.time() >= idle_since + pace.idle_timeout:
                return  # The journal has everything, and the next request starts another run.
            self._set_alarm(idle_since + pace.idle_timeout if idle_since else run.deadline)
            await workflow.wait_condition(lambda: self._changed)

    def _start(self, run: Run, order: Order, pace: Pace) -> None:
        self._activities[order.key] = handle = workflow.start_activity(
            PERFORM,
            wrap(self._session, order.body),
            result_type=RawValue,
            summary=order.key,
            start_to_close_timeout=_NO_LIMIT,
            heartbeat_timeout=timedelta(seconds=pace.lost_after),
            retry_policy=_AGAIN if order.repeatable else _ONCE,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
        handle.add_done_callback(functools.partial(self._finished, run, order.key))

    def _finished(self, run: Run, key: str, handle: "asyncio.Task[Any]") -> None:
        del self._activities[key]
        self._changed = True
        lost = handle.cancelled() or handle.exception() is not None
        try:
            run.finish(key, None if lost else handle.result().payload.data, workflow.time())
        except JournalError as error:
            self._failure = str(error)

    def _set_alarm(self, deadline: float | None) -> None:
        """Deadlines move at every step. An early wake-up is harmless, and costs less than a new timer."""
        if deadline is None or (self._alarm and self._alarm[0] <= deadline):
            return
        if self._alarm:
            self._alarm[1].cancel()
        self._alarm = deadline, asyncio.create_task(self._ring(deadline))

    async def _ring(self, deadline: float) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            await workflow.sleep(max(deadline - workflow.time(), 0.001))
            self._alarm, self._changed = None, True

    @workflow.update(name=POST)
    async def post(self, request: RawValue) -> RawValue:
        await workflow.wait_condition(lambda: bool(self._run or self._failure))
        if self._run and not self._failure:
            self.admit(request)
            ticket, self._changed = self._run.post(request.payload.data, workflow.time()), True
            await workflow.wait_condition(lambda: bool(ticket.answer or self._failure))
            if ticket.answer:
                return wrap(self._session, ticket.answer)
        raise ApplicationError(self._failure or "", type=JournalError.__name__)

    @post.validator
    def admit(self, request: RawValue) -> None:
        try:
            if self._run:
                self._run.admit(request.payload.data)
        except (Busy, DataError) as error:
            raise ApplicationError(str(error), type=type(error).__name__) from None

    @workflow.query(name=QUERY)
    def status(self, question: RawValue) -> RawValue:
        return wrap(self._session, self._run.query(question.payload.data) if self._run else OPENING)
