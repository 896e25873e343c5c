"""Keeps the running tasks and the alarm in line with the snapshot's plan."""

import functools
from typing import TYPE_CHECKING, Any

from reactor.core import Job, Step
from reactor.errors import Closed
from reactor.machine.types import Event
from reactor.runtime.driver import Work
from reactor.runtime.mailbox import Letter
from reactor.runtime.tasks import Task, is_failure, is_stopping

if TYPE_CHECKING:
    from reactor.runtime.loop import Loop


class Jobs:
    def __init__(self, loop: "Loop[Any]") -> None:
        self._loop = loop
        self.tasks: dict[str, Task] = {}
        self.pending: list[str] = []  # Journalled as started, but with no task yet.
        self._fired: set[str] = set()
        self._preempted: list[Task] = []

    def cancel(self, taken: Step[Any], sender: Letter | None) -> None:
        """Cancel what a step ends. This comes before the write, which cancelling never waits for."""
        for token in taken.cancel:
            if task := self.tasks.pop(token, None):
                if sender and sender.heir in taken.start and token == sender.event.token:
                    task.token = sender.heir
                    self.tasks[task.token] = task
                else:
                    task.cancel()

    def preempt(self, survivors: set[str]) -> None:
        """Cancel what an event that is still in the queue is going to end."""
        for token, task in self.tasks.items():
            if token not in survivors and not (task.done or task.cancelled):
                task.cancel()
                self._preempted.append(task)

    def lose(self, token: str, job: Job, why: str) -> None:
        if job.idempotent:
            self.pending.append(token)
        else:
            error = Closed(f"the work {token!r} was cut off by {why}, and is not idempotent")
            self._loop.post(Letter(self._loop.driver.lost(token, error), "result", error))

    def start(self) -> None:
        """Start the pending jobs and set the alarm. No new work starts while an interrupt is queued."""
        loop = self._loop
        plan = loop.snapshot.plan
        if loop.closed:
            return
        if (self.pending or self._preempted) and not (loop.mailbox.holds or loop.pump.stopping):
            while self._preempted:  # Events ahead of an interrupt can take away the row foreseen for it.
                task = self._preempted.pop()
                if self.tasks.get(task.token) is task:
                    del self.tasks[task.token]
                    self.lose(task.token, plan.jobs[task.token], "an interrupt")
            for token in self.pending:
                if token in plan.jobs and token not in self.tasks:
                    body = functools.partial(self._work, plan.jobs[token])
                    self.tasks[token] = loop.crew.start(token, body, loop.driver.context_for(token))
            self.pending.clear()
        if self._fired:
            self._fired.intersection_update(plan.timers)
        for token, timer in plan.timers.items():
            if timer.deadline < loop.alarm.deadline and token not in self._fired:
                loop.alarm.set(timer.deadline)

    def work_of(self, token: str) -> Work:
        loop = self._loop
        job = loop.snapshot.plan.jobs.get(token)
        timers = loop.snapshot.plan.timers.items()
        deadlines = [
            timer.deadline for key, timer in timers if job and loop.driver.covers(key, timer, token, job)
        ]
        deadline = min(deadlines) - loop.alarm.now() + loop.backend.time() if deadlines else None
        if (outer := loop.driver.outer_deadline()) is not None:
            deadline = outer if deadline is None else min(deadline, outer)
        journal = None if loop.journal is None else loop.journal.child(token)
        return Work(
            loop.id, token, journal, deadline, lambda: loop.closed and token in loop.snapshot.plan.jobs
        )

    def ring(self, now: float) -> None:
        loop = self._loop
        for token, timer in sorted(loop.snapshot.plan.timers.items(), key=lambda item: item[1].deadline):
            deadline = timer.deadline if timer.deadline > now else loop.driver.deadline(token, timer)
            if token in self._fired or deadline is None:
                continue
            if deadline > now:
                loop.alarm.set(deadline)
            else:
                self._fired.add(token)
                loop.post(Letter(Event(timer.event, timer.data, token), "timeout"))

    async def _work(self, job: Job, task: Task) -> None:
        loop, cause = self._loop, None
        try:
            event = await loop.driver.work(job, task)
        except BaseException as error:
            if is_stopping(error):
                raise
            if not is_failure(error):
                return loop.fail(error)
            event, cause = loop.driver.failure(task.token, error), error
        task.done = True
        if event and not loop.closed:
            loop.post(Letter(Event(event.name, event.data, task.token), "result", cause))
