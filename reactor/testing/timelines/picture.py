"""Draws a timeline as SVG."""

from html import escape

from reactor.testing.timelines.drawing import Axis, clock_time, rows_of, tidy
from reactor.testing.timelines.lanes import Mark, Span, Timeline

WIDTH, ROW, LETTER = 880, 34, 6.9
_INK, _FAINT, _RED, _AMBER = "#1f2328", "#d8dee4", "#cf222e", "#b45309"
_FILLS = {"ok": "#1a7f37", "state": "#0969da", "running": "#6e7781", "error": _RED, "denied": _RED}
_MARKS = {"message": "#0969da", "event": "#0969da", "fault": _RED, "outcome": "#8250df"}


def _text(x: float, y: float, words: str, fill: str = _INK, more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" fill="{fill}"{more}>{escape(words)}</text>'


def _line(x: float, top: float, bottom: float, stroke: str, more: str = "") -> str:
    return f'<path d="M{x:.1f} {top:.1f}V{bottom:.1f}" stroke="{stroke}"{more}/>'


class _Picture:
    def __init__(self, drawn: Timeline) -> None:
        self.axis, self.rows = Axis(drawn), rows_of(drawn)
        self.left = 32 + LETTER * min(max([7, *(len(lane) for lane, _ in self.rows)]), 24)
        self.parts: list[str] = []

    def x(self, time: float) -> float:
        return self.left + self.axis.place(time) * (WIDTH - self.left - 30)

    def marks(self, name: str, marks: list[Mark], top: float) -> float:
        """Draw marks with their labels, on as many lines as keep them apart. Returns the y below them."""
        taken: list[list[tuple[float, float]]] = []
        for mark in marks:
            x, words, color = self.x(mark.time), tidy(mark.note, 44), _MARKS[mark.kind]
            room = LETTER * len(words) + 14
            flipped = x + room > WIDTH
            start, end = (x - room, x + 6) if flipped else (x - 6, x + room)
            line = next(
                (at for at, used in enumerate(taken) if all(b < start or end < a for a, b in used)), None
            )
            if line is None:
                line = len(taken)
                taken.append([])
            taken[line].append((start, end))
            y = top + 14 + 20 * line
            self.parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4.5" fill="{color}"/>')
            anchor = ' text-anchor="end"' if flipped else ""
            self.parts.append(_text(x + (-9 if flipped else 9), y + 4, words, color, anchor))
        if marks:
            self.parts.append(_text(16, top + 18, name, more=' font-weight="600"'))
        return top + 20 * len(taken) + 8 * bool(marks)

    def lane(self, name: str, spans: list[Span], top: float) -> None:
        self.parts.append(_text(16, top + 21, tidy(name, 24), more=' font-weight="600"'))
        for span in spans:
            x = self.x(span.start)
            width, fill = max(self.x(span.end) - x - 1, 3), _FILLS.get(span.status, _AMBER)
            words = span.note if span.status in ("ok", "state") else span.words
            self.parts.append(
                f'<rect x="{x:.1f}" y="{top + 5:.1f}" width="{width:.1f}" height="24" rx="4" fill="{fill}">'
                f"<title>{escape(tidy(f'{span.status} {span.note}', 300))}</title></rect>"
            )
            if (letters := int((width - 12) / LETTER)) > 2:
                self.parts.append(_text(x + 7, top + 21, tidy(words, letters), "#fff"))

    def grid(self, top: float, bottom: float) -> list[str]:
        parts, free = [], 0.0
        for time in self.axis.times:
            if (x := self.x(time)) >= free:
                free = x + LETTER * len(clock_time(time)) + 10
                parts.append(_line(x, top, bottom, _FAINT))
                parts.append(_text(x, top - 6, clock_time(time), "#57606a", ' text-anchor="middle"'))
        for start, end in self.axis.shortened:
            parts.append(_text((self.x(start) + self.x(end)) / 2, top - 6, "≈", "#57606a"))
        return parts


def draw_svg(drawn: Timeline, title: str) -> str:
    picture, top = _Picture(drawn), 62 if title else 32
    lanes = y = picture.marks("outside", [mark for mark in drawn.marks if mark.kind != "outcome"], top)
    for name, spans in picture.rows:
        picture.lane(name, spans, y)
        y += ROW
    dashes = ' stroke-width="1.5" stroke-dasharray="4 3"'
    faults = [_line(picture.x(m.time), lanes - 8, y, _RED, dashes) for m in drawn.marks if m.kind == "fault"]
    y = picture.marks("turns", [mark for mark in drawn.marks if mark.kind == "outcome"], y)
    size = f'width="{WIDTH}" height="{y + 12:.0f}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {y + 12:.0f}" role="img" '
        'font-family="system-ui, Helvetica, Arial, sans-serif" font-size="12">',
        f"<title>{escape(tidy(title, 200) or 'Timeline')}</title>",
        f'<rect {size} rx="8" fill="#fff"/>',
        _text(16, 26, tidy(title, 105), more=' font-size="14" font-weight="600"'),
        *picture.grid(top, y),
        *picture.parts,
        *faults,
        "</svg>",
    ]
    return "\n".join(lines) + "\n"
