"""What an adapter can carry from a `before_model` hook into its library's own request."""

from reactor import ModelStep, ReactorError, TrackedTurn


def added_instructions(turn: TrackedTurn, step: ModelStep) -> str:
    """The instructions that hooks set. A change to the messages is an error: it must not go unheeded."""
    shown, kept = step.request.messages, turn.messages
    if shown is not kept and list(shown) != list(kept):
        raise ReactorError(
            "a before_model hook changed the messages, which this library keeps for itself; "
            "through an adapter, a hook can add instructions, or abort"
        )
    return step.request.instructions
