"""`draw`: a table as the text of a diagram."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from reactor import BuildError, Machine, Row, did_you_mean
from reactor_handlers.machines.diagrams.dot import to_dot
from reactor_handlers.machines.diagrams.drawio import to_drawio
from reactor_handlers.machines.diagrams.svg import to_svg

FORMATS: dict[str, Callable[[Machine[Any], Sequence[Row] | None], str]] = {
    "mermaid": Machine.to_mermaid,
    "dot": to_dot,
    "drawio": to_drawio,
    "svg": to_svg,
}


def draw(
    machine: Machine[Any],
    format: Literal["mermaid", "dot", "drawio", "svg"] = "mermaid",
    *,
    path: Sequence[Row] | None = None,
) -> str:
    """A diagram of a table.

    Args:
        machine: The table.
        format: Mermaid, Graphviz DOT, a draw.io file, or SVG.
        path: The rows that a run took, in order. They are marked, and so are the rows that it never took.

    Returns:
        The text of a file in that format.

    Raises:
        BuildError: The format is unknown, or the table is too large to lay out as draw.io or SVG.
    """
    if format not in FORMATS:
        raise BuildError(f"a diagram's format cannot be {format!r}{did_you_mean(format, FORMATS)}")
    return FORMATS[format](machine, path)
