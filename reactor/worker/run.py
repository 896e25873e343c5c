"""`Run`: a session's deterministic half. It has no clock and no I/O, and runs none of the agent's code."""

import contextlib
from collections.abc import Sequence

from msgspec.structs import replace

from reactor.agent import work
from reactor.agent.driver import AgentDriver
from reactor.agent.pure.conversation import Conversation
from reactor.agent.pure.events import Incoming, InitialContext, Stop
from reactor.agent.pure.inbox import is_repeat
from reactor.agent.pure.planning import resumed_event
from reactor.agent.pure.table import TURN_TABLE
from reactor.agent.saved import load
from reactor.agent.stamping import stamp
from reactor.core import Snapshot, Timer, begin, resolve, skip, step
from reactor.core.codec import decode, encode
from reactor.core.stepping import foresee, is_stale
from reactor.errors import Busy, Closed, DataError, JournalError
from reactor.machine.five_rows import IDLE, TOOL_CALL
from reactor.machine.types import INTERRUPT, Event
from reactor.runtime.mailbox import Letter, Mailbox, Origin
from reactor.runtime.writer import header_of, record_of
from reactor.worker import wire
from reactor.worker.orders import WORK, Orders
from reactor.worker.wire import Errand, Made, Order, Profile, Receipt, Report, Request, Status, Ticket

_ORIGINS: dict[str, Origin] = {
    "message_accepted": "user",
    INTERRUPT: "interrupt",
    **dict.fromkeys(("approved", "refused", "tool_result", "compacted", "approval_needed"), "result"),
}


