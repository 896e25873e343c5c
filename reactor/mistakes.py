"""`Mistake`: one message of a `BuildError`, which also knows what it is about."""

from typing import Self

INITIAL = object()  # The subject of a mistake in a table's choice of initial state.


class Mistake(str):
    """A message that reads as any other. A caller that knows where its subject came from can say so.

    A file reader does that with a line number, and the command line with the name of an option. Neither
    has to take the text apart.

    Attributes:
        subject: What the message is about: a `Row`, a state's name, `INITIAL`, or a path within a scenario.
        cause: What is wrong, without the words that name the subject.
    """

    subject: object
    cause: str

    def __new__(cls, message: str, subject: object = None, cause: str | None = None) -> Self:
        mistake = super().__new__(cls, message)
        mistake.subject = subject
        mistake.cause = message if cause is None else cause
        return mistake


class ScenarioMistake(Mistake):
    """A mistake in a scenario. Its subject is a path such as `faults[0].at`."""


def scenario_mistake(path: str, cause: str) -> str:
    """The message for a mistake at a path within a scenario, or in the whole of it if the path is empty."""
    if not path:
        return f"scenario: {cause}"
    return ScenarioMistake(f"scenario.{path}: {cause}", path, cause)
