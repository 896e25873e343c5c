"""`max_running`: a session works only while it has a slot.

A new turn waits in the inbox, accepted but not begun. A turn that is under way and has no slot, after a
restart or a wait for a person, has its jobs held back instead, and its timeouts moved by as long.
"""

from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import anyio

from reactor.agent.driver import AgentDriver, Approver
from reactor.agent.pure.conversation import Conversation
from reactor.agent.pure.inbox import WAKING
from reactor.core import Job, Snapshot, Step, Timer
from reactor.machine.five_rows import IDLE
from reactor.machine.types import Event
from reactor.runtime.mailbox import Letter
from reactor.runtime.tasks import Task

if TYPE_CHECKING:
    from reactor.agent.agent import Agent


def is_work(job: Job) -> bool:
    """Whether a job runs code here, rather than standing for a wait on a person or the host."""
    return job.kind != "approval" and not (job.kind == "tool" and job.subject.traits.host)


class Slots:
    """First come, first served."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._holders: set[SlottedDriver] = set()
        self._line: OrderedDict[SlottedDriver, None] = OrderedDict()

    def take(self, driver: "SlottedDriver") -> bool:
        """Whether it has a slot now. If not, it is in line, and will be told."""
        if driver in self._holders or len(self._holders) < self._count:
            self._holders.add(driver)
            return True
        self._line[driver] = None
        return False

    def leave(self, driver: "SlottedDriver") -> None:
        self._line.pop(driver, None)
        self._holders.discard(driver)
        while self._line and len(self._holders) < self._count:
            first, _ = self._line.popitem(last=False)
            self._holders.add(first)
            first.admit()

    def close(self) -> None:
        """Admit nobody else, so that a shutdown starts no turn only to cut it off."""
        self._count = 0


class SlottedDriver(AgentDriver):
    def __init__(self, agent: "Agent[Any]", deps: Any, approver: Approver | None, slots: Slots) -> None:
        super().__init__(agent, deps, approver, True)
        self._slots = slots
        self._admitted: anyio.Event | None = None  # There is one while jobs are held back.
        self._held_since = 0.0
        self._extra: dict[str, float] = {}  # Seconds added to timers, by token.

    def due(self, snapshot: Snapshot[Conversation]) -> Event | None:
        if _turn_is_next(snapshot) and not self._slots.take(self):
            return None
        return snapshot.plan.due

    async def work(self, job: Job, task: Task) -> Event | None:
        if is_work(job) and not self._slots.take(self):
            if self._admitted is None:
                self._admitted, self._held_since = anyio.Event(), self.loop.alarm.now()
            await self._admitted.wait()
        return await super().work(job, task)

    def deadline(self, token: str, timer: Timer) -> float | None:
        deadline = super().deadline(token, timer)
        if deadline is None or timer.event == "approval_timeout":
            return deadline
        return None if self._admitted else max(deadline, timer.deadline + self._extra.get(token, 0))

    def committed(
        self, before: Snapshot[Conversation], taken: Step[Conversation], letter: Letter | None
    ) -> None:
        super().committed(before, taken, letter)
        after = taken.snapshot
        if after.state == IDLE:
            # Between two turns it goes to the back of the line. Before its first, it keeps its place.
            finished = before.state != IDLE or not any(each.mode in WAKING for each in after.context.inbox)
        else:
            finished = self.at_rest(after) and not any(map(is_work, after.plan.jobs.values()))
        if finished:
            self._admitted = None
            self._slots.leave(self)

    def admit(self) -> None:
        loop = self.loop
        if self._admitted and not loop.closed:
            self._admitted.set()
            self._admitted, now = None, loop.alarm.now()
            waited = now - self._held_since
            self._extra = {token: self._extra.get(token, 0) + waited for token in loop.snapshot.plan.timers}
            loop.alarm.set(now)
        loop.pump.wake()


def _turn_is_next(snapshot: Snapshot[Conversation]) -> bool:
    inbox = snapshot.context.inbox
    return snapshot.state == IDLE and bool(inbox) and inbox[0].mode in WAKING
