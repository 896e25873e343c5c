"""Adds to an event what running jobs have made and the journal does not yet hold."""

from collections.abc import Container, Mapping
from typing import Protocol

from msgspec.structs import replace

from reactor.agent.pure.conversation import Conversation
from reactor.agent.pure.endings import OUTCOMES
from reactor.agent.pure.events import Stop
from reactor.agent.pure.messages import Reply, ToolResult, Usage
from reactor.agent.work import REPLIES
from reactor.machine.types import Event


class Made(Protocol):
    """What one job has made so far."""

    @property
    def text(self) -> str: ...
    @property
    def finished(self) -> Reply | ToolResult | None: ...
    @property
    def spent(self) -> Usage | None: ...


def stamp(c: Conversation, event: Event, made: Mapping[str, Made], unbegun: Container[str]) -> Event:
    """`made` and `unbegun`, the tools that are named as started but have not begun, go by token."""
    if event.name == "tool_result":
        job = made.get(f"tool:{event.data.call_id}")
        if job and job.spent:
            return replace(event, data=replace(event.data, usage=job.spent))
    elif event.name in OUTCOMES:
        return replace(event, data=_stamped(c, event.data or Stop(), made, unbegun))
    return event


def _stamped(c: Conversation, stop: Stop, made: Mapping[str, Made], unbegun: Container[str]) -> Stop:
    if c.turn and (job := made.get(c.turn.asking or "")):
        reply = job.finished if isinstance(job.finished, Reply) else None
        if stop.instead_of in REPLIES:  # A reply that a hook aborted on, or failed on, stays out.
            return replace(stop, usage=reply.usage if reply else None)
        return replace(stop, reply=reply) if reply else replace(stop, text=job.text)
    open_calls = [call.call.id for call in c.calls if call.phase != "done"]
    jobs = [job for call_id in open_calls if (job := made.get(f"tool:{call_id}"))]
    spent = [job.spent for job in jobs if job.spent]
    return replace(
        stop,
        results=tuple(job.finished for job in jobs if isinstance(job.finished, ToolResult)),
        unstarted=tuple(call_id for call_id in open_calls if f"tool:{call_id}" in unbegun),
        usage=sum(spent, Usage()) if spent else None,
    )
