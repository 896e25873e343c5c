"""What passes between a run, its workers and its users. None of it holds more than one event's data."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

import anyio
from msgspec import Raw, Struct

from reactor.agent.pure.conversation import Conversation
from reactor.agent.pure.events import Settings
from reactor.agent.pure.messages import Reply, ToolResult, Usage
from reactor.agent.pure.table import TURN_TABLE
from reactor.core import Snapshot
from reactor.core.codec import decode, encode
from reactor.errors import Busy
from reactor.journal.records import NO_DATA
from reactor.machine.five_rows import IDLE
from reactor.machine.types import Event

FIRST_PAUSE, LONGEST_PAUSE = 0.02, 0.5


class Link(Protocol):
    """The engine's way to one session's `Run`, from anywhere."""

    async def post(self, request: bytes) -> bytes:
        """Start the run if need be, and give the answer of its `post`. Raises `Busy` if `admit` does."""

    async def query(self, question: bytes) -> bytes | None:
        """What the run's `query` gives, or None if it is not running."""


class Order(Struct, frozen=True):
    """Work for `Worker.perform`. The engine may try it again only if it is `repeatable`."""

    key: str
    body: bytes
    repeatable: bool


class Ticket:
    """A request to a run. `answer` is set once the journal holds what came of it."""

    answer: bytes | None = None


class Packed(Struct, frozen=True, omit_defaults=True):
    """An event, with its data as JSON."""

    name: str
    data: Raw = NO_DATA
    token: str | None = None

    def unpack(self) -> Event:
        data = decode(self.data, TURN_TABLE.data_types.get(self.name, Any)) if self.data else None
        return Event(self.name, data, self.token)


def pack(event: Event) -> Packed:
    return Packed(event.name, NO_DATA if event.data is None else Raw(encode(event.data)), event.token)


class Profile(Struct, frozen=True):
    """All that a run knows of its agent. Hooks are known by the states and events that they match."""

    settings: Settings
    deciding: list[tuple[str, str]]
    observed: list[tuple[str, str]]
    deniable: list[str]


class Progress(Struct, frozen=True, omit_defaults=True):
    """What a job has made that the journal does not yet hold."""

    text: str = ""
    finished: Reply | ToolResult | None = None
    spent: Usage | None = None


class OrderBody(Struct, frozen=True, omit_defaults=True):
    """An order's body. It is for the journal as it stands after record `seq`."""

    kind: Literal["write", "job", "provide", "decide", "observe"]
    seq: int
    token: str = ""
    event: Packed | None = None
    records: tuple[Raw, ...] = ()


class Report(Struct, frozen=True, omit_defaults=True):
    """What came of an body."""

    event: Packed | None = None
    made: Progress | None = None
    replaced: bool = False
    then: Packed | None = None
    profile: Profile | None = None
    fatal: str | None = None


class Request(Struct, frozen=True, omit_defaults=True):
    """An event from a user or a running job; or, for the job `token`, what it has `made`."""

    event: Packed | None = None
    token: str = ""
    made: Progress | None = None


class Ack(Struct, frozen=True, omit_defaults=True):
    """Whether a row took a request's event, and the number of the message if it held one."""

    taken: bool
    number: int | None = None


class Status(Struct, frozen=True):
    """A run as its journal stands: the turn in question is `over` or unknown; no cancelled tool runs."""

    seq: int
    idle: bool
    over: bool
    alone: bool


def is_idle(snapshot: Snapshot[Conversation]) -> bool:
    return snapshot.state == IDLE and not snapshot.context.inbox


async def post(link: Link, request: Request) -> Ack:
    """Post a request, waiting while the run has no room."""
    pause, body = FIRST_PAUSE, encode(request)
    while True:
        try:
            ack: Ack = decode(await link.post(body), Ack)
            return ack
        except Busy:
            await anyio.sleep(pause)
            pause = min(pause * 2, LONGEST_PAUSE)


async def until(link: Link, condition: Callable[[Status], bool], turn: int = 0) -> bool:
    """Wait until the condition holds; False if the run is not running. Asking adds nothing to its history."""
    pause = FIRST_PAUSE
    while (status := await link.query(encode(turn))) is not None and not condition(decode(status, Status)):
        await anyio.sleep(pause)
        pause = min(pause * 1.3, LONGEST_PAUSE)
    return status is not None
