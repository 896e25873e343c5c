"""One structlog event for each record. Reactor never configures logging, and is silent until the host has."""

import contextlib
import sys
import traceback
from contextvars import ContextVar
from typing import Any

from reactor.core import Step
from reactor.core.codec import decode, encode

# A sweep's thousands of runs would drown the host's real ones.
simulated: ContextVar[bool] = ContextVar("reactor_simulated", default=False)


def bound_log(log: Any, session: str, machine: str) -> Any:
    if log is None:
        # A host that has not imported structlog has not configured it, and need not pay for the import.
        structlog = sys.modules.get("structlog")
        if structlog is None or not structlog.is_configured():
            return None
        log = structlog.get_logger("reactor")
    return log.bind(session=session, machine=machine)


def log_step(log: Any, source: str, taken: Step[Any], ids: dict[str, Any], with_data: bool) -> None:
    if simulated.get():
        return
    after, event = taken.snapshot, taken.event
    if event.token is not None:
        ids["token"] = event.token
    try:
        if with_data and event.data is not None:
            ids["data"] = decode(encode(event.data))
    except ValueError:
        ids["data"] = repr(event.data)
    with contextlib.suppress(Exception):  # The step stands, and a broken logger must not cost it its effects.
        log.info(
            f"reactor.{taken.kind}",
            seq=after.seq,
            source=str(source),
            trigger=str(event.name),
            target=str(after.state),
            time=after.time,
            **ids,
        )


def log_warning(log: Any, what: str, error: BaseException | None = None, **fields: Any) -> None:
    if error:  # As text: given the exception, a renderer may print each frame's locals, and so the messages.
        fields["exception"] = "".join(traceback.format_exception(error))
    with contextlib.suppress(Exception):
        log.warning(what, **fields)
