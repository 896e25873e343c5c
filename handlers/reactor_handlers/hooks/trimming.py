"""Keeps a huge tool result from filling the model's context, and the journal."""

from collections.abc import Iterable

from msgspec.structs import replace

from reactor import BuildError, Hook, Replace, ToolResult, after_tool

MIN_CHARS = 200  # Room for the note, and some text on either side.


def trim_results(max_chars: int = 20_000, *, tools: Iterable[str] = ()) -> Hook:
    """Cut the middle out of a result longer than `max_chars`, and say so in its place.

    Args:
        max_chars: The most characters that are kept, the note included.
        tools: The tools whose results are trimmed. By default, all.
    """
    if not (isinstance(max_chars, int) and max_chars >= MIN_CHARS):
        raise BuildError(
            f"trim_results: max_chars must be a whole number, {MIN_CHARS} or more, got {max_chars!r}"
        )

    def trim_results(result: ToolResult) -> Replace | None:
        text = result.text
        if len(text) <= max_chars:
            return None
        note = f"\n[The middle of this result is left out: it had {len(text):,} characters. Ask for less.]\n"
        half = (max_chars - len(note)) // 2
        return Replace(replace(result, text=text[:half] + note + text[-half:]))

    tool_names = [tools] if isinstance(tools, str) else tools
    return after_tool(trim_results, *tool_names)
