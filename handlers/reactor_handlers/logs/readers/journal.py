"""Reactor journals. The core replays them; past a record that it refuses, the rest are checked by rows."""

from collections.abc import Iterator
from typing import Any

import msgspec

from reactor import Conversation, JournalError, Machine, ReactorError, Recording, Row, core
from reactor_handlers.logs.options import Part
from reactor_handlers.logs.readers.values import as_object, as_text, as_time, objects_in
from reactor_handlers.logs.report import SessionReport, Step
from reactor_handlers.logs.rows import RowFollower
from reactor_handlers.logs.tally import Tally, step_of

_FORGET_EVERY = 64


def recognises(line: dict[str, Any]) -> bool:
    return "reactor" in line and "fingerprint" in line


def is_record(line: dict[str, Any]) -> bool:
    return type(line.get("seq")) is int and "event" in line and "target" in line


class Lines:
    """Journals' lines, as the core reads them. Iterating gives one journal, and stops at the next header."""

    def __init__(self, part: Part) -> None:
        self._part, self._records = part, iter(part.records)
        first = next((each for each in self._records if recognises(as_object(each.value))), None)
        self.header = first
        self.last, self.number, self.unit = b"", first.number if first else 0, first.unit if first else ""

    def __iter__(self) -> Iterator[bytes]:
        assert self.header
        header, self.header = self.header, None
        self.number = header.number
        yield msgspec.json.encode(header.value)
        scanner = self._part.scanner
        if self._part.array is not None:
            for record in self._records:
                if line := self._line_of(record):
                    yield line
                elif self.header:
                    return
            return
        for line in scanner.lines():
            # Most lines are as Reactor wrote them, and need not be parsed twice.
            if line.startswith(b'{"seq":') and line.endswith(b"}\n") and line[7:8] != b" ":
                self.last, self.number = line, scanner.line
                yield line
            elif (found := scanner.read(line)) and (line := self._line_of(found)):
                yield line
            elif self.header:
                return

    def _line_of(self, record: Any) -> bytes:
        value = as_object(record.value)
        if is_record(value):
            self.last, self.number = msgspec.json.encode(value), record.number
            return self.last
        if recognises(value):
            self.header = record
        else:
            self._part.scanner.skip(record.value)
        return b""


def read(part: Part) -> Iterator[SessionReport]:
    lines = Lines(part)
    while lines.header:
        header, rest = lines.header.value, iter(lines)
        if part.options.wants(as_text(header.get("session"))):
            yield _read_one(part, lines, rest, header)
            if part.options.session is not None:
                return
        for _ in rest:
            pass


def _read_one(part: Part, lines: Lines, rest: Iterator[bytes], header: dict[str, Any]) -> SessionReport:
    tally = part.tally(as_text(header.get("session")), lines.unit, part.options.machine)
    try:
        recording = Recording(rest, part.options.machine, name="")
    except JournalError as error:
        if error.__cause__ is None:
            raise part.scanner.error(lines.number, _cause(error)) from None
        tally.number, state = lines.number, as_text(header.get("state"))
        tally.problem(state, "start", _cause(error), ())
        tally.event(None, state, "start")
        if tally.keeps:
            tally.session.steps.append(Step(0, tally.where, None, state, "start", state, "problem"))
        return tally.close(state)
    tally.session.machine = recording.machine or _rows_of(recording, part, lines.number)
    replay = _Replay(tally, lines, recording.header.state)
    tally.event(recording.header.time, recording.header.state, "start")
    tally.session.events = 0
    try:
        replay.follow(recording, part.options.until)
    except JournalError as error:
        replay.go_on(part, rest, _cause(error))
    return replay.rows.close()


def _cause(error: JournalError) -> str:
    """The core counts only the lines that it was given, so its place is left out."""
    return str(error).split(": ", 1)[-1]


def _rows_of(recording: Recording, part: Part, line: int) -> Machine[Any] | None:
    """A plain machine's table, from its journal's header: the rows without their nesting or guards."""
    header = recording.header
    sources = {source for source, _, _ in header.rows}
    targets = {header.state, *(target for _, _, target in header.rows if target)}
    try:
        if sources <= targets:  # Otherwise some row is a parent state's, and the header does not say whose.
            rows = [Row(*row, guard=lambda _: True) for row in header.rows]
            return Machine(header.state, rows, name=header.machine)
    except ReactorError:
        pass
    part.scanner.warn(line, f"give --machine to check {header.machine!r} against its rows")
    return None


