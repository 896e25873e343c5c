"""Reaches a session's workflow: requests are updates, which start it if need be, and waits are queries."""

import asyncio
import contextlib
import os
from typing import TYPE_CHECKING, Any, TypeVar

from temporalio.client import (
    Client,
    WithStartWorkflowOperation,
    WorkflowExecutionStatus,
    WorkflowQueryRejectedError,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.common import QueryRejectCondition, RawValue, WorkflowIDConflictPolicy
from temporalio.service import RPCError, RPCStatusCode

from reactor import BuildError, Busy, Closed, DataError, FolderStore, JournalError, Store
from reactor.worker import RemoteSession
from reactor_handlers.temporal.payloads import with_store, wrap
from reactor_handlers.temporal.workflow import OPENING, POST, QUERY, WORKFLOW

if TYPE_CHECKING:  # For the default, which `typing` has only from Python 3.13.
    import typing_extensions

    OutputT = typing_extensions.TypeVar("OutputT", default=str)
else:
    OutputT = TypeVar("OutputT")
StoreLike = Store | str | os.PathLike[str]
LONGEST_ID, LONGEST_QUEUE = 500, 160  # Even with the queue's name escaped, within Temporal's 1,000 bytes.
_OURS = {error.__name__: error for error in (Busy, DataError, JournalError)}
# The run ended or handed over as the request came, has too many under way, or has no worker just now.
_PASSING = (
    RPCStatusCode.ABORTED,
    RPCStatusCode.RESOURCE_EXHAUSTED,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.FAILED_PRECONDITION,
)


def temporal_session(
    client: Client, store: StoreLike, id: str, *, task_queue: str, output: type[OutputT] | None = None
) -> RemoteSession[OutputT]:
    """A conversation on Temporal. The first request starts it, and it needs no closing.

    Args:
        client: A connected Temporal client.
        store: The workers' store, or the path of their folder.
        id: The session's id.
        task_queue: The workers' task queue, which stands for their agent.
        output: The agent's `output`, for typed results.
    """
    if not (isinstance(id, str) and id.isprintable() and 0 < len(id.encode()) <= LONGEST_ID):
        raise BuildError(f"on Temporal, a session's id is 1 to {LONGEST_ID} bytes of printable text")
    check_task_queue(task_queue)
    store = as_store(store)
    link = WorkflowLink(with_store(client, store), task_queue, id)
    return RemoteSession(id, link, store.journal(id), output=output)


def check_task_queue(name: str) -> None:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= LONGEST_QUEUE):
        raise BuildError(f"task_queue is 1 to {LONGEST_QUEUE} bytes of printable text")


def as_store(store: StoreLike) -> Store:
    if isinstance(store, str) and "://" in store:
        raise BuildError("store is a folder's path, not a URL; databases are in reactor_handlers.stores")
    if isinstance(store, str | os.PathLike):
        return FolderStore(store)
    if not isinstance(store, Store):
        raise BuildError(f"store is a folder's path or a Store, not {type(store).__name__}")
    return store


class WorkflowLink:
    def __init__(self, client: Client, task_queue: str, session: str) -> None:
        self._client, self._task_queue, self._session = client, task_queue, session
        # Escaped, so that no two pairs of queue and session make the same id.
        self._workflow_id = f"{task_queue.replace('%', '%25').replace('/', '%2F')}/{session}"

    async def post(self, request: bytes) -> bytes:
        start: WithStartWorkflowOperation[Any, Any] = WithStartWorkflowOperation(
            WORKFLOW,
            args=[self._session, None],
            id=self._workflow_id,
            task_queue=self._task_queue,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        )
        try:
            answer: RawValue = await self._client.execute_update_with_start_workflow(
                POST, wrap(self._session, request), start_workflow_operation=start, result_type=RawValue
            )
        except WorkflowUpdateFailedError as error:
            kind = _OURS.get(getattr(error.cause, "type", None) or "", Closed)
            raise kind(getattr(error.cause, "message", str(error))) from None
        except (RPCError, WorkflowUpdateRPCTimeoutOrCancelledError) as error:
            with contextlib.suppress(Exception, asyncio.CancelledError):
                await start.workflow_handle()  # It holds the same error, which asyncio would log as unseen.
            # The SDK reports the caller's own cancellation as its error.
            if (task := asyncio.current_task()) and task.cancelling():
                raise (error.__cause__ or error) from None
            if isinstance(error, RPCError) and error.status not in _PASSING:
                raise
            raise Busy(str(error)) from error
        return answer.payload.data

    async def query(self, question: bytes) -> bytes | None:
        handle = self._client.get_workflow_handle(self._workflow_id)
        while True:
            try:
                answer: RawValue = await handle.query(
                    QUERY,
                    wrap(self._session, question),
                    result_type=RawValue,
                    reject_condition=QueryRejectCondition.NOT_OPEN,
                )
                if answer.payload.data != OPENING:
                    return answer.payload.data
            except WorkflowQueryRejectedError as error:
                if error.status != WorkflowExecutionStatus.CONTINUED_AS_NEW:
                    return None
            except RPCError as error:
                if error.status == RPCStatusCode.NOT_FOUND:
                    return None
                if error.status not in _PASSING:
                    raise
            await asyncio.sleep(0.05)
