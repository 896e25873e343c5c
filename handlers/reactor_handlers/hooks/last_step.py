"""Makes the model answer on the last step that `max_steps` allows, so that the turn ends with a reply."""

from msgspec.structs import replace

from reactor import (
    BuildError,
    Hook,
    ModelRequest,
    Replace,
    Reply,
    RunContext,
    UserMessage,
    after_model,
    before_model,
)

PROMPT = (
    "This is your last step, and you cannot call tools. "
    "Answer now with what you have, and say what is still undone."
)


def wrap_up(prompt: str = PROMPT) -> list[Hook]:
    """On a turn's last step, turn the tools off and ask the model to answer with what it has.

    Args:
        prompt: The message that asks for it. It is added to that one request, and not to the conversation.
    """
    if not (isinstance(prompt, str) and prompt.strip()):
        raise BuildError(f"wrap_up: prompt must be text that is not blank, got {prompt!r}")

    def wrap_up(request: ModelRequest, ctx: RunContext) -> Replace | None:
        if ctx.step != ctx.limits.max_steps:
            return None
        messages = [*request.messages, UserMessage(prompt, source="wrap_up")]
        return Replace(request.replace(messages=messages, tool_choice="none"))

    def drop_thinking(reply: Reply, ctx: RunContext) -> Replace | None:
        # Signed thinking depends on the messages before it, and later requests will lack the prompt.
        if ctx.step == ctx.limits.max_steps and reply.blocks and not reply.tool_calls:
            return Replace(replace(reply, blocks=()))
        return None

    return [before_model(wrap_up), after_model(drop_thinking)]
