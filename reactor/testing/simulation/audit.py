"""Holds what really happened in a run against the promises: the part that no journal can show."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import structs

from reactor.agent.model import ModelRequest
from reactor.agent.pure.conversation import Conversation
from reactor.agent.pure.events import Stop
from reactor.agent.saved import Recording
from reactor.core import Snapshot, tokens
from reactor.core.codec import decode, encode
from reactor.errors import JournalError
from reactor.journal.replay import Reader, Replay
from reactor.machine.types import Transition
from reactor.testing.promises import broken_promises, replayable
from reactor.testing.simulation.stage import Activity, Stage
from reactor.testing.simulation.store import Store

Breach = tuple[str, str]
WRITE_FIRST = "Write first"


def job_begins(stage: Stage, activity: Activity, may_repeat: bool) -> None:
    store, token = activity.store, activity.token
    if store is None:
        return
    if token not in store.started:
        stage.breaches.append((WRITE_FIRST, f"{activity} began before a record named {token!r} as started"))
    if not may_repeat:
        if token in store.begun:
            stage.breaches.append(("Once", f"{activity} ({token!r}) began a second time"))
        store.begun.add(token)


def job_returns(stage: Stage, activity: Activity) -> None:
    loop, store = activity.loop, activity.store
    if loop and store and not activity.cancelled and activity.token not in loop.snapshot.plan.jobs:
        stage.breaches.append(
            ("Fresh", f"{activity} was never cancelled, though the table had ended its job")
        )


def callback_begins(stage: Stage, activity: Activity, t: Transition[Any]) -> None:
    if store := activity.store:
        last = store.written[-1]
        if (last.event, last.target) != (t.event, t.target):
            stage.breaches.append((WRITE_FIRST, f"{activity} ran before {str(t.event)!r} was written"))


def request_arrives(stage: Stage, activity: Activity, request: ModelRequest) -> None:
    """Check what the model is really sent, after the user's hooks and compaction."""
    unanswered: list[str] = []
    for message in request.messages:
        if message.role == "tool":
            if not unanswered or unanswered.pop(0) != message.call_id:
                how = f"{activity} is sent the result of call {message.call_id!r} out of place"
                return stage.breaches.append(("Paired", how))
        elif unanswered:
            break
        elif message.tool_calls:
            unanswered = [call.id for call in message.tool_calls]
    if unanswered:
        stage.breaches.append(("Paired", f"{activity} is sent call {unanswered[0]!r} without its result"))


def block_ends(stage: Stage) -> None:
    for task in stage.life.tasks:
        if not task.done() and (name := task.get_name()).startswith("reactor "):
            stage.breaches.append(("Task left", f"{name!r} was still running when the block ended"))


def breaches_in(stage: Stage, store: Store) -> Iterator[Breach]:
    """What is wrong with one journal, once the run is over."""
    loop = store.loop
    live = loop.snapshot if loop and loop.snapshot.seq == len(store.written) - 1 else None
    whose = f"in the child {store.name}, " if store.key else ""
    try:
        recording = Recording(store.memory)
        if recording.first:
            for broken in broken_promises(recording, live):
                yield broken.promise, f"{whose}at record {broken.seq}, {broken.how}"
        elif loop and live:
            given = stage.scenario.context  # As on a resume, it gives the type where none is declared.
            kind = None if given is None else type(given)
            rebuilt = Replay(Reader(store.memory.records, str(store)), loop.machine, kind).last()
            if how := replayable(_as_replayed(live), _as_replayed(rebuilt)):
                yield "Replayable", whose + how
    except JournalError as error:
        yield "Replayable", str(error)
    if loop and isinstance(conversation := loop.snapshot.context, Conversation):
        statuses = {message.call_id: message.status for message in conversation.messages}
        for activity in stage.activities:
            if activity.store is store and activity.kind in ("tool", "model"):
                is_tool = activity.kind == "tool"
                breach = (
                    _tool_breach(activity, store, statuses) if is_tool else _stream_breach(activity, store)
                )
                if breach:
                    yield breach[0], whose + breach[1]


def _as_replayed(snapshot: Snapshot[Any]) -> Snapshot[Any]:
    """A plain machine's snapshot, comparable even if its context has no `==` or no declared type."""
    plan = snapshot.plan
    jobs = {token: structs.replace(job, subject=None) for token, job in plan.jobs.items()}
    try:
        context = decode(encode(snapshot.context))
    except ValueError:
        context = None
    return structs.replace(snapshot, context=context, plan=structs.replace(plan, jobs=jobs))


def _tool_breach(activity: Activity, store: Store, statuses: Mapping[Any, str | None]) -> Breach | None:
    call_id = tokens.key_of(activity.token)
    status = statuses.get(call_id)
    if status == "cancelled":
        return "Once", f"{activity} began, but the model is told that call {call_id!r} never did"
    if activity.returned and activity.opening == store.openings:
        if status == "unknown" and not activity.cancelled:
            return "Kept", f"{activity} had finished, but the result of call {call_id!r} is lost"
        if status == "ok" and activity.cancelled:
            return "Fresh", f"{activity} had been cancelled, but the result of call {call_id!r} was taken"
    return None


def _stream_breach(activity: Activity, store: Store) -> Breach | None:
    if not activity.cancelled or activity.streamed is None:
        return None
    for record in store.written[activity.seq :]:
        if record.kind != "transition" or record.event == "compacted":
            continue
        if record.event in ("interrupt", "turn_timeout") and record.target == "IDLE":
            stop, streamed = decode(record.data or b"{}", Stop), "".join(activity.streamed)
            if stop.reply:
                return "Fresh", f"{activity} had been cancelled, but its reply was taken"
            if stop.text != streamed:
                promise = "Fresh" if stop.text.startswith(streamed) else "Kept"
                return promise, f"{activity} had streamed {streamed!r} when it was stopped, not {stop.text!r}"
        if (
            record.target != "THINKING"
            or record.event == "resumed"
            or tokens.kind_of(record.token or "") == tokens.MODEL
        ):
            break
    return None
