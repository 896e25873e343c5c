"""A store in PostgreSQL, on psycopg 3. Each statement is safe to repeat, so a lost connection is a delay."""

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import anyio

from reactor import BuildError, JournalError
from reactor_handlers.extras import needs_extra
from reactor_handlers.stores.database import Database, Place, Row

if TYPE_CHECKING:
    from psycopg_pool import AsyncConnectionPool

FIRST_PAUSE, LONGEST_PAUSE = 0.02, 1.0
CONNECT_TIMEOUT = 10

# Ids and records are bytes: a text column takes no NUL, and only what the database's encoding has.
_TABLES = """
SELECT pg_advisory_xact_lock(hashtext('{0}_records'));
CREATE TABLE IF NOT EXISTS {0}_records (
    session bytea NOT NULL, child text NOT NULL, seq bigint NOT NULL,
    writer bigint NOT NULL, record bytea NOT NULL,
    PRIMARY KEY (session, child, seq)
);
CREATE TABLE IF NOT EXISTS {0}_due (session bytea PRIMARY KEY, seq bigint NOT NULL, due float8 NOT NULL);
"""
_JOURNAL = "FROM {0}_records WHERE session = %(session)s AND child = %(child)s"
_INSERT = f"""
WITH added AS (
    INSERT INTO {{0}}_records SELECT %(session)s, %(child)s, %(seq)s::bigint, %(writer)s::bigint, %(record)s
    WHERE %(seq)s::bigint = 0 OR EXISTS (SELECT {_JOURNAL} AND seq = %(seq)s::bigint - 1)
    ON CONFLICT DO NOTHING RETURNING session, child, seq
), made_due AS (
    INSERT INTO {{0}}_due SELECT session, seq, 0 FROM added WHERE child = ''
    ON CONFLICT (session) DO UPDATE SET seq = excluded.seq, due = 0
)
SELECT seq FROM added
"""


class PostgresStore(Database):
    """A `Store` in PostgreSQL. It needs the `postgres` extra, and asyncio.

    Args:
        conninfo: A `postgresql://` URL, or `key=value` pairs. Its password is in no error or log.
        prefix: What its two tables' names begin with. Give each agent its own.
        max_connections: The size of its pool of connections, however many sessions are open.
        reconnect_timeout: Seconds for which one statement is tried again while the server is away.
    """

    def __init__(
        self,
        conninfo: str,
        *,
        prefix: str = "reactor",
        max_connections: int = 10,
        reconnect_timeout: float = 30,
    ) -> None:
        with needs_extra("postgres"):
            import psycopg
            import psycopg_pool  # noqa: F401

        super().__init__(prefix)
        if not (isinstance(max_connections, int) and max_connections > 0):
            raise BuildError(f"max_connections is a whole number, above 0, not {max_connections!r}")
        if not (isinstance(reconnect_timeout, int | float) and reconnect_timeout > 0):
            raise BuildError(f"reconnect_timeout is a number of seconds, above 0, not {reconnect_timeout!r}")
        try:
            given = psycopg.conninfo.conninfo_to_dict(conninfo)
        except (psycopg.Error, AttributeError):  # Its message may quote the password.
            raise BuildError("conninfo is neither a postgresql:// URL nor key=value pairs") from None
        self._conninfo = psycopg.conninfo.make_conninfo("", **{"connect_timeout": CONNECT_TIMEOUT} | given)
        self._size, self._patience = max_connections, reconnect_timeout
        self._pool: AsyncConnectionPool | None = None

    def __str__(self) -> str:
        return f"PostgreSQL table {self._prefix}_records"

    async def due(self) -> Mapping[str, float]:
        """When each unsettled session must next be opened."""
        return {id.decode(): due for id, due in await self._run("SELECT session, due FROM {0}_due")}

    async def settle(self, id: str, seq: int, until: float | None) -> None:
        """Note that a session whose last record is `seq` has nothing to do until then."""
        change = "DELETE FROM {0}_due" if until is None else "UPDATE {0}_due SET due = %(until)s"
        where = "WHERE session = %(session)s AND seq = %(seq)s"
        await self._run(f"{change} {where}", Place(id), seq=seq, until=until)

    async def _connect(self) -> None:
        import psycopg
        from psycopg_pool import AsyncConnectionPool

        if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
            raise BuildError("PostgresStore needs asyncio: psycopg does not run on trio")
        try:
            # Outside the pool, which would hide a wrong password behind a timeout.
            async with await psycopg.AsyncConnection.connect(self._conninfo) as connection:
                found = await connection.execute("SELECT to_regclass(%s)", [f"{self._prefix}_due"])
                if await found.fetchone() == (None,):  # Or it would need the right to create tables.
                    await connection.execute(_TABLES.format(self._prefix).encode())
        except psycopg.Error as error:
            raise self._failure(error) from None
        self._pool = AsyncConnectionPool(
            self._conninfo,
            kwargs={"autocommit": True},
            min_size=1,
            max_size=self._size,
            # The pool's own pauses double without end. Giving up early lets the next statement try afresh.
            reconnect_timeout=2 * LONGEST_PAUSE,
            open=False,
        )
        await self._pool.open()

    async def _disconnect(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            await pool.close()

    async def _read(self, place: Place, start: int) -> list[bytes]:
        query = f"SELECT record {_JOURNAL} AND seq >= %(start)s ORDER BY seq"
        return [record for (record,) in await self._run(query, place, start=start)]

    async def _insert(self, place: Place, seq: int, row: Row) -> Row | None:
        if await self._run(_INSERT, place, seq=seq, writer=row.writer, record=row.record):
            return row
        found = await self._run(f"SELECT writer, record {_JOURNAL} AND seq = %(seq)s", place, seq=seq)
        return Row(*found[0]) if found else None

    async def _run(self, statement: str, place: Place | None = None, **values: Any) -> list[Any]:
        import psycopg

        if place:
            values |= {"session": place.session.encode(), "child": place.child}
        give_up, pause = anyio.current_time() + self._patience, FIRST_PAUSE
        while True:
            try:
                return await self._try(statement.format(self._prefix), values)
            except psycopg.OperationalError as error:
                if anyio.current_time() >= give_up:
                    raise self._failure(error) from error
            except psycopg.Error as error:
                raise self._failure(error) from error
            await anyio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    async def _try(self, statement: str, values: dict[str, Any]) -> list[Any]:
        if (pool := self._pool) is None:
            raise self._not_connected()
        connection = await pool.getconn(min(self._patience, 2 * LONGEST_PAUSE))
        try:
            cursor = await connection.execute(statement.encode(), values, binary=True)
            return await cursor.fetchall() if cursor.description else []
        finally:
            with anyio.CancelScope(shield=True):  # Or a cancelled statement's connection is lost to the pool.
                await pool.putconn(connection)

    def _failure(self, error: Exception) -> JournalError:
        cause = str(error).partition("\n")[0]  # Later lines may quote the row.
        return JournalError(f"{self}: {cause}")
