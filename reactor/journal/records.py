"""The journal's format: a header, then one record for each event."""

from msgspec import Raw, Struct

from reactor.core.snapshot import Kind

VERSION = 1
HEADER_PREFIX = b'{"reactor":'
NO_DATA = Raw()


class Header(Struct, frozen=True, omit_defaults=True):
    """The first record. `rows` lets a plain machine's journal be read without its code."""

    reactor: int
    session: str
    machine: str
    fingerprint: str
    time: float
    state: str
    context: Raw
    start: tuple[str, ...] = ()
    rows: tuple[tuple[str, str, str | None], ...] = ()
    context_type: str | None = None


class Record(Struct, frozen=True, omit_defaults=True, gc=False):
    """One event. `target` is the state after it, and `start` names the work that it frees to start."""

    seq: int
    time: float
    event: str
    target: str
    data: Raw = NO_DATA
    token: str | None = None
    start: tuple[str, ...] = ()
    kind: Kind = "transition"
    replaced: bool = False
