"""What passes between the scheduler and its shell: envelopes and rulings go in, commands come out.

All of it is immutable data. `scheduler.py` says when each is used.
"""

from typing import Any, Literal

from msgspec import Struct

from reactor.core.snapshot import Job, Snapshot, Step
from reactor.machine.types import Event, Route, Transition

Origin = Literal["raised", "abort", "due", "interrupt", "result", "timeout", "user"]


class Envelope(Struct, frozen=True, eq=False):
    """An event on its way through the scheduler.

    Attributes:
        event: The event.
        origin: Where it came from, which decides its queue.
        sender: The shell's handle on whoever waits for the event to be handled. None if nobody does.
        cause: The exception behind an event that reports a failure.
        next_token: A job that the event starts, and that the sending job's own task goes on to run.
        context: The sender's context variables, for the work that the event leads to.
        preempts: It is expected to leave the current state. The scheduler sets this.
    """

    event: Event
    origin: Origin
    sender: Any = None
    cause: BaseException | None = None
    next_token: str | None = None
    context: Any = None
    preempts: bool = False

    @property
    def blocks_new_work(self) -> bool:
        """Whether no job may start until this event has been taken."""
        return self.preempts or self.origin in ("interrupt", "abort")


class Ruling(Struct, frozen=True):
    """What the `before` hooks made of an event.

    Attributes:
        event: The event to take. If the hooks denied it, aborted or failed, this is the event that says so.
        replaced: A hook changed the event's data.
        refused: `event` is a denial or an abort, in place of the original.
        abort: An abort to take next. It is for events that cannot be refused.
        cause: The exception of a hook that failed, if `event` reports the failure.
        error: The exception of a hook that failed, if no event can report it. `event` is not taken.
    """

    event: Event
    replaced: bool = False
    refused: bool = False
    abort: Event | None = None
    cause: BaseException | None = None
    error: BaseException | None = None


class RunBeforeHooks(Struct, frozen=True):
    """Run the route's `before` hooks, then call `before_hooks_finished`."""

    event: Event
    route: Route
    transition: Transition[Any]


class CancelBeforeHooks(Struct, frozen=True):
    """Cancel the `before` hooks that are running. Report nothing more about them."""


class Write(Struct, frozen=True):
    """Append a step's record to the journal, if there is one, then call `written`.

    Attributes:
        envelope: The event that led to the step.
        before: The snapshot before the step.
        step: The step.
        data: The event's data as JSON, or empty if the record leaves it out. None if it was not encoded,
            because the run has no journal.
        replaced: A hook changed the data.
        error: Why the event took no row. The scheduler reports it once the record is written.
    """

    envelope: Envelope
    before: Snapshot[Any]
    step: Step[Any]
    data: bytes | None
    replaced: bool = False
    error: BaseException | None = None


class RunCallbacks(Struct, frozen=True):
    """Run the route's `on_exit`, row and `on_enter` callbacks, then call `callbacks_finished`."""

    route: Route
    transition: Transition[Any]


class RunAfterHooks(Struct, frozen=True):
    """Run the route's `after` hooks, then call `after_hooks_finished` with the envelope."""

    envelope: Envelope
    route: Route
    transition: Transition[Any]


class DetachAfterHooks(Struct, frozen=True):
    """Later events no longer wait for the `after` hooks that are running. Let them finish."""


class StartJob(Struct, frozen=True):
    """Start a job. Call `job_ended` when it ends."""

    token: str
    job: Job


class CancelJob(Struct, frozen=True):
    """Cancel a job, if it is still running."""

    token: str


class ContinueJob(Struct, frozen=True):
    """The task of the job `token` now runs the job `next_token`."""

    token: str
    next_token: str


class Handled(Struct, frozen=True):
    """The scheduler has finished with an event. Answer its sender: with `error`, if there is one."""

    envelope: Envelope
    error: BaseException | None = None


class LogDeclined(Struct, frozen=True):
    """No row took an event, and it has no sender to tell. Log that."""

    state: str
    event: str


class Fail(Struct, frozen=True):
    """End the run with this error."""

    error: BaseException


Command = (
    RunBeforeHooks | CancelBeforeHooks | Write | RunCallbacks | RunAfterHooks | DetachAfterHooks
    | StartJob | CancelJob | ContinueJob | Handled | LogDeclined | Fail
)  # fmt: skip
