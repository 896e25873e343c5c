"""Connects the loop to an agent: which code does each job, and what hooks' verdicts mean for a turn."""

import copy
import threading
from collections.abc import Callable
from contextvars import Context
from typing import TYPE_CHECKING, Any

import anyio
from msgspec.structs import replace

from reactor.agent import validation, work
from reactor.agent.around import Around
from reactor.agent.context import Parent, RunContext
from reactor.agent.feed import Feed
from reactor.agent.pure import calls
from reactor.agent.pure.conversation import Call, Conversation
from reactor.agent.pure.events import Answer, Approval, Denial, Stop
from reactor.agent.pure.inbox import MESSAGES
from reactor.agent.pure.messages import Reply, ToolResult, Usage, UserMessage
from reactor.agent.pure.planning import COMPACTING, resumed_event
from reactor.agent.result import result_of
from reactor.agent.site import Finished, LiveSite
from reactor.agent.stamping import stamp
from reactor.core import Job, Snapshot, Step, Timer
from reactor.errors import encodable
from reactor.machine.five_rows import IDLE, TOOL_CALL
from reactor.machine.types import Event
from reactor.runtime.driver import Driver, is_async
from reactor.runtime.hooks import Abort, Deny, Verdict
from reactor.runtime.mailbox import Letter
from reactor.runtime.tasks import Task
from reactor.runtime.verdicts import HookFailure, maybe_await

if TYPE_CHECKING:
    from reactor.agent.agent import Agent

Approver = Callable[[Approval], Any]
_NO_USAGE = Usage()