class _Replay:
    def __init__(self, tally: Tally, lines: Lines, state: str) -> None:
        self._tally, self._lines = tally, lines
        self.rows = RowFollower(tally, tally.session.machine, state)

    def follow(self, recording: Recording, until: float) -> None:
        tally, lines = self._tally, self._lines
        if recording.first is None:
            for record, _ in recording:
                if record.seq > until:
                    break
                self._by_rows(as_object(msgspec.json.decode(lines.last)))
            return
        before, keeps = recording.first.snapshot, tally.keeps
        is_agent = isinstance(before.context, Conversation)
        if is_agent and keeps:
            tally.session.history = tuple(before.context.messages)
        try:
            for record, taken in recording if until else ():
                assert taken
                tally.number = lines.number
                if taken.kind == "stale":
                    tally.stale()
                else:
                    if is_agent:
                        _count_messages(tally, before, taken)
                    tally.event(record.time, before.state, record.event, taken.event.data)
                if keeps:
                    tally.session.steps.append(step_of(record.seq, tally.where, record.time, before, taken))
                elif record.seq % _FORGET_EVERY == 0:
                    recording.forget(taken)
                before = taken.snapshot
                if record.seq >= until:
                    break
        finally:
            self.rows.states = [before.state]
            if is_agent:
                tally.spend(before.context.usage)

    def go_on(self, part: Part, rest: Iterator[bytes], cause: str) -> None:
        """Report the record that the core refused, and check those after it."""
        tally, first = self._tally, self._record(part, self._lines.last)
        if cause.startswith("damaged record"):
            raise part.scanner.error(self._lines.number, cause)
        if cause.startswith("expected record") and part.scanner.damage:
            raise part.scanner.damage
        state, machine = self.rows.states[0], tally.session.machine
        tally.number, event = self._lines.number, as_text(first["event"])
        tally.problem(state, event, cause, map(str, machine.expected(state)) if machine else ())
        self._by_rows(first, "problem")
        seq = first["seq"]
        for line in rest:
            record = self._record(part, line)
            if record["seq"] > part.options.until:
                break
            kind = None
            if record["seq"] != seq + 1:
                tally.number, kind = self._lines.number, "problem"
                message = f"expected record {seq + 1}, found record {record['seq']}"
                tally.problem(self.rows.states[0], as_text(record["event"]), message, ())
            self._by_rows(record, kind)
            seq = record["seq"]

    def _record(self, part: Part, line: bytes) -> dict[str, Any]:
        try:
            record = as_object(msgspec.json.decode(line))
        except (ValueError, RecursionError) as error:
            raise part.scanner.error(self._lines.number, f"damaged record: {error}") from None
        if not is_record(record):
            raise part.scanner.error(self._lines.number, "damaged record: it lacks seq, event or target")
        return record

    def _by_rows(self, record: dict[str, Any], kind: str | None = None) -> None:
        tally, source, data = self._tally, self.rows.states[0], record.get("data")
        tally.number, time = self._lines.number, as_time(record.get("time"))
        event, target, recorded = (as_text(record.get(key)) for key in ("event", "target", "kind"))
        if not recorded and tally.session.machine and tally.session.machine.name == "agent":
            _count_data(tally, source, record, time)
        kind = kind or recorded or "transition"
        self.rows.take_step(Step(record["seq"], tally.where, time, source, event, target, kind, data))


def _count_messages(
    tally: Tally, before: core.Snapshot[Conversation], taken: core.Step[Conversation]
) -> None:
    after, event = taken.snapshot, taken.event
    if taken.kind != "transition":
        return
    if event.name == "tool_result":
        tally.answered(event.data.call_id, event.data.status, after.time)
    elif event.name == "tool_needed":
        for opened in after.context.calls:
            call = opened.call
            tally.called(call.id, call.name, call.arguments, after.time)
    elif after.context.messages is not before.context.messages:
        if (before.state, after.state) == ("IDLE", "THINKING"):
            tally.turn()
        for message in after.context.messages[len(before.context.messages) :]:
            for call in message.tool_calls:
                tally.called(call.id, call.name, call.arguments, after.time)
            if message.role == "tool" and message.call_id in tally.open_calls():
                tally.answered(message.call_id, message.status, after.time)


def _count_data(tally: Tally, source: str, record: dict[str, Any], time: float | None) -> None:
    """The counts past a refused record, where there is no conversation to read them from."""
    event, target, data = record["event"], record["target"], as_object(record.get("data"))
    if (source, target) == ("IDLE", "THINKING"):
        tally.turn()
    calls = objects_in(as_object(data.get("reply", data)).get("tool_calls"))
    ids, start = [as_text(call.get("id")) for call in calls], record.get("start")
    if isinstance(start, list) and len(start) == len(calls):  # The table renames a missing or repeated id.
        ids = [as_text(token).partition(":")[2] for token in start]
    for call_id, call in zip(ids, calls, strict=True):
        tally.called(call_id, as_text(call.get("name")), None, time)
    if event == "tool_result":
        tally.answered(as_text(data.get("call_id")), as_text(data.get("status", "ok")), time)
    for call_id in tally.open_calls() if target != "TOOL_CALL" else ():
        if event == "tool_result":
            tally.abandon(call_id)
        else:
            tally.answered(call_id, "unknown", time)
