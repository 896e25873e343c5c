"""What the loop asks of the thing that it runs. The answers here are a plain machine's."""

import dataclasses
import inspect
from collections.abc import Callable
from contextvars import Context
from typing import TYPE_CHECKING, Any, Generic

import anyio
from msgspec.structs import replace

from reactor.core import Job, Snapshot, Step, Timer
from reactor.errors import describe, encodable
from reactor.journal.protocol import Journal
from reactor.machine.types import ABORTED, DENIED, FAILED, INTERRUPT, TIMEOUT, C, Event, name_of
from reactor.runtime.hooks import Abort, Verdict
from reactor.runtime.mailbox import Letter
from reactor.runtime.tasks import Task
from reactor.runtime.verdicts import HookFailure, maybe_await

if TYPE_CHECKING:
    from reactor.runtime.loop import Loop


@dataclasses.dataclass(frozen=True)
class Work:
    """Where a piece of work stands in its run.

    Attributes:
        session_id: The run's id.
        key: This work's name within the run. It is the same after a crash.
        journal: Where a child run should journal, so that a resume reopens it. None if the run has none.
        deadline: When a timeout will cancel this work, on anyio's clock. None if none will.
    """

    session_id: str
    key: str
    journal: Journal | None
    deadline: float | None
    _suspended: Callable[[], bool] = dataclasses.field(default=bool, repr=False, compare=False)

    @property
    def suspended(self) -> bool:
        """Whether the run closed with this work unfinished, as opposed to ending it: a deploy, not a Stop."""
        return self._suspended()


class Driver(Generic[C]):
    loop: "Loop[C]"

    unseen: tuple[str, ...] = ()
    """Book-keeping events: no hook sees them, so they are taken even while a hook waits."""

    echoes: tuple[str, ...] = ()
    """Due events whose data an earlier record holds, so theirs need not."""

    async def work(self, job: Job, task: Task) -> Event | None:
        """Do a job, and return the event that it ends with."""
        execute = self.loop.machine.states[job.owner or ""].execute
        assert execute is not None
        transition = replace(job.subject, work=self.loop.jobs.work_of(task.token))
        if is_async(execute):
            result = await execute(transition)
        else:
            result = await anyio.to_thread.run_sync(execute, transition, abandon_on_cancel=True)
            result = await maybe_await(result)
        if isinstance(result, str | None):
            return Event(result or "", None)
        if not isinstance(result, Event):
            raise TypeError(
                f"execute {name_of(execute)} returned {type(result).__name__}, not a name, an Event or None"
            )
        return result

    def due(self, snapshot: Snapshot[C]) -> Event | None:
        """The plan's due event. A driver that holds it back wakes the pump later."""
        return snapshot.plan.due

    def context_for(self, token: str) -> Context:
        """The context variables that a job starts with."""
        return self.loop.host_context

    def failure(self, token: str, error: BaseException) -> Event:
        """The event for work that raised, or whose result could not be used."""
        return Event(FAILED, describe(error), token)

    def lost(self, token: str, error: BaseException) -> Event:
        """The event for work that was cut off and may not start again."""
        return self.failure(token, error)

    def resumed(self, snapshot: Snapshot[C]) -> Event | None:
        """The event to take first on reopening a journal."""
        return None

    def abandoned(self) -> Event | None:
        """The last event of a run that closes with no journal to go on from."""
        return None

    def deniable(self, event: Event) -> bool:
        return event.name not in (INTERRUPT, TIMEOUT, FAILED, DENIED)

    def aborts(self, event: Event) -> bool:
        """Whether this result of one job is to end all the others."""
        return False

    def replacement(self, event: Event, value: Any) -> Any:
        """The event's data, given a hook's `Replace(value)`."""
        return value

    def refusal(self, event: Event, verdict: Verdict) -> Event:
        """The event that takes the place of one that a hook refused."""
        reason = encodable(str(verdict.reason))
        if isinstance(verdict, Abort):
            return Event(ABORTED, reason, event.token)
        return Event(DENIED, {"event": str(event.name), "reason": reason}, event.token)

    def hook_failed(self, event: Event, failure: HookFailure) -> Event:
        """The event that takes the place of one whose hook failed, unless the error is the sender's."""
        raise failure.cause

    def stamp(self, event: Event) -> Event:
        """Add what only the runtime knows."""
        return event

    def covers(self, timer_token: str, timer: Timer, token: str, job: Job) -> bool:
        """Whether this timer puts a deadline on this job."""
        return timer.owner in self.loop.machine.lineage(job.owner or "")

    def deadline(self, token: str, timer: Timer) -> float | None:
        """When a timer whose deadline has come should really fire. None for never."""
        return timer.deadline

    def committed(self, before: Snapshot[C], taken: Step[C], letter: Letter | None) -> None:
        """A step is journalled, and its effects are about to start."""

    def ids(self, before: Snapshot[C], taken: Step[C]) -> dict[str, Any]:
        """More fields for a step's log line. No user text."""
        return {}

    def outer_deadline(self) -> float | None:
        """When the work that this whole run is part of will be cancelled, on anyio's clock."""
        return None

    def closed(self) -> None:
        """The run has closed, and its work has ended."""

    def at_rest(self, snapshot: Snapshot[C]) -> bool:
        """Whether a block that ends normally may close now."""
        return True


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
