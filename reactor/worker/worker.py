"""`Worker`: carries out a run's orders, with the agent's own model, tools and hooks."""

import contextvars
import functools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import anyio

from reactor.agent import work
from reactor.agent.agent import Agent
from reactor.agent.driver import AgentDriver
from reactor.agent.pure.conversation import Conversation
from reactor.agent.pure.endings import OUTCOMES
from reactor.core import Job, Snapshot, resolve
from reactor.errors import BuildError, JournalError, ReactorWarning
from reactor.journal.codec import decode, encode
from reactor.journal.store import Store
from reactor.machine.parts import Event
from reactor.runtime.backends import current_backend
from reactor.runtime.driver import Work
from reactor.runtime.log import bound_log, log_step
from reactor.runtime.ruling import rule
from reactor.runtime.tasks import Crew, Task, is_failure
from reactor.runtime.verdicts import HookFailure, call_hook, maybe_await
from reactor.worker.follower import Follower
from reactor.worker.site import RemoteSite
from reactor.worker.wire import Errand, Link, Made, Profile, Report, pack

KEPT_SESSIONS = 256
PAUSES_BETWEEN_READS = (0.25, 0.5, 1, 2, 4)


class Worker:
    """Any number of workers may serve the same sessions, if they share the store.

    Args:
        agent: The agent.
        store: Where the sessions' journals are.
        deps: Called with the session's id before each job, for `ctx.deps`. It may be async.
        log: A structlog logger. By default the host's, if it has configured structlog.
    """

    def __init__(
        self, agent: Agent[Any], store: Store, deps: Callable[[str], Any] | None = None, log: Any = None
    ) -> None:
        if deps is not None and not callable(deps):
            raise BuildError("each worker builds its own deps, so deps is a function of the session's id")
        if agent._around_turn:
            message = "around_turn hooks do not run on workers, since a turn is in no one process"
            warnings.warn(message, ReactorWarning, stacklevel=2)
        self._agent, self._store, self._deps, self._log = agent, store, deps, log
        self._driver = driver = AgentDriver(agent, None, None, True)
        self._hooks = hooks = agent._transition_hooks
        self._followers: OrderedDict[str, Follower] = OrderedDict()
        self._profile = Profile(
            agent._settings,
            sorted(hooks.deciding),
            sorted({(route.source, route.row.event) for route in hooks.after}),
            [name for name in agent.machine.events if driver.deniable(Event(name))],
        )

    async def open(self, session: str) -> tuple[int, bytes]:
        """How many records a new `Run` must be given, and its profile."""
        return len(await self._store.journal(session).read()), encode(self._profile)

    async def perform(
        self, session: str, order: bytes, link: Link, suspended: Callable[[], bool] = bool
    ) -> bytes:
        """Carry out an order's body, and return the outcome for `Run.finish`. Cancel it to stop the work.

        `suspended` then says whether it was the engine that stopped it, rather than the run.
        """
        errand: Errand = decode(order, Errand)
        if errand.kind == "write":
            return encode(await self._write(session, errand))
        if errand.kind == "observe":
            return encode(await self._observe(session, errand.seq))
        snapshot = await self._latest(session)
        if snapshot.seq < errand.seq:
            raise JournalError(
                f"session {session!r} lacks record {errand.seq}; do all workers share one store?"
            )
        if errand.kind == "decide":
            return encode(await self._decide(session, errand, snapshot))
        if (job := snapshot.plan.jobs.get(errand.token)) is None:  # It was cancelled on its way here.
            return encode(Report())
        journal, deadline = self._store.journal(session), self._deadline(snapshot, errand.token)
        place = Work(session, errand.token, journal.child(errand.token), deadline, suspended)
        site = RemoteSite(place, snapshot, link, functools.partial(self._latest, session))
        return encode(await self._work(site, job, errand))

    # The journal

    def _follow(self, session: str, records: Sequence[bytes]) -> Follower:
        follower = self._followers.pop(session, None)
        if follower is None or follower.header != records[0]:
            follower = Follower(records[0], f"session {session!r}")
        follower.catch_up(records)
        self._followers[session] = follower
        if len(self._followers) > KEPT_SESSIONS:
            self._followers.popitem(last=False)
        return follower

    async def _read(self, session: str) -> Sequence[bytes]:
        """It is tried again here, since an order that must not start twice is not."""
        for pause in PAUSES_BETWEEN_READS:
            try:
                return _clean(await self._store.journal(session).read())
            except Exception:
                await anyio.sleep(pause)
        return _clean(await self._store.journal(session).read())

    async def _latest(self, session: str) -> Snapshot[Conversation]:
        return self._follow(session, await self._read(session)).snapshot

    async def _write(self, session: str, errand: Errand) -> Report:
        journal, first = self._store.journal(session), errand.seq + 1
        new = [bytes(record) for record in errand.records]
        old = _clean(await journal.open())
        try:
            if len(old) < first or old[first:] != new[: len(old) - first]:
                why = "do all workers share one store, which nothing else writes to?"
                return Report(fatal=f"{journal}: record {first} is not the one that this run expects; {why}")
            for seq, record in list(enumerate(new, first))[len(old) - first :]:
                await journal.append(seq, record)
        finally:
            with anyio.move_on_after(self._agent.limits.journal_timeout, shield=True):
                await journal.close()
        if log := self._log_for(session):
            records = old[:first] + new
            for seq in range(max(len(old), 1), len(records)):
                before, taken = self._step_to(session, records, seq)
                log_step(log, before.state, taken, self._driver.ids(before, taken), False)
        return Report(profile=self._profile)

    def _step_to(self, session: str, records: Sequence[bytes], seq: int) -> Any:
        if found := self._follow(session, records[: seq + 1]).step_to(seq):
            return found
        del self._followers[session]
        return self._follow(session, records[: seq + 1]).step_to(seq)

    def _log_for(self, session: str) -> Any:
        return bound_log(self._log, session, self._agent.machine.name)

    def _warn(self, session: str, failure: HookFailure) -> None:
        if log := self._log_for(session):
            log.warning("reactor.hook_failed", hook=str(failure.hook), exc_info=failure.cause)

    # Transition hooks

    async def _decide(self, session: str, errand: Errand, snapshot: Snapshot[Conversation]) -> Report:
        assert errand.event
        agent, event = self._agent, errand.event.unpack()
        found = resolve(agent.machine, snapshot, event, _now())
        if not found or not (hooks := self._hooks.before.get(found[0])):
            return Report()
        timeout = agent.limits.hook_timeout
        ruling = await rule(self._driver, hooks, event, found[1], timeout, lambda e: (pack(e).unpack(), b""))
        if ruling.failure:
            self._warn(session, ruling.failure)
        changed = None if ruling.event is event else pack(ruling.event)
        return Report(changed, replaced=ruling.replaced, then=pack(ruling.then) if ruling.then else None)

    async def _observe(self, session: str, seq: int) -> Report:
        _, taken = self._step_to(session, await self._read(session), seq)
        for hook in self._hooks.after.get(taken.route, ()):
            try:
                await call_hook(hook, (taken.transition,), self._agent.limits.hook_timeout)
            except HookFailure as failure:
                self._warn(session, failure)
        return Report()

    # Jobs

    async def _work(self, site: RemoteSite, job: Job, errand: Errand) -> Report:
        token, limits = errand.token, self._agent.limits
        crew, over, events = Crew(current_backend(), limits.cleanup_timeout), anyio.Event(), []

        def end_with(event: Event | None) -> None:
            events.append(event)
            over.set()

        async def do(_: Task) -> None:
            try:
                end_with(await self._do(site, job, errand))
            except BaseException as error:
                if not is_failure(error):
                    raise
                end_with(work.failure(job, error))

        async def listen(_: Task) -> None:
            await site.stall(limits.stall_timeout or 0)
            end_with(Event("stall_timeout"))

        bodies = [do, lambda _: site.keep_run_told()]
        bodies += [listen] if job.kind == "model" and limits.stall_timeout else []
        async with crew.backend.hosting():
            tasks = [crew.start(token, body, contextvars.copy_context()) for body in bodies]
            try:
                await over.wait()
                event, made = events[0], Made("".join(site.chunks), site.finished, site.spent)
            finally:
                for task in tasks:
                    task.cancel()
                await crew.join(lambda _: None)
                await site.join_threads(limits.tool_timeout)
        stopped = event is not None and event.name in OUTCOMES
        return Report(pack(event) if event else None, made if stopped else Made(spent=made.spent))

    async def _do(self, site: RemoteSite, job: Job, errand: Errand) -> Event | None:
        agent = self._agent
        if self._deps:
            site.deps = await maybe_await(self._deps(site.work.session_id))
        if errand.event:
            return await work.review_result(agent, site, job.subject.call, errand.event.unpack().data)
        if job.kind == "model":
            return await work.think(agent, site)
        if job.kind == "respond":
            return await work.respond(agent, site)
        if job.kind == "compact":
            return Event(
                "compacted", await work.summarise(agent, site, "request") if agent.compaction else None
            )
        if job.kind == "check":
            return await work.check_call(agent, site, job.subject)
        return await work.run_call(agent, site, job.subject.call)

    def _deadline(self, snapshot: Snapshot[Conversation], token: str) -> float | None:
        job, timers = snapshot.plan.jobs[token], snapshot.plan.timers.items()
        ends = [timer.deadline for key, timer in timers if self._driver.covers(key, timer, token, job)]
        return min(ends) - current_backend().epoch if ends else None


def _clean(lines: Sequence[bytes]) -> list[bytes]:
    """Records by their numbers, also from a file that an editor has saved."""
    return [record for line in lines if (record := line.strip())]


def _now() -> float:
    backend = current_backend()
    return backend.time() + backend.epoch
