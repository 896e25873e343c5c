"""Keeps Temporal's history small: it holds references, and the store holds the journal and large payloads."""

import dataclasses
import hashlib
from collections.abc import Sequence

import anyio
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.converter import PayloadCodec, SerializationContext, WithSerializationContext

from reactor import BuildError, JournalConflict, JournalError, Store

LARGEST_INLINE = 4096
_SESSION, _STORED, _RECORDS = "reactor-session", "reactor-stored", "reactor-records"


def wrap(session: str, data: bytes, *, with_records: int | None = None) -> RawValue:
    """A payload of JSON. It arrives with the journal's first `with_records` records as further lines."""
    metadata = {"encoding": b"json/plain", _SESSION: session.encode()}
    if with_records is not None:
        metadata[_RECORDS] = b"%d" % with_records
    return RawValue(Payload(metadata=metadata, data=data))


def session_of(value: RawValue) -> str:
    return value.payload.metadata[_SESSION].decode()


def with_store(client: Client, store: Store) -> Client:
    """The same connection, with this codec inside the client's own."""
    if not isinstance(client, Client):
        raise BuildError(f"client is what `await Client.connect(address)` gives, not {type(client).__name__}")
    config = client.config(active_config=True)
    converter = config["data_converter"]
    codec = _ByReference(store, converter.payload_codec)
    config["data_converter"] = dataclasses.replace(converter, payload_codec=codec)
    config["plugins"] = []  # They have had their say in the active configuration.
    return Client(**config)


class _ByReference(PayloadCodec, WithSerializationContext):
    """Runs outside the workflow's code. What it reads never changes, so a replay is given the same."""

    def __init__(self, store: Store, outer: PayloadCodec | None) -> None:
        self._store, self._outer = store, outer

    def with_context(self, context: SerializationContext) -> "_ByReference":
        if isinstance(self._outer, WithSerializationContext):
            return _ByReference(self._store, self._outer.with_context(context))
        return self

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        small = [await self._put_away(payload) for payload in payloads]
        return await self._outer.encode(small) if self._outer else small

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        plain = await self._outer.decode(payloads) if self._outer else payloads
        return [await self._fetch(payload) for payload in plain]

    async def _put_away(self, payload: Payload) -> Payload:
        if _SESSION not in payload.metadata or len(payload.data) <= LARGEST_INLINE:
            return payload
        key = f"payload:{hashlib.sha256(payload.data).hexdigest()}"
        journal = self._store.journal(payload.metadata[_SESSION].decode()).child(key)
        for pause in (0.05, 0.2, 1, None):
            try:
                stored = await journal.open()
                break
            except JournalConflict:  # Another task is storing the very same bytes.
                if pause is None:
                    raise
                await anyio.sleep(pause)
        try:
            if not stored:
                await journal.append(0, payload.data)
        finally:
            with anyio.CancelScope(shield=True):
                await journal.close()
        return Payload(metadata={**payload.metadata, _STORED: key.encode()}, data=b"null")

    async def _fetch(self, payload: Payload) -> Payload:
        metadata, data = dict(payload.metadata), payload.data
        if _STORED not in metadata and _RECORDS not in metadata:
            return payload
        journal = self._store.journal(metadata[_SESSION].decode())
        if key := metadata.pop(_STORED, None):
            (data,) = _first(1, await journal.child(key.decode()).read(), journal)
        if count := int(metadata.pop(_RECORDS, 0)):
            data = b"\n".join([data, *_first(count, await journal.read(), journal)])
        return Payload(metadata=metadata, data=data)


def _first(count: int, records: Sequence[bytes], journal: object) -> list[bytes]:
    if len(records) < count:
        raise JournalError(
            f"{journal}: records are missing; do all workers and clients share one store? "
            "If the session was deleted, terminate its workflow"
        )
    return [record.rstrip() for record in records[:count]]
