"""The blocks with which a host marks one turn's model steps and tool calls."""

import contextlib
import copy
from collections.abc import AsyncIterator, Callable, Sequence
from contextvars import ContextVar
from typing import Any

import anyio

from reactor.agent import validation
from reactor.agent.model import ModelRequest
from reactor.agent.policy import error_result
from reactor.agent.pure.calls import CUT_OFF, NEVER_STARTED, result_for
from reactor.agent.pure.events import Stop
from reactor.agent.pure.messages import Message, Reply, ToolCall, ToolResult
from reactor.agent.pure.turns import limit_reached
from reactor.agent.result import Result, result_of
from reactor.agent.session import Session
from reactor.agent.tracking.driver import Handoff, TrackingDriver
from reactor.core import tokens
from reactor.errors import Closed, ModelError, ToolError, TurnError, describe, encodable
from reactor.machine.five_rows import RESPONDING
from reactor.machine.types import Event

ANOTHER_STEP = "The host did not take this answer, and asked for another."
current_turn: ContextVar["TrackedTurn | None"] = ContextVar("reactor_tracked_turn", default=None)


def one_at_a_time(lock: anyio.Lock, block: str) -> anyio.Lock:
    """The lock, unless this task would wait for itself."""
    if lock.locked() and lock.statistics().owner == anyio.get_current_task():
        raise RuntimeError(f"this cannot be marked inside a {block}; leave that block first")
    return lock


class ModelStep:
    """One model step of a tracked turn.

    Attributes:
        request: As the `before_model` hooks left it. Pass streamed text to `request.stream`.
        reply: After the block, the reply as hooks left it and the journal holds it. Go on with this one.
        feedback: After the block, a hook's reason for denying the answer. Send it to the model.
    """

    def __init__(self, request: ModelRequest) -> None:
        self.request = request
        self.reply = Reply()
        self.feedback: str | None = None
        self._provided: Reply | None = None

    def provide(self, reply: Reply) -> None:
        """Say what the model answered.

        Args:
            reply: The model's reply.
        """
        self._provided = validation.reply(reply)


class ToolUse:
    """One call of a tracked turn, which the journal names as started. Made by `TrackedTurn.tool_call`.

    Args:
        call: The call.
        arguments: As the `before_tool` hooks left them. Run the tool with these.

    Attributes:
        result: After the block, the result as hooks left it and the journal holds it.
    """

    def __init__(self, call: ToolCall, arguments: dict[str, Any]) -> None:
        self._call = call
        self.arguments = validation.changed_call(call, arguments).arguments
        self.result = validation.result(call, None)

    def provide(self, result: Any) -> None:
        """Say what the tool returned.

        Args:
            result: Anything that a tool of Reactor's may return.
        """
        self.result = validation.result(self._call, result)