class Run:
    """One session. After anything happens, call `advance`, and call it again at `deadline`.

    Args:
        session: The session's id.
        records: Its journal so far.
        profile: From `Worker.open`.
        now: Seconds since the epoch.
        handed_over_at: The `seq` of the `drained` run that this one continues. Otherwise, work that the
            journal leaves running is taken as cut off.

    Attributes:
        winding_down: Set it to have the run become `drained` as soon as no job is running.
    """

    def __init__(
        self, session: str, records: Sequence[bytes], profile: bytes, now: float, handed_over_at: int | None
    ) -> None:
        self.winding_down = False
        self._profile: Profile = decode(profile, Profile)
        self._mailbox = Mailbox()
        self._deciding: Letter | None = None
        self._made: dict[str, Made] = {}
        self._fired: set[str] = set()
        self._preempted: list[str] = []
        self._senders: dict[Letter, Ticket] = {}
        self._providers: dict[str, Ticket] = {}
        self._receipts: list[tuple[int, Ticket, Receipt]] = []
        saved = load(records).snapshot if records else None
        first = begin(TURN_TABLE, seed := InitialContext(self._profile.settings), now)
        self._snapshot: Snapshot[Conversation] = saved or first.snapshot
        self._orders, self._now = Orders(saved), max(now, self._snapshot.time)
        if saved is None:
            self._orders.write(header_of(TURN_TABLE, session, encode(seed), first), first.snapshot)
        elif saved.seq == handed_over_at:
            for token in saved.plan.jobs:
                self._order_job(token)
        else:
            self._resume()
            for token in saved.plan.jobs:
                self._cut_off(token)

    @property
    def seq(self) -> int:
        """The number of the last record that the journal holds."""
        return self._orders.seq

    @property
    def deadline(self) -> float | None:
        """When the next timer is due."""
        return min((timer.deadline for timer in self._timers().values()), default=None)

    @property
    def drained(self) -> bool:
        """Whether the journal holds everything, so that another run can take over."""
        return not (self._orders or self._mailbox or self._deciding or self._providers or self._preempted)

    @property
    def idle(self) -> bool:
        """Whether it is `drained` and no turn is running, so that it can simply end."""
        return self.drained and self._snapshot.state == IDLE

    def admit(self, request: bytes) -> None:
        """Check a request before `post`. It changes nothing.

        Raises:
            Busy: Try again shortly: the queue is full, or the run is about to hand over.
            DataError: It is not a request.
        """
        packed, c = decode(request, Request).event, self._snapshot.context
        if packed is None:
            return
        if packed.name not in _ORIGINS or not packed.data:
            raise DataError(f"{packed.name!r} cannot be sent to a session")
        data, limit = packed.unpack().data, c.settings.limits.max_queued
        if isinstance(data, Incoming) and data.mode != "reject" and not is_repeat(c, data):
            full = limit is not None and len(c.inbox) + len(self._mailbox.user) >= limit
            if full or (self.winding_down and not self._orders.any_of(*WORK, "decide")):
                raise Busy("the session has no room for a message now")

    def post(self, request: bytes, now: float) -> Ticket:
        """Take a request that `admit` let through. The ticket's `answer` is set once it is journalled."""
        asked: Request = decode(request, Request)
        ticket, self._now = Ticket(), max(now, self._now)
        if asked.event is None:
            if asked.made and any(job.token == asked.token for job in self._orders.running.values()):
                self._made[asked.token] = asked.made
            self._answer(ticket, Receipt(True))
        elif (event := asked.event.unpack()).name == "tool_result":
            token, waiting = f"tool:{event.data.call_id}", self._snapshot.context.host_calls
            if token in self._providers or all(call.id != event.data.call_id for call in waiting):
                self._answer(ticket, Receipt(False))
            else:
                self._providers[token] = ticket
                self._orders.add(Errand("provide", self._snapshot.seq, token, asked.event))
        else:
            if event.name == "approved":  # It may have waited for a worker until past the approval's timeout.
                self._ring()
            self._senders[self._post(event, _ORIGINS[event.name])] = ticket
        return ticket

    def query(self, question: bytes) -> bytes:
        """Answer a link's `query`. It changes nothing."""
        written = self._orders.written
        idle = written is not None and wire.is_idle(written)
        turn, c = decode(question, int), written.context if written else None
        over = c is not None and (turn > len(c.accepted) or c.endings.find(turn) is not None)
        alone = not any(errand.token.startswith("tool:") for errand in self._orders.dying.values())
        return encode(Status(self.seq, idle, over, alone))

    def finish(self, key: str, outcome: bytes | None, now: float) -> None:
        """Take what `Worker.perform` gave for an order, or None if it was lost or cancelled.

        Raises:
            JournalError: Something else has written to the journal. The run cannot go on.
        """
        self._now = max(now, self._now)
        if self._orders.dying.pop(key, None):
            return
        errand = self._orders.running.pop(key)
        if outcome is None:
            if errand.kind == "job":
                self._cut_off(errand.token)
            else:
                self._orders.again(errand)
            return
        report: Report = decode(outcome, Report)
        if report.fatal:
            raise JournalError(report.fatal)
        if report.profile:
            self._profile = report.profile
            self._orders.wrote()
        elif errand.kind == "decide":
            self._decided(report)
        elif errand.kind in WORK:
            self._worked(errand, report)

    def advance(self, now: float) -> tuple[list[Order], list[str]]:
        """Take every event that can be taken. Returns the orders to start and the keys of those to cancel."""
        self._now = max(now, self._now)
        while letter := self._next_letter():
            self._handle(letter)
        stopping = bool(self._mailbox.holds or (self._deciding and self._deciding.stops))
        if self._preempted and not stopping:  # Earlier events took away the row foreseen for the interrupt.
            while self._preempted:
                self._cut_off(self._preempted.pop())
            return self.advance(now)
        between_jobs = not self._orders.any_of(*WORK)
        changed = self._profile.settings != self._snapshot.context.settings
        if changed and between_jobs and self._snapshot.state != TOOL_CALL and not self._deciding:
            self._resume()
            return self.advance(now)
        while self._receipts and self._receipts[0][0] <= self.seq:
            _, ticket, receipt = self._receipts.pop(0)
            ticket.answer = encode(receipt)
        return self._orders.take(hold_jobs=stopping or (self.winding_down and between_jobs))

    # Events

    def _post(self, event: Event, origin: Origin) -> Letter:
        letter = Letter(event, origin)
        if origin in ("interrupt", "timeout") or event.name == "aborted":
            with contextlib.suppress(Exception):  # It is met again when the event is handled.
                if (survivors := foresee(TURN_TABLE, self._snapshot, event, self._now)) is not None:
                    letter.stops = True
                    ended = self._orders.cancel(lambda e: e.kind == "job" and e.token not in survivors)
                    self._preempted += [errand.token for errand in ended]
        self._mailbox.put(letter)
        return letter

    def _timers(self) -> dict[str, Timer]:
        """Only the worker hears a stall; and once a job has finished, its hooks have their own timeouts."""
        return {
            token: timer
            for token, timer in self._snapshot.plan.timers.items()
            if token not in self._fired
            and timer.event != "stall_timeout"
            and not self._made.get(token.rpartition("/")[0], Made()).finished
        }

    def _ring(self) -> None:
        for token, timer in sorted(self._timers().items(), key=lambda item: item[1].deadline):
            if timer.deadline <= self._now:
                self._fired.add(token)
                self._post(Event(timer.event, timer.data, token), "timeout")

    def _next_letter(self) -> Letter | None:
        self._ring()
        if letter := self._deciding:
            if letter.stops or not self._mailbox.has_stop():
                return self._mailbox.take_user(AgentDriver.unseen)
            self._orders.drop(lambda errand: errand.kind == "decide")
            self._deciding = None
            self._mailbox.overtake(letter, deniable := letter.event.name in self._profile.deniable)
            if not deniable:
                self._commit(self._stamped(letter.event), letter)
        return self._mailbox.take(self._snapshot.plan.due)

    def _handle(self, letter: Letter) -> None:
        snapshot, event = self._snapshot, letter.event
        if is_stale(snapshot, event):
            return self._commit(Event(event.name, None, event.token), letter)
        event = self._stamped(event)
        hooked = (snapshot.state, event.name) in self._profile.deciding
        if not (hooked and resolve(TURN_TABLE, snapshot, event, self._now)):
            return self._commit(event, letter)
        self._deciding = letter
        replying = (event.token or "") if event.name in work.REPLIES else ""
        self._orders.add(Errand("decide", snapshot.seq, replying, wire.pack(event)))

    def _decided(self, report: Report) -> None:
        letter, self._deciding = self._deciding, None
        assert letter
        event = report.event.unpack() if report.event else letter.event
        self._commit(self._stamped(event), letter, report.replaced)
        if report.then:
            self._post(report.then.unpack(), "raised")

    def _stamped(self, event: Event) -> Event:
        unbegun = {errand.token for errand, _ in self._orders.waiting if errand.kind == "job"}
        return stamp(self._snapshot.context, event, self._made, unbegun)

    def _commit(self, event: Event, letter: Letter | None = None, replaced: bool = False) -> None:
        before, taken = self._snapshot, None
        try:
            taken = step(TURN_TABLE, before, event, self._now)
        except Exception as error:
            if letter is None or letter.origin == "due":
                raise
            if letter.origin == "timeout":
                taken = skip(before, event, self._now)
            elif letter.origin == "result" and letter not in self._senders and event.token:
                failure = work.failure(before.plan.jobs[event.token], error)
                self._post(replace(failure, token=event.token), "raised")
        if taken:
            echo = letter and letter.origin == "due" and event.name in AgentDriver.echoes and not replaced
            data = b"" if event.data is None or echo else encode(event.data)
            observed = bool(taken.route) and (before.state, event.name) in self._profile.observed
            self._snapshot = taken.snapshot
            self._orders.write(record_of(taken, data, replaced), taken.snapshot, observed)
            self._retire(taken.cancel)
            for token in taken.start:
                self._order_job(token)
        if letter and (ticket := self._senders.pop(letter, None)):
            message = event.data.then if isinstance(event.data, Stop) else event.data
            number = (
                self._snapshot.context.accepted.find(message.id) if isinstance(message, Incoming) else None
            )
            self._answer(ticket, Receipt(bool(taken and taken.route), number))

    def _answer(self, ticket: Ticket, receipt: Receipt) -> None:
        self._receipts.append((self._snapshot.seq, ticket, receipt))

    def _resume(self) -> None:
        if event := resumed_event(self._snapshot.state, self._snapshot.context, self._profile.settings):
            self._commit(event)

    # Jobs

    def _order_job(self, token: str) -> None:
        job = self._snapshot.plan.jobs[token]
        if job.kind == "approval":  # A user's request answers it.
            return
        self._orders.add(Errand("job", self._snapshot.seq, token), job.idempotent)

    def _worked(self, errand: Errand, report: Report) -> None:
        made = report.made or Made()
        if report.event:
            event = replace(report.event.unpack(), token=errand.token)
            made = replace(made, finished=event.data) if event.name in work.REPLIES else made
            letter = self._post(event, "result")
            if errand.kind == "provide":
                self._senders[letter] = self._providers.pop(errand.token)
        self._made[errand.token] = made

    def _cut_off(self, token: str) -> None:
        job = self._snapshot.plan.jobs.get(token)
        if job and job.idempotent:
            self._order_job(token)
        elif job:
            error = Closed(f"the work {token!r} was cut off with its worker, and is not idempotent")
            self._post(replace(work.lost(job, error), token=token), "result")

    def _retire(self, tokens: Sequence[str]) -> None:
        plan, calls = self._snapshot.plan, self._snapshot.context.calls
        self._orders.drop(lambda errand: errand.kind in WORK and errand.token in tokens)
        self._fired.intersection_update(plan.timers)
        wanted = {*plan.jobs, *(f"tool:{call.call.id}" for call in calls)}  # A timed-out call has its usage.
        self._made = {token: made for token, made in self._made.items() if token in wanted}
        for token in tokens:
            if ticket := self._providers.pop(token, None):
                self._answer(ticket, Receipt(False))
