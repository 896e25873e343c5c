"""Decides what a transcript needs, from how its results pair up when it is replayed."""

import dataclasses
from typing import Any, Literal

import msgspec
from msgspec import Struct

from reactor_handlers.logs.entries import Entry
from reactor_handlers.logs.formats import parts_in
from reactor_handlers.logs.options import Options, Part
from reactor_handlers.logs.repairing.editors import EDITORS, Editor, Json
from reactor_handlers.logs.replaying import UNIQUE_IDS, follow
from reactor_handlers.logs.report import LogError, Report
from reactor_handlers.logs.scanner import Scanner
from reactor_handlers.logs.transcript import Call, Follower, Stray

Action = Literal["answered", "moved", "removed", "renamed"]


class Change(Struct, frozen=True):
    """One thing that a repair did. `where` is a place in the transcript as it was."""

    session: str
    where: str
    action: Action
    call_id: str
    message: str


@dataclasses.dataclass(frozen=True)
class Repaired:
    """A repaired copy of a transcript, of the shape that was given, and what was changed."""

    transcript: Any
    changes: list[Change]


def repair(transcript: Any) -> Repaired:
    """Make a list of messages, or a request body, one that its provider accepts. The original is unchanged.

    A call with no result is answered, a result that is out of place is moved to its call, and one with no
    call, or a second one, is removed. Where a provider wants call ids unique, a repeated one is renamed.

    Raises:
        LogError: It holds no messages of OpenAI Chat, OpenAI Responses or Anthropic.
    """
    try:
        copy = msgspec.to_builtins(transcript, enc_hook=_from_sdk)
    except (TypeError, RecursionError) as error:
        raise LogError(f"the transcript is not JSON: {error}") from None
    copy = list(copy) if isinstance(copy, tuple) else copy
    scanner = Scanner((), "the transcript", Report())
    parts = [part for part in parts_in(copy, scanner, Options(steps=True)) if part.format in EDITORS]
    is_empty = copy == [] or (isinstance(copy, dict) and (copy.get("messages") == [] or "input" in copy))
    if not parts and not is_empty:
        raise LogError("there is nothing to repair: give a list of messages, or a request body")
    return Repaired(copy, [change for part in parts for change in mend(part)[1]])


def _from_sdk(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True, by_alias=True)
    raise TypeError(f"it holds a {type(value).__name__}")


def mend(part: Part) -> tuple[list[Any], list[Change]]:
    """A part's records, repaired. Its array, if it has one, is changed in place."""
    part.records = list(part.records)
    editor = EDITORS[part.format]([record.value for record in part.records])
    changes = []
    for follower in follow(part):
        changes += _Mender(follower, editor, part.format in UNIQUE_IDS).mend()
    records = editor.finish()
    if part.array is not None:
        part.array[:] = records
    return records, changes


class _Mender:
    def __init__(self, follower: Follower, editor: Editor, unique_ids: bool) -> None:
        self._follower, self._editor, self._unique_ids = follower, editor, unique_ids
        self._changes: list[tuple[int, Change]] = []

    def mend(self) -> list[Change]:
        loose: dict[str, list[tuple[Stray, Json]]] = {}
        for stray in self._follower.strays:
            loose.setdefault(stray.call_id, []).append((stray, self._editor.take(stray.entry)))
        for reply, calls in self._follower.batches:
            added = [self._answer(call, loose.get(call.call.id, [])) for call in calls if not call.result]
            if self._unique_ids:
                self._rename(calls, added)
            if added:
                entries = [*(reply.parts or [reply]), *(call.result for call in calls if call.result)]
                self._editor.add(added, max(entries, key=lambda entry: entry.record.number))
        for stray, _ in (pair for pairs in loose.values() for pair in pairs):
            why = "which has no call" if stray.kind == "orphan" else "whose call has one already"
            self._say(stray.entry, "removed", stray.call_id, f"removed a result for {stray.call_id}, {why}")
        return [change for _, change in sorted(self._changes, key=lambda pair: pair[0])]

    def _answer(self, call: Call, loose: list[tuple[Stray, Json]]) -> Json:
        named = f"call {call.call.id} ({call.call.name})"
        for index, (stray, result) in enumerate(loose):
            if stray.kind == "orphan" or (stray.kind == "late" and stray.call is call):
                del loose[index]
                self._say(stray.entry, "moved", call.call.id, f"moved the result of {named} to follow it")
                return result
        self._say(call.entry, "answered", call.call.id, f"answered {named}, which had no result")
        return self._editor.made_up(call)

    def _rename(self, calls: list[Call], added: list[Json]) -> None:
        new = iter(added)
        pairs = [(call, call.result.block if call.result else next(new)) for call in calls]
        for call, result in reversed(pairs):
            if call.id != call.call.id:
                self._editor.rename(call, result, call.id)
                message = (
                    f"renamed call {call.call.id} ({call.call.name}) to {call.id}, as its id was not unique"
                )
                self._say(call.entry, "renamed", call.call.id, message)

    def _say(self, entry: Entry, action: Action, call_id: str, message: str) -> None:
        record, session = entry.record, self._follower.tally.session.id
        change = Change(session, f"{record.unit} {record.number}", action, call_id, message)
        self._changes.append((record.number, change))