class TrackedTurn:
    """A turn that the host is running. Made by `Tracker.turn`.

    Args:
        session: The session that it is in.
        driver: That session's driver.
        number: The number of the turn's message.
        text: The user's message, as hooks left it.
    """

    def __init__(self, session: Session[Any], driver: TrackingDriver, number: int, text: str) -> None:
        self._session = session
        self._driver = driver
        self._number = number
        self.text = text
        self._one_step = anyio.Lock()
        self._unmarked: list[ToolCall] = []  # The last reply's calls that the host has not marked yet.
        self._batch_at = 0  # That reply's index in the conversation.
        self._failed_step: tuple[Handoff, str] | None = None  # A step that the host may try again.

    @staticmethod
    def current() -> "TrackedTurn":
        """The turn whose block the caller is in, for code that a host library calls.

        Raises:
            Closed: There is none. Within a tool call there is none either.
        """
        turn = current_turn.get()
        if turn is None:
            raise Closed("no turn is being tracked here; run this inside `async with tracker.turn(text)`")
        return turn

    @property
    def messages(self) -> Sequence[Message]:
        """The whole conversation so far."""
        return self._session.messages

    @property
    def result(self) -> Result[str]:
        """How the turn ended, once its block has."""
        c = self._driver.conversation
        ending = c.endings.find(self._number)
        if ending is None:
            raise RuntimeError("the turn is not over; read its result after its block")
        return result_of(c, ending)

    @contextlib.asynccontextmanager
    async def model_step(self) -> AsyncIterator[ModelStep]:
        """Mark one request to the model. Calls of the last reply that were never marked are `cancelled`.

        An error leaves the block as itself, and another step after it counts against `model_retries`.

        Raises:
            TimeoutError: `model_timeout` or `stall_timeout` cancelled the block, and a retry is allowed.
        """
        driver = self._driver
        async with one_at_a_time(self._one_step, "model step"):
            token, handoff = await self._next_step()
            step, first = ModelStep(handoff.input), len(driver.conversation.messages)
            try:
                with handoff.scope:
                    yield step
                    if step._provided is None:
                        raise RuntimeError("a model step must end with step.provide(reply)")
            except BaseException as error:
                self._failed_step = handoff, describe(error)
                raise
            handoff.output = step._provided
            await self._until(lambda: token not in driver.loop.snapshot.plan.jobs)
            added = driver.conversation.messages[first:]
            if not (added and isinstance(added[0], Reply)):
                raise TimeoutError("the model step timed out")
            step.reply = copy.deepcopy(added[0])  # The host goes on with it, and may change it.
            self._unmarked, self._batch_at = list(added[0].tool_calls), first
            step.feedback = added[1].text if len(added) > 1 and added[1].source == "feedback" else None

    @contextlib.asynccontextmanager
    async def tool_call(self, call: ToolCall) -> AsyncIterator[ToolUse]:
        """Mark one call. Entering waits for its hooks and any approval. An error leaves the block as itself.

        Args:
            call: One of the last reply's calls. Any other is first journalled as a step of its own.

        Raises:
            ToolError: With the text to give the model. On entry: the call is refused, and the block does
                not run. On exit: it timed out, or a hook withheld its result.
        """
        known = self._claim(call)
        if known is None:
            async with self.model_step() as step:
                step.provide(Reply(tool_calls=(call,)))
            if not self._unmarked:
                raise ToolError("A hook took this call away.")
            known = self._unmarked.pop(0)
        driver, batch_at, handoff = self._driver, self._batch_at, Handoff()
        driver.handoffs[tokens.for_tool(known.id)] = handoff

        def result() -> Any:
            return self._result_of(known, batch_at)

        try:
            await self._until(lambda: handoff.input is not None or result())
            if result():
                raise ToolError(result().text)
            use, outer = ToolUse(known, handoff.input), current_turn.set(None)
            try:
                with handoff.scope:
                    yield use
                    handoff.output = use.result
            except Exception as error:
                handoff.output = error_result(known, error)
                await driver.until(result)
                raise
            finally:
                current_turn.reset(outer)
        except anyio.get_cancelled_exc_class():
            # The host's own task was cancelled. The job must still end, with the truth about the call.
            if handoff.output is None and handoff.input is None:
                handoff.output = result_for(known, "cancelled", NEVER_STARTED)
            elif handoff.output is None:
                handoff.output = result_for(known, "unknown", CUT_OFF)
            driver.loop.waiters.wake_readers()
            raise
        await self._until(result)
        use.result = result()
        if use.result.status in ("denied", "timeout"):
            raise ToolError(use.result.text)

    def skip(self, call: ToolCall, reason: str) -> None:
        """Give an `error` result to a call that the host will not run, such as one with bad arguments.

        Args:
            call: One of the last reply's calls.
            reason: The result's text.
        """
        known = self._claim(call)
        if known:
            self._driver.skipped[known.id] = result_for(known, "error", encodable(reason))
            self._driver.loop.waiters.wake_readers()

    def _claim(self, call: ToolCall) -> ToolCall | None:
        """The last reply's own form of this call. Its id differs if the model's was empty or repeated."""
        named = [each for each in self._unmarked if each.name == call.name]
        found = [each for each in named if each.id == call.id]
        if not found:
            found = [each for each in named if each.arguments == call.arguments]
        if not found:
            return None
        self._unmarked.remove(found[0])
        return found[0]

    def _result_of(self, call: ToolCall, batch_at: int) -> ToolResult | None:
        """A call's result, whether its batch is still open or has entered the conversation."""
        c = self._driver.conversation
        size = len(c.messages[batch_at].tool_calls)
        results = [
            *c.messages[batch_at + 1 : batch_at + 1 + size],
            *(each.result for each in c.calls if each.phase == "done"),
        ]
        return next((r for r in results if isinstance(r, ToolResult) and r.call_id == call.id), None)

    async def _next_step(self) -> tuple[str, Handoff]:
        """Close what the host left open in the last step, and wait until the next one's request is ready."""
        driver = self._driver
        self._stop_if_over()
        while self._unmarked:
            call = self._unmarked.pop()
            driver.skipped[call.id] = result_for(call, "cancelled", NEVER_STARTED)
        if self._failed_step:
            failed, why = self._failed_step
            self._failed_step = None
            failed.output = ModelError(why, retryable=True, retry_after=0)
        if driver.loop.snapshot.state == RESPONDING:
            await self._reopen()

        def unclaimed_step() -> str | None:
            token = driver.conversation.running.model_token
            return None if token in driver.handoffs else token

        # A step can time out before its request is ready. The host then claims the retry instead.
        while True:
            await self._until(unclaimed_step)
            token, handoff = unclaimed_step() or "", Handoff()
            driver.handoffs, driver.skipped = {token: handoff}, {}
            self._failed_step = handoff, "the host left the step before it began"
            await self._until(lambda: handoff.input or unclaimed_step())  # noqa: B023
            self._failed_step = None
            if not unclaimed_step():
                return token, handoff

    async def _reopen(self) -> None:
        """The host goes on past an answer, which to the table is steering."""
        limit = limit_reached(self._driver.conversation)
        if limit:
            await self._driver.end_turn(
                Event("aborted", Stop(reason=f"the host asked for another step past {limit}"))
            )
        else:
            await self._session.notify(ANOTHER_STEP, source="feedback", wake=True)
            self._driver.may_respond = True

    def _stop_if_over(self) -> None:
        if self._driver.is_over(self._number):
            raise TurnError(self.result.outcome, self.result.error)

    async def _until(self, condition: Callable[[], object]) -> None:
        await self._driver.until(lambda: self._driver.is_over(self._number) or condition())
        self._stop_if_over()
