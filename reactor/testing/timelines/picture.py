"""Draws a timeline as SVG. All lengths are in pixels."""

from html import escape

from reactor.testing.timelines.drawing import Axis, clock_time, one_line, rows_of
from reactor.testing.timelines.lanes import Mark, Span, Timeline

_WIDTH = 880
_ROW_HEIGHT = 34
_LINE_HEIGHT = 20
_CHARACTER_WIDTH = 6.9  # An estimate, since the font is the reader's.

_BLACK = "#1f2328"
_DARK_GREY = "#57606a"
_GREY = "#6e7781"
_LIGHT_GREY = "#d8dee4"
_RED = "#cf222e"
_AMBER = "#b45309"
_GREEN = "#1a7f37"
_BLUE = "#0969da"
_PURPLE = "#8250df"
_SPAN_COLORS = {"ok": _GREEN, "state": _BLUE, "running": _GREY, "error": _RED, "denied": _RED}
_MARK_COLORS = {"message": _BLUE, "event": _BLUE, "fault": _RED, "outcome": _PURPLE}

_BOLD = ' font-weight="600"'
_DASHED = ' stroke-width="1.5" stroke-dasharray="4 3"'


def draw_svg(timeline: Timeline, title: str) -> str:
    """A timeline as SVG: from the top, the marks from outside, the lanes, and the turns' outcomes."""
    picture = _Picture(timeline)
    top = 62 if title else 32
    outcomes = [mark for mark in timeline.marks if mark.kind == "outcome"]
    from_outside = [mark for mark in timeline.marks if mark.kind != "outcome"]
    lanes_top = picture.add_marks("outside", from_outside, top)
    lanes_bottom = picture.add_lanes(lanes_top)
    bottom = picture.add_marks("turns", outcomes, lanes_bottom)

    fault_lines = [
        _vertical_line(picture.x(mark.time), lanes_top - 8, lanes_bottom, _RED, _DASHED)
        for mark in timeline.marks
        if mark.kind == "fault"
    ]
    height = f"{bottom + 12:.0f}"
    size = f'width="{_WIDTH}" height="{height}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {_WIDTH} {height}" role="img" '
        'font-family="system-ui, Helvetica, Arial, sans-serif" font-size="12">',
        f"<title>{escape(one_line(title, 200) or 'Timeline')}</title>",
        f'<rect {size} rx="8" fill="#fff"/>',
        _text(16, 26, one_line(title, 105), attributes=f' font-size="14"{_BOLD}'),
        *picture.grid(top, bottom),
        *picture.elements,
        *fault_lines,
        "</svg>",
    ]
    return "\n".join(lines) + "\n"


class _Picture:
    """Owns the horizontal scale, and the SVG `elements` that `draw_svg` has added so far."""

    def __init__(self, timeline: Timeline) -> None:
        self.elements: list[str] = []
        self._axis = Axis(timeline)
        self._rows = rows_of(timeline)
        longest_name = max([len("outside"), *(len(lane) for lane, _ in self._rows)])
        self._left = 32 + _CHARACTER_WIDTH * min(longest_name, 24)

    def x(self, time: float) -> float:
        return self._left + self._axis.place(time) * (_WIDTH - self._left - 30)

    def add_marks(self, name: str, marks: list[Mark], top: float) -> float:
        """Add marks with their labels, on as many lines as keep them apart. Returns the y below them."""
        if not marks:
            return top
        lines: list[list[tuple[float, float]]] = []
        for mark in marks:
            x = self.x(mark.time)
            label = one_line(mark.note, 44)
            color = _MARK_COLORS[mark.kind]
            label_width = _CHARACTER_WIDTH * len(label) + 14
            if x + label_width > _WIDTH:  # The label goes to the left of its dot.
                line = _reserve(lines, x - label_width, x + 6)
                label_x = x - 9
                anchor = ' text-anchor="end"'
            else:
                line = _reserve(lines, x - 6, x + label_width)
                label_x = x + 9
                anchor = ""
            y = top + 14 + _LINE_HEIGHT * line
            self.elements.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4.5" fill="{color}"/>')
            self.elements.append(_text(label_x, y + 4, label, color, anchor))
        self.elements.append(_text(16, top + 18, name, attributes=_BOLD))
        return top + _LINE_HEIGHT * len(lines) + 8

    def add_lanes(self, top: float) -> float:
        """Add every row of spans. Returns the y below them."""
        for lane, spans in self._rows:
            self.elements.append(_text(16, top + 21, one_line(lane, 24), attributes=_BOLD))
            for span in spans:
                self._add_span(span, top)
            top += _ROW_HEIGHT
        return top

    def _add_span(self, span: Span, top: float) -> None:
        x = self.x(span.start)
        width = max(self.x(span.end) - x - 1, 3)
        fill = _SPAN_COLORS.get(span.status, _AMBER)
        tooltip = one_line(f"{span.status} {span.note}", 300)
        self.elements.append(
            f'<rect x="{x:.1f}" y="{top + 5:.1f}" width="{width:.1f}" height="24" rx="4" fill="{fill}">'
            f"<title>{escape(tooltip)}</title></rect>"
        )
        characters = int((width - 12) / _CHARACTER_WIDTH)
        if characters > 2:
            label = span.note if span.status in ("ok", "state") else span.words
            self.elements.append(_text(x + 7, top + 21, one_line(label, characters), "#fff"))

    def grid(self, top: float, bottom: float) -> list[str]:
        """A labelled line at each time that has room for one, and a sign over each shortened gap."""
        elements = []
        next_free_x = 0.0
        for time in self._axis.times:
            x = self.x(time)
            if x >= next_free_x:
                label = clock_time(time)
                elements.append(_vertical_line(x, top, bottom, _LIGHT_GREY))
                elements.append(_text(x, top - 6, label, _DARK_GREY, ' text-anchor="middle"'))
                next_free_x = x + _CHARACTER_WIDTH * len(label) + 10
        for start, end in self._axis.shortened:
            elements.append(_text((self.x(start) + self.x(end)) / 2, top - 6, "≈", _DARK_GREY))
        return elements


def _reserve(lines: list[list[tuple[float, float]]], left: float, right: float) -> int:
    """Reserve a range of x on the first line where it is free, or on a new one. Returns the line's index."""
    for index, reserved in enumerate(lines):
        if all(end < left or right < start for start, end in reserved):
            reserved.append((left, right))
            return index
    lines.append([(left, right)])
    return len(lines) - 1


def _text(x: float, y: float, text: str, fill: str = _BLACK, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" fill="{fill}"{attributes}>{escape(text)}</text>'


def _vertical_line(x: float, top: float, bottom: float, stroke: str, attributes: str = "") -> str:
    return f'<path d="M{x:.1f} {top:.1f}V{bottom:.1f}" stroke="{stroke}"{attributes}/>'
