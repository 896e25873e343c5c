"""`Sessions`: the pool, which owns each session so that a turn outlives the request that began it."""

import contextlib
import contextvars
import functools
import os
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, get_args

import anyio

from reactor.agent.driver import AgentDriver, Approver
from reactor.agent.pool.resident import Resident
from reactor.agent.pool.slots import Slots, SlottedDriver
from reactor.agent.result import OutputT
from reactor.agent.session import Session
from reactor.core.limits import is_amount
from reactor.errors import BuildError, Closed, DataError, JournalConflict, describe, encodable
from reactor.journal.folder import FolderStore
from reactor.journal.store import Store
from reactor.runtime.backends import current_backend
from reactor.runtime.log import bound_log
from reactor.runtime.tasks import Crew, Task, is_failure
from reactor.suggestions import did_you_mean

if TYPE_CHECKING:
    from reactor.agent.agent import Agent

MAX_ID_LENGTH = 512
FIRST_RETRY, LONGEST_RETRY = 1.0, 60.0

WhenMissing = Literal["create", "raise", "wait"]


class Sessions(Generic[OutputT]):
    """Made by `agent.sessions()`, and open for the length of an `async with` block. It can be reopened.

    `len(sessions)` and `id in sessions` tell what is in memory now. A block that ends normally first waits
    for the turns, up to `shutdown_timeout`. Any that are left go on when a pool next opens the store.

    Attributes:
        agent: The agent that every session runs.
        store: Where the journals are.
    """

    def __init__(
        self,
        agent: "Agent[OutputT]",
        store: Store | str | os.PathLike[str],
        *,
        max_running: int | None,
        idle_timeout: float | None,
        shutdown_timeout: float | None,
        deps: Any,
        approver: Approver | None,
        log: Any,
        log_data: bool,
    ) -> None:
        _check_options(store, max_running, idle_timeout=idle_timeout, shutdown_timeout=shutdown_timeout)
        self.agent = agent
        self.store: Store = FolderStore(store) if isinstance(store, str | os.PathLike) else store
        self._max_running = max_running
        self._idle_timeout, self._shutdown_timeout = idle_timeout, shutdown_timeout
        self._deps, self._approver, self._log, self._log_data = deps, approver, log, log_data
        self._residents: dict[str, Resident] = {}
        self._alarms: dict[str, Callable[[], None]] = {}  # For each closed session that is due, its cancel.
        self._retries: dict[str, float] = {}  # For each that has failed, the last pause.
        self._watchers: dict[str, set[anyio.Event]] = {}  # For each missing session, who waits for it.
        self._block: contextlib.AbstractAsyncContextManager[None] | None = None
        self._open = False

    def __len__(self) -> int:
        return len(self._residents)

    def __bool__(self) -> bool:
        return True

    def __contains__(self, id: object) -> bool:
        return id in self._residents

    async def __aenter__(self) -> Self:
        if self._block is not None:
            raise RuntimeError("this pool is open already; enter it once, as in the app's lifespan")
        self._block = self._running()
        try:
            await self._block.__aenter__()
        except BaseException:
            self._block = None
            raise
        return self

    async def __aexit__(self, *raised: Any) -> bool | None:
        assert self._block is not None
        try:
            return await self._block.__aexit__(*raised)
        finally:
            self._block = None

    @contextlib.asynccontextmanager
    async def open(self, id: str, *, when_missing: WhenMissing = "create") -> AsyncIterator[Session[OutputT]]:
        """The session with this id, new or resumed. Any number of tasks may have it open at once.

        Leaving the block, in any way, neither waits for the session's turn nor stops it.

        Args:
            id: Any text of 1 to 512 characters.
            when_missing: If there is no such session, `create` makes it, `raise` raises `LookupError`, and
                `wait` waits until another task of this pool has made it.

        Raises:
            DataError: The id is not text of 1 to 512 characters.
            JournalError: The journal is damaged or out of reach, or another writer has it.
            Closed: The pool is not open.
        """
        _check_id(id)
        if when_missing != "create":
            await self._find(id, when_missing)
        while True:
            self._check_open()
            resident = self._residents.get(id) or self._admit(id)
            resident.holders += 1
            try:
                if not resident.opened:
                    await resident.ready.wait()
                if resident.usable:
                    yield resident.session
                    return
            finally:
                resident.let_go()
            await resident.gone.wait()
            if resident.error and not resident.opened:
                raise resident.error

    def _check_open(self) -> None:
        if not self._open:
            raise Closed("the pool is not open; use it inside its `async with` block")

    async def _find(self, id: str, when_missing: WhenMissing) -> None:
        if when_missing not in (known := get_args(WhenMissing)):
            raise BuildError(f"when_missing cannot be {when_missing!r}{did_you_mean(when_missing, known)}")
        self._check_open()
        if id in self._residents:
            return
        # It watches first, since the session may be made while the store is being read.
        self._watchers.setdefault(id, set()).add(made := anyio.Event())
        try:
            if await self.store.journal(id).read() or made.is_set():
                return
            if when_missing == "raise":
                raise LookupError(f"there is no session {id!r}")
            await made.wait()
        finally:
            self._watchers[id].remove(made)
            if not self._watchers[id]:
                del self._watchers[id]

    def _wake_watchers(self, id: str) -> None:
        for made in self._watchers.get(id, ()):
            made.set()

    @contextlib.asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        self._backend, self._context = current_backend(), contextvars.copy_context()
        self._crew = Crew(self._backend, None)
        self._slots = None if self._max_running is None else Slots(self._max_running)
        error: BaseException | None = None
        async with contextlib.AsyncExitStack() as stack:
            if isinstance(self.store, contextlib.AbstractAsyncContextManager):
                await stack.enter_async_context(self.store)
            due = await self.store.due()
            await stack.enter_async_context(self._backend.hosting())
            # Errors are carried past the host of the tasks, which on trio would wrap them in a group.
            try:
                self._open = True
                for id, when in due.items():
                    self._reopen_at(id, when)
                yield
                await self._drain()
            except BaseException as raised:
                error = raised
            try:
                await self._stop()
            except BaseException as raised:
                error = error or raised
        if error:
            raise error

    async def _drain(self) -> None:
        with anyio.move_on_after(self._shutdown_timeout):
            while busy := [each for each in self._residents.values() if not each.at_rest]:
                for resident in busy:
                    await resident.ready.wait()
                    with contextlib.suppress(Exception):  # Its own task reports that.
                        await resident.session._loop.until(resident.session._loop.at_rest)
                    if not resident.usable:
                        await resident.gone.wait()
        with anyio.move_on_after(self.agent.limits.journal_timeout):
            for resident in list(self._residents.values()):
                await resident.settle(self.store)

    async def _stop(self) -> None:
        self._open = False
        if self._slots:
            self._slots.close()
        while self._alarms:
            self._alarms.popitem()[1]()
        self._retries.clear()
        for id in self._watchers:
            self._wake_watchers(id)
        for task in self._crew.tasks:
            task.cancel()
        try:
            await self._crew.join(lambda _: None)
        finally:
            for resident in list(self._residents.values()):  # Their tasks were cancelled before they began.
                self._remove(resident)

    def _admit(self, id: str) -> Resident:
        agent, deps, approver = self.agent, self._deps, self._approver
        if self._slots:
            driver: AgentDriver = SlottedDriver(agent, deps, approver, self._slots)
        else:
            driver = AgentDriver(agent, deps, approver, True)
        session = agent._session(driver, self.store.journal(id), (), id, self._log, self._log_data)
        resident = self._residents[id] = Resident(id, session)
        self._wake_watchers(id)
        if was_due := id in self._alarms:
            self._alarms.pop(id)()
        # In the pool's context: the first request to open a session must not lend it its variables.
        self._crew.start("session", functools.partial(self._keep, resident, was_due), self._context)
        return resident

    async def _keep(self, resident: Resident, was_due: bool, _: Task) -> None:
        id, due = resident.id, None
        try:
            due = await resident.stay(self.store, self._idle_timeout)
            self._retries.pop(id, None)
        except BaseException as error:
            if not is_failure(error):
                raise
            resident.error = error
            # A writer that was fenced off stands down. One that was kept out waits for its turn.
            fenced = resident.opened and isinstance(error, JournalConflict)
            due = self._on_failure(id, error, retry=(resident.opened or was_due) and not fenced)
        finally:
            self._remove(resident)
        if due is not None and self._open:
            self._reopen_at(id, due)

    def _remove(self, resident: Resident) -> None:
        del self._residents[resident.id]
        if self._slots and isinstance(driver := resident.session._driver, SlottedDriver):
            self._slots.leave(driver)
        resident.ready.set()
        resident.gone.set()

    def _on_failure(self, id: str, error: BaseException, *, retry: bool) -> float | None:
        """Log a session's failure, and return when to try it again."""
        last = self._retries.pop(id, None)
        pause = None
        if retry:
            pause = self._retries[id] = FIRST_RETRY if last is None else min(2 * last, LONGEST_RETRY)
        if log := bound_log(self._log, id, self.agent.machine.name):
            log.error("reactor.session_failed", error=describe(error), retry_in=pause)
        return None if pause is None else self._backend.time() + self._backend.epoch + pause

    def _reopen_at(self, id: str, when: float) -> None:
        def reopen() -> None:
            try:
                self._admit(id)
            except Exception as error:
                del self._alarms[id]
                self._on_failure(id, error, retry=False)

        when -= self._backend.epoch
        self._alarms[id] = self._backend.call_at(when, reopen)
        if when <= self._backend.time():
            self._alarms[id]()
            reopen()


def _check_options(store: object, max_running: object, **timeouts: object) -> None:
    mistakes = [
        f"{name} is a number of seconds, 0 or more, not {value!r}"
        for name, value in timeouts.items()
        if value is not None and not is_amount(value, zero=True)
    ]
    if max_running is not None and not is_amount(max_running, fractional=False):
        mistakes.append(f"max_running is a whole number, above 0, not {max_running!r}")
    if isinstance(store, str) and "://" in store:
        mistakes.append("store is a folder's path, not a URL; databases are in reactor_handlers.stores")
    elif not isinstance(store, str | os.PathLike | Store):
        mistakes.append(f"store is a folder's path or a Store, not {type(store).__name__}")
    if mistakes:
        raise BuildError(*mistakes)


def _check_id(id: object) -> None:
    if not isinstance(id, str):
        raise DataError(f"a session's id is text, not {type(id).__name__}")
    if not 0 < len(id) <= MAX_ID_LENGTH:
        raise DataError(f"a session's id has 1 to {MAX_ID_LENGTH} characters, not {len(id)}")
    if encodable(id) != id:
        raise DataError("a session's id cannot hold a lone surrogate")
