"""What a replay is asked for, and the part of a file that one reader is given."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Literal

from reactor import FIVE_ROWS, Machine
from reactor_handlers.logs.scanner import Record, Scanner
from reactor_handlers.logs.tally import Tally, new_session

Format = Literal[
    "events", "journal", "structlog", "fields", "openai-chat", "openai-responses", "anthropic", "claude-code",
    "codex",
]  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Fields:
    """Where the records of any JSON log say what happened. A dot reaches into an object: `ctx.run_id`.

    Attributes:
        event: The field with the event's name.
        session: The field that tells sessions apart, if there are several.
        time: The field with the time: ISO 8601, or seconds, milliseconds or nanoseconds since the epoch.
    """

    event: str
    session: str | None = None
    time: str | None = None


@dataclasses.dataclass
class Options:
    """The arguments of `replay`. `passed_over` collects some ids of sessions that were not asked for."""

    session: str | None = None
    machine: Machine[Any] | None = None
    format: Format | None = None
    fields: Fields | None = None
    until: float = math.inf
    steps: bool = False
    passed_over: dict[str, None] = dataclasses.field(default_factory=dict)

    @property
    def table_for_names(self) -> Machine[Any]:
        return self.machine or FIVE_ROWS

    def wants(self, session: str) -> bool:
        if self.session is None or self.session == session:
            return True
        if len(self.passed_over) < 10:
            self.passed_over[session] = None
        return False


@dataclasses.dataclass
class Part:
    """Records of one format.

    Attributes:
        id: The session's id, unless the records have their own.
        array: The JSON array that holds the records, if they are not the file's own lines.
        holder: The object that holds that array, such as a request body.
    """

    format: Format
    records: Iterable[Record]
    scanner: Scanner
    options: Options
    id: str = "0"
    array: list[Any] | None = None
    holder: dict[str, Any] = dataclasses.field(default_factory=dict)

    def tally(self, id: str, unit: str, machine: Machine[Any] | None) -> Tally:
        return Tally(new_session(id, self.scanner.name, self.format, machine), unit, self.options.steps)
