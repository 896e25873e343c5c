"""How a turn ended."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from reactor.agent import validation
from reactor.agent.pure.conversation import Conversation, Outcome, TurnResult
from reactor.agent.pure.messages import Message, Usage, copies_for_host
from reactor.errors import TurnError

if TYPE_CHECKING:  # A default spares users an annotation, but Python has them only from 3.13.
    import typing_extensions

    OutputT = typing_extensions.TypeVar("OutputT", default=str)
else:
    OutputT = TypeVar("OutputT")


@dataclasses.dataclass(frozen=True)
class Result(Generic[OutputT]):
    """A finished turn. Reaching a limit is an outcome, not an exception.

    Attributes:
        outcome: `done`, `interrupted`, `timeout`, `max_steps`, `budget`, `denied`, `aborted` or `failed`.
        text: The text of the turn's last reply.
        steps: The model steps that it took.
        usage: The tokens that it used, its tools' included.
        messages: The whole conversation as the turn left it, fit for `history=`.
        new_messages: Those that the turn added.
        error: Why it was not `done`.
        output: The typed answer, or the text if the agent has no `output=`. None unless `done`.
    """

    outcome: Outcome
    text: str
    steps: int
    usage: Usage
    messages: Sequence[Message] = dataclasses.field(repr=False)
    new_messages: Sequence[Message] = dataclasses.field(repr=False)
    error: str | None
    output: OutputT | None = dataclasses.field(repr=False)
    _cause: BaseException | None = dataclasses.field(default=None, repr=False, compare=False)

    def check(self) -> Self:
        """This result, if its outcome is `done`.

        Raises:
            TurnError: If it is any other.
        """
        if self.outcome != "done":
            raise TurnError(self.outcome, self.error) from self._cause
        return self


def result_of(
    c: Conversation, ending: TurnResult, output_type: Any = None, cause: BaseException | None = None
) -> Result[Any]:
    """The result of one of a conversation's finished turns. `cause` is the exception that failed it."""
    messages = c.messages.upto(ending.stop)
    new = messages.view(ending.first)
    text = next((message.text for message in reversed(new) if message.role == "assistant"), "")
    output = None
    if ending.outcome == "done":
        output = text if output_type is None else validation.output(text, output_type)
    messages_copy, new_copy = copies_for_host(messages), copies_for_host(new)
    return Result(
        ending.outcome, text, ending.steps, ending.usage, messages_copy, new_copy, ending.error, output, cause
    )
