"""The back and forth of `reactor chat`. Replies go to standard output, and all else to standard error."""

import concurrent.futures
import contextlib
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

import click
import msgspec
from anyio.from_thread import BlockingPortal

from reactor import (
    Approval,
    ApprovalNeeded,
    MessageAdded,
    ReactorError,
    Reply,
    Reset,
    Retraction,
    Session,
    TextDelta,
    ToolCall,
    ToolCalled,
    ToolFinished,
    Transitioned,
    Turn,
    TurnEnded,
    Update,
)
from reactor_handlers.cli.chat_input import Keyboard
from reactor_handlers.cli.terminal import one_line, printable

T = TypeVar("T")
_WIDTH = 160
_RECALLED = 4
_TROUBLES = {"model_failed": "failed", "model_timeout": "timed out", "stall_timeout": "went silent"}
_EARLY_STOPS = {
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens"), "reached its token limit"),
    "model_context_window_exceeded": "filled the model's context",
    "refusal": "is a refusal",
    "content_filter": "was stopped by the provider's filter",
}


class Dialogue:
    """Made in the session's thread, as soon as it opens. `run` is called from the main one."""

    def __init__(
        self, session: Session[Any], portal: BlockingPortal, keyboard: Keyboard, *, approve_all: bool
    ) -> None:
        self._session, self._portal, self._keyboard = session, portal, keyboard
        self._approve_all = approve_all
        self._cursor, self._earlier = session.cursor, session.messages
        self._unfinished, self._unanswered = session.turn, session.approvals
        self._mid_line = False

    def run(self) -> None:
        """Talk until the input ends."""
        self._recall()
        turn, approvals = self._unfinished, self._unanswered
        while turn is not None:
            self._note("going on with the unfinished turn")
            self._follow(turn, approvals)
            turn, approvals = self._portal.call(lambda: self._session.turn), []
        while (text := self._next_message()) is not None:
            self._follow(self._wait(self._session.send, text), [])

    def _recall(self) -> None:
        if self._earlier:
            self._note(f"resumed after {len(self._earlier)} messages")
        for message in self._earlier[-_RECALLED:] if self._keyboard.is_terminal else ():
            said = message.text or ", ".join(map(_spelt, message.tool_calls))
            self._note(f"{message.role}: {one_line(said, _WIDTH)}")

    def _next_message(self) -> str | None:
        if self._keyboard.is_terminal:
            with contextlib.suppress(KeyboardInterrupt):
                return self._keyboard.message()
            click.echo(err=True)
            self._note("Ctrl-D, or Ctrl-C again, to leave")
        try:
            return self._keyboard.message()
        except KeyboardInterrupt:
            click.echo(err=True)
            raise click.exceptions.Exit(130) from None

    def _follow(self, turn: Turn[Any], approvals: Sequence[Approval] | None) -> None:
        while approvals is not None:
            try:
                for approval in approvals:
                    self._settle(approval)
            except KeyboardInterrupt:
                click.echo(err=True)
                self._session.interrupt()
            approvals = self._wait(self._show, turn)
        result = self._wait(turn.result)
        if result.outcome == "interrupted":
            self._note("interrupted")
        elif result.outcome != "done":
            why = result.error if result.outcome == "failed" else f"{result.outcome}: {result.error}"
            if not self._keyboard.is_terminal:  # The later lines were written for an answer that never came.
                raise ReactorError(why)
            self._note(one_line(why))

    def _settle(self, approval: Approval) -> None:
        if approval not in self._portal.call(lambda: self._session.approvals):
            return
        agreed: bool | None = True
        if not self._approve_all:
            self._note(f"needs approval: {printable(_spelt(approval.call))}")
            agreed = self._keyboard.agrees("Run it?")
        if agreed is None:
            self._note("nobody answered; to run such calls without asking, add --yes")
        with contextlib.suppress(LookupError):  # It timed out while the question stood.
            self._wait(self._session.approve if agreed else self._session.deny, approval.id)

    def _wait(self, function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """Run something in the session's thread. Meanwhile, Ctrl-C ends the turn."""
        with _on_ctrl_c(self._interrupt):
            future = self._portal.start_task_soon(function, *arguments)
            while not future.done():  # On Windows, a wait with no timeout hears no signal.
                concurrent.futures.wait([future], timeout=0.1)
            return future.result()

    def _interrupt(self) -> None:
        self._mid_line = self._mid_line or self._keyboard.is_terminal  # The terminal has shown "^C".
        self._session.interrupt()

    async def _show(self, turn: Turn[Any]) -> Sequence[Approval] | None:
        """Print updates until there is something to ask or, returning None, the turn is over."""
        async with contextlib.aclosing(self._session.updates(after=self._cursor)) as updates:
            async for update in updates:
                self._cursor = update.cursor
                self._print(update)
                match update:
                    case ApprovalNeeded():
                        return [update.approval]
                    case Reset():
                        return None if turn.done else update.approvals
                    case TurnEnded() if update.turn == turn.id:
                        break
        return None

    def _print(self, update: Update) -> None:
        match update:
            case TextDelta(text=text) | Reset(text=text) if text:
                click.echo(printable(text.replace("\r", "")), nl=False)
                self._mid_line = not text.endswith("\n")
            case MessageAdded(message=Reply(stop_reason=str(why))) if why in _EARLY_STOPS:
                self._note(f"the reply {_EARLY_STOPS[why]}")
            case MessageAdded() | TurnEnded():
                self._end_line()
            case Retraction():
                self._note("the unfinished reply above is withdrawn")
            case ToolCalled(call=call):
                self._note(f"call {one_line(_spelt(call), _WIDTH)}")
            case ToolFinished(result=result):
                self._note(one_line(f"{result.name} {result.status}: {result.text}", _WIDTH))
            case Transitioned(event=event, target="THINKING") if event in _TROUBLES:
                self._note(f"the model {_TROUBLES[event]}; trying again")
            case Transitioned(event="compacted"):
                self._note("the earlier messages are summarised, to make room")

    def _note(self, text: str) -> None:
        self._end_line()
        click.secho(f"[{text}]", dim=True, err=True)

    def _end_line(self) -> None:
        if self._mid_line:
            click.echo()
            self._mid_line = False


def _spelt(call: ToolCall) -> str:
    return f"{call.name} {msgspec.json.encode(call.arguments).decode()}"


@contextlib.contextmanager
def _on_ctrl_c(action: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Signals never come here.
        yield
        return
    before = signal.signal(signal.SIGINT, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
