"""`Worker`: carries out a run's orders, with the agent's own model, tools and hooks."""

import contextvars
import warnings
from collections.abc import Callable
from typing import Any

import anyio

from reactor.agent import work
from reactor.agent.agent import Agent
from reactor.agent.driver import AgentDriver
from reactor.agent.pure.conversation import Conversation
from reactor.agent.pure.endings import OUTCOMES
from reactor.core import Job, Snapshot, resolve
from reactor.core.codec import decode, encode
from reactor.errors import BuildError, Closed, ReactorWarning
from reactor.journal.store import Store
from reactor.machine.types import Event
from reactor.runtime.backends import current_backend
from reactor.runtime.driver import Work
from reactor.runtime.log import bound_log, log_step, log_warning
from reactor.runtime.ruling import rule
from reactor.runtime.tasks import Crew, Task, is_failure
from reactor.runtime.verdicts import HookFailure, call_hook, maybe_await
from reactor.worker.follower import Follower, records_in
from reactor.worker.site import RemoteSite
from reactor.worker.wire import Errand, Link, Made, Profile, Report, pack

KEPT_SESSIONS = 256


class _Copies:
    """One session on this worker. Hooks and the log lag behind the jobs, so each follows at its own pace."""

    def __init__(self, store: Store, session: str) -> None:
        self.journal = store.journal(session)
        self.current, self.observed, self.logged = (Follower(store.journal(session)) for _ in range(3))


class Worker:
    """Any number of workers may serve the same sessions, if they share the store.

    Args:
        agent: The agent.
        store: Where the sessions' journals are.
        deps: Called with the session's id before each job, for `ctx.deps`. It may be async.
        log: A structlog logger. By default the host's, if it has configured structlog.
    """

    def __init__(
        self, agent: Agent[Any], store: Store, *, deps: Callable[[str], Any] | None = None, log: Any = None
    ) -> None:
        if not isinstance(agent, Agent):
            raise BuildError(f"a worker serves an Agent, not {type(agent).__name__}")
        if deps is not None and not callable(deps):
            raise BuildError("each worker builds its own deps, so deps is a function of the session's id")
        if agent._around_turn:
            message = "around_turn hooks do not run on workers, since a turn is in no one process"
            warnings.warn(message, ReactorWarning, stacklevel=2)
        self._agent, self._store, self._deps, self._log = agent, store, deps, log
        self._driver = driver = AgentDriver(agent, None, None, True)
        self._hooks = hooks = agent._transition_hooks
        self._kept: dict[str, _Copies] = {}  # In order of their last use.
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
        self, session: str, order: bytes, link: Link, *, suspended: Callable[[], bool] = bool
    ) -> bytes:
        """Carry out an order's body, and return the outcome for `Run.finish`. Cancel it to stop the work.

        `suspended` then says whether it was the engine that stopped it, rather than the run.
        """
        errand: Errand = decode(order, Errand)
        if errand.kind == "write":
            return encode(await self._write(session, errand))
        if errand.kind == "observe":
            return encode(await self._observe(session, errand.seq))
        follower = self._copies(session).current
        snapshot = await follower.latest(errand.seq)
        job = snapshot.plan.jobs.get(errand.token)
        deadline = self._deadline(snapshot, errand.token) if job else None
        child = self._store.journal(session).child(errand.token)
        place = Work(session, errand.token, child, deadline, suspended)
        site = RemoteSite(place, snapshot, link, follower.latest)
        if errand.kind == "decide":
            return encode(await self._decide(site, errand, snapshot))
        # With no job, it was cancelled on its way here.
        return encode(await self._work(site, job, errand) if job else Report())

    # The journal

    def _copies(self, session: str) -> _Copies:
        copies = self._kept.pop(session) if session in self._kept else _Copies(self._store, session)
        self._kept[session] = copies
        if len(self._kept) > KEPT_SESSIONS:
            del self._kept[next(iter(self._kept))]
        return copies

    async def _write(self, session: str, errand: Errand) -> Report:
        copies, first = self._copies(session), errand.seq + 1
        journal, new = copies.journal, [bytes(record) for record in errand.records]
        start = max(errand.seq, 0)  # One record early, to see that the journal reaches this far.
        found = records_in(await journal.open(start))
        try:
            done = found[first - start :]  # By an attempt whose answer was lost.
            if start + len(found) < first or done != new[: len(done)]:
                why = "do all workers share one store, which nothing else writes to?"
                return Report(fatal=f"{journal}: record {first} is not the one that this run expects; {why}")
            for seq, record in enumerate(new[len(done) :], first + len(done)):
                await journal.append(seq, record)
        finally:
            with anyio.move_on_after(self._agent.limits.journal_timeout, shield=True):
                await journal.close()
        if log := self._log_for(session):
            for seq in range(max(first + len(done), 1), first + len(new)):
                before, taken = await copies.logged.step_to(seq)
                log_step(log, before.state, taken, self._driver.ids(before, taken), False)
        return Report(profile=self._profile)

    def _log_for(self, session: str) -> Any:
        return bound_log(self._log, session, self._agent.machine.name)

    def _warn(self, session: str, failure: HookFailure) -> None:
        if log := self._log_for(session):
            log_warning(log, "reactor.hook_failed", failure.cause, hook=str(failure.hook))

    # Transition hooks

    async def _decide(self, site: RemoteSite, errand: Errand, snapshot: Snapshot[Conversation]) -> Report:
        assert errand.event
        agent, event = self._agent, errand.event.unpack()
        found = resolve(agent.machine, snapshot, event, _now())
        if not found or not (hooks := self._hooks.before.get(found[0])):
            return Report()

        def replaced(new: Event) -> tuple[Event, bytes]:
            if new.name in work.REPLIES:  # If a later hook is cut short, this is the reply that is kept.
                site.hold(new.data)
            return pack(new).unpack(), b""

        async with anyio.create_task_group() as telling:
            telling.start_soon(site.keep_run_told)
            ruling = await rule(self._driver, hooks, event, found[1], agent.limits.hook_timeout, replaced)
            telling.cancel_scope.cancel()
        if ruling.failure:
            self._warn(site.work.session_id, ruling.failure)
        changed = None if ruling.event is event else pack(ruling.event)
        return Report(changed, replaced=ruling.replaced, then=pack(ruling.then) if ruling.then else None)

    async def _observe(self, session: str, seq: int) -> Report:
        _, taken = await self._copies(session).observed.step_to(seq)
        assert taken.route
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
        try:
            site.deps = await maybe_await(self._deps(site.work.session_id)) if self._deps else None
        except Exception as error:
            if log := self._log_for(site.work.session_id):
                log_warning(log, "reactor.deps_failed", error)
            if job.kind not in ("check", "tool"):
                raise
            # The model reads a call's error, and this one's text is about the host's own connections.
            raise Closed(f"the worker's deps failed with {type(error).__name__}") from None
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


def _now() -> float:
    backend = current_backend()
    return backend.time() + backend.epoch