class AgentDriver(Driver[Conversation]):
    unseen = ("message_accepted", "resumed")
    echoes = MESSAGES

    def __init__(
        self,
        agent: "Agent[Any]",
        deps: Any,
        approver: Approver | None,
        attended: bool,
        parent: Parent | None = None,
    ) -> None:
        self.agent, self.deps = agent, deps
        self._approver, self._attended = approver, attended
        self._parent, self._charged = parent, _NO_USAGE
        site = parent._site if isinstance(parent, RunContext) else None
        self.parent_site = site if isinstance(site, LiveSite) else None
        if self.parent_site:
            self.parent_site.child = self
        self._around: Around | None = None
        self.feed = Feed(self)
        self.sites: dict[str, LiveSite] = {}
        self.threads: set[threading.Event] = set()
        self.causes: dict[int, BaseException] = {}  # The exception behind the latest failed turn.
        self.last_compaction: Event | None = None
        self._unbegun: set[str] = set()
        self._contexts: dict[int, Context] = {}

    # Jobs

    async def work(self, job: Job, task: Task) -> Event | None:
        agent, kind = self.agent, job.kind
        if kind == "approval":
            return await self._approve(job.subject)
        site = LiveSite(self, task)
        if not (kind == "tool" and job.subject.traits.host):  # That call's site comes with its result.
            self.sites[task.token] = site
        if kind == "model":
            return await work.think(agent, site)
        if kind == "respond":
            return await work.respond(agent, site)
        if kind == "compact":
            summary = await work.summarise(agent, site, "request") if agent.compaction else None
            return Event("compacted", summary)
        state: Call = job.subject
        call = state.call
        if kind == "check":
            checked = await work.check_call(agent, site, state)
            if checked.name != "tool_started":
                return checked
            await site.report(checked, heir=f"tool:{call.id}")
            if task.cancelled:
                return None
            call, self.sites[task.token] = calls.find(site.conversation, call.id).call, site
        if not state.traits.host:
            self._unbegun.discard(task.token)
        event = await work.run_call(agent, site, call)
        if event is None and not self._attended:
            why = "Only the host can run this tool, and in agent.run() there is no host to do so."
            return Event("tool_result", calls.result_for(call, "error", why))
        return event

    async def _approve(self, approval: Approval) -> Event | None:
        approver, approval = self._approver, copy.deepcopy(approval)
        if approver is None:
            nobody = Answer(
                approval.id, f"This call needs approval ({approval.reason}), and nobody can give it."
            )
            return None if self._attended else Event("refused", nobody)
        if is_async(approver):
            said = await approver(approval)
        else:
            said = await maybe_await(
                await anyio.to_thread.run_sync(approver, approval, abandon_on_cancel=True)
            )
        if said is True:
            return Event("approved", Answer(approval.id))
        reason = work.reason_of(said) if isinstance(said, Deny) else "This call was not approved."
        return Event("refused", Answer(approval.id, reason))

    def context_for(self, token: str) -> Context:
        turn = self.loop.snapshot.context.turn
        return self._contexts.get(turn.numbers[0] if turn else 0, self.loop.host_context)

    def failure(self, token: str, error: BaseException) -> Event:
        return replace(work.failure(self.loop.snapshot.plan.jobs.get(token), error), token=token)

    def lost(self, token: str, error: BaseException) -> Event:
        return replace(work.lost(self.loop.snapshot.plan.jobs[token], error), token=token)

    def covers(self, timer_token: str, timer: Timer, token: str, job: Job) -> bool:
        return timer.event == "turn_timeout" or timer_token == f"{token}/timeout"

    def deadline(self, token: str, timer: Timer) -> float | None:
        site = self.sites.get(token.rpartition("/")[0])
        if site and site.finished:  # Only hooks are left, and they have timeouts of their own.
            return None
        if site and timer.event == "stall_timeout":
            return max(timer.deadline, site.heard + (self.agent.limits.stall_timeout or 0))
        return timer.deadline

    # A child's parent

    def outer_deadline(self) -> float | None:
        return self._parent.deadline if self._parent else None

    def charge_parent(self) -> None:
        """Pass up what has been spent since the last time, by running calls too: a Stop may come next."""
        if self._parent:
            c = self.loop.snapshot.context
            sites = (self.sites.get(f"tool:{call.call.id}") for call in c.calls if call.phase != "done")
            total = sum((site.spent for site in sites if site and site.spent), c.usage)
            if total != self._charged:
                self._parent.spend(total - self._charged)
                self._charged = total

    # Opening and closing

    def closed(self) -> None:
        if self._around:
            self._around.end(None)

    def resumed(self, snapshot: Snapshot[Conversation]) -> Event | None:
        self.charge_parent()
        return resumed_event(snapshot.state, snapshot.context, self.agent._settings)

    def abandoned(self) -> Event:
        return Event("interrupt", Stop(reason="the session was closed"))

    def at_rest(self, snapshot: Snapshot[Conversation]) -> bool:
        if snapshot.state != TOOL_CALL:
            return snapshot.state == IDLE
        return all(
            self._attended and not self._approver and not self._child_works(call)
            if call.asks
            else call.phase in ("waiting", "done") or self._waits_for_host(call)
            for call in snapshot.context.calls
        )

    def _child_works(self, call: Call) -> bool:
        """Whether the child that asked for an approval has other calls still running."""
        site = self.sites.get(f"tool:{call.call.id}")
        if not (site and (child := site.child)) or child.loop.closed:
            return False
        c = child.loop.snapshot.context
        return not calls.waits_for_approval(c) or any(map(child._child_works, c.calls))

    def _waits_for_host(self, call: Call) -> bool:
        return self._attended and call.traits.host and call.phase == "running"

    # Verdicts

    def deniable(self, event: Event) -> bool:
        return event.name in MESSAGES or event.name in work.REPLIES

    def aborts(self, event: Event) -> bool:
        return event.name == "aborted"

    def replacement(self, event: Event, value: Any) -> Any:
        if event.name in MESSAGES:
            message = replace(event.data, text=value) if isinstance(value, str) else value
            return replace(
                validation.as_replayed(message, UserMessage, "the new message"), source=event.data.source
            )
        if event.name not in work.REPLIES:
            return event.data
        reply = work.new_reply(event.data, value)
        if bool(reply.tool_calls) != bool(event.data.tool_calls):
            raise ValueError(
                "only an after_model hook can turn calls into an answer, or an answer into calls"
            )
        if self.agent.output is not None and not reply.tool_calls:
            validation.output(reply.text, self.agent.output)
        for site in self.sites.values():  # If a later hook is cut short, this is the reply that is kept.
            if isinstance(site.finished, Reply):
                site.finished = reply
        return reply

    def refusal(self, event: Event, verdict: Verdict) -> Event:
        reason = work.reason_of(verdict)
        if isinstance(verdict, Abort):
            instead_of = event.name if self.deniable(event) else None
            return Event("aborted", Stop(reason=reason, instead_of=instead_of), event.token)
        reply = event.data if isinstance(event.data, Reply) else None
        return Event("denied", Denial(event.name, reason, reply), event.token)

    def hook_failed(self, event: Event, failure: HookFailure) -> Event:
        return Event("failed", Stop(reason=encodable(str(failure)), instead_of=event.name), event.token)

    # Steps

    def stamp(self, event: Event) -> Event:
        return stamp(self.loop.snapshot.context, event, self.sites, self._unbegun)

    def committed(
        self, before: Snapshot[Conversation], taken: Step[Conversation], letter: Letter | None
    ) -> None:
        if taken.transition is None:
            return
        old, new = before.context, taken.snapshot.context
        streamed = None
        for token in taken.cancel:
            self._unbegun.discard(token)
            if token.startswith("model:"):
                streamed = self.sites.pop(token).text if token in self.sites else ""
            elif not token.startswith("tool:"):
                self.sites.pop(token, None)
        if not new.calls and old.calls:  # Until now, a timed-out call's site still had its usage to give.
            self.sites.clear()
        for token in taken.start:
            if token.startswith("tool:") and not taken.snapshot.plan.jobs[token].subject.traits.host:
                self._unbegun.add(token)
        if new.accepted is not old.accepted and letter and letter.context:
            self._contexts[len(new.accepted)] = letter.context
        if new.endings is not old.endings:
            for ending in new.endings[len(old.endings) :]:
                for number in ending.numbers:
                    self._contexts.pop(number, None)
                if letter and letter.cause:
                    self.causes = dict.fromkeys(ending.numbers, letter.cause)
        if before.state == COMPACTING != taken.snapshot.state:
            self.last_compaction = taken.event
        self.feed.add_step(old, taken.transition, streamed)
        if self._parent:
            self.charge_parent()
            if self.parent_site:
                self.parent_site.child_moved()
        if self.agent._around_turn:
            self._surround(new)

    def _surround(self, c: Conversation) -> None:
        if self._around and (ending := c.endings.find(self._around.turn)):
            self._around.end(result_of(c, ending, self.agent.output))
            self._around = None
        if c.turn and not self._around:
            number = c.turn.numbers[0]
            self._contexts[number] = context = self.context_for("").copy()
            ctx = RunContext(LiveSite(self, Finished(f"turn:{number}")))
            self._around = Around(number, self.agent._around_turn, ctx, context, self.loop.warn)

    def ids(self, before: Snapshot[Conversation], taken: Step[Conversation]) -> dict[str, Any]:
        old, new, data = before.context, taken.snapshot.context, taken.event.data
        ids: dict[str, Any] = {}
        if turn := new.turn or old.turn:
            ids["turn"] = turn.numbers[0]
        if isinstance(data, ToolResult):
            ids.update(call_id=data.call_id, tool=data.name, status=data.status)
        elif new.calls and not old.calls:
            ids["calls"] = {call.call.id: call.call.name for call in new.calls}
        if isinstance(data, Reply) and data.usage:
            ids.update(input_tokens=data.usage.input_tokens, output_tokens=data.usage.output_tokens)
        if new.endings is not old.endings:
            ids["outcome"] = new.endings[len(old.endings)].outcome
        return ids
