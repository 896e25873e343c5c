"""Draws a table as SVG, with nothing to install."""

import itertools
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

from reactor import Machine, Row
from reactor_handlers.machines.lines import FAINT, INK, MARK, PAPER, Content, Line, arrow_colour, shown
from reactor_handlers.machines.placing import LINE, PAD, TITLE, Box, Point, layout


def to_svg(machine: Machine[Any], path: Sequence[Row] | None) -> str:
    content, placed = Content(machine, path), layout(machine, path)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{placed.width}" height="{placed.height}" '
        f'viewBox="0 0 {placed.width} {placed.height}" role="img" font-size="12" '
        'font-family="ui-monospace, Menlo, Consolas, DejaVu Sans Mono, monospace">',
        f"<title>{escape(shown(machine.name))}</title>",
        f'<rect width="100%" height="100%" fill="{PAPER}"/>',
    ]
    for box in placed.boxes:
        parts += _box(box, content)
    x, y = placed.start[0]
    parts += [f'<circle cx="{x}" cy="{y}" r="6" fill="{INK}"/>', *_arrow(placed.start, INK)]
    for arrow in placed.arrows:
        parts.append(f'<g class="arrow" data-rows="{" ".join(str(line.row) for line in arrow.lines)}">')
        parts += [*_arrow(arrow.points, arrow_colour(arrow.lines)), *_text(arrow.lines, *arrow.label), "</g>"]
    return "\n".join((*parts, "</svg>\n"))


def _box(box: Box, content: Content) -> Iterator[str]:
    name, is_parent = escape(shown(box.state)), box.state in content.children
    yield f'<g class="state" data-state="{name}">'
    for inset in (0, 3) if content.machine.states[box.state].final else (0,):
        yield (
            f'<rect x="{box.x + inset:g}" y="{box.y + inset:g}" width="{box.width - 2 * inset:g}" '
            f'height="{box.height - 2 * inset:g}" rx="{8 - inset}" fill="{content.fill(box.state)}" '
            f'stroke="{FAINT if is_parent else INK}"/>'
        )
    x, anchor = (box.x + PAD, "start") if is_parent or box.lines else (box.x + box.width / 2, "middle")
    yield (
        f'<text x="{x:g}" y="{box.y + 19.5:g}" text-anchor="{anchor}" font-size="13" font-weight="bold" '
        f'fill="{INK}">{name}</text>'
    )
    if box.lines and not is_parent:
        yield f'<path d="M{box.x:g} {box.y + TITLE:g}h{box.width:g}" stroke="{FAINT}"/>'
    yield from _text(box.lines, box.x + PAD, box.y + TITLE + PAD / 2)
    yield "</g>"


def _arrow(points: Sequence[Point], colour: str) -> Iterator[str]:
    (x, y), back = points[-1], -8 if points[-1][1] > points[0][1] else 8
    # The line stops at the base of the head, so that it arrives there straight.
    points = [*(point for point in points[:-1] if abs(point[1] - y) > 8), (x, y + back)]
    curve = f"M{points[0][0]:g} {points[0][1]:g}"
    for (x0, y0), (x1, y1) in itertools.pairwise(points):
        middle = round((y0 + y1) / 2, 1)
        curve += f"V{y1:g}" if x0 == x1 else f"C{x0:g} {middle:g} {x1:g} {middle:g} {x1:g} {y1:g}"
    style = {MARK: ' stroke-width="2.2"', FAINT: ' stroke-dasharray="4 3"'}.get(colour, "")
    yield f'<path d="{curve}" fill="none" stroke="{colour}"{style}/>'
    yield f'<polygon points="{x:g},{y:g} {x - 4:g},{y + back:g} {x + 4:g},{y + back:g}" fill="{colour}"/>'


def _text(lines: Sequence[Line], x: float, top: float) -> Iterator[str]:
    for index, line in enumerate(lines):
        row = "" if line.row is None else f' data-row="{line.row}"'
        style = ' font-style="italic"' if line.row is None else ' font-weight="bold"' if line.taken else ""
        y = top + LINE * index + 12
        yield f'<text x="{x:g}" y="{y:g}" fill="{line.colour}"{style}{row}>{escape(line.text)}</text>'
