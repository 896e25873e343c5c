"""Lays a timeline out, and draws it as text. `picture.py` draws the same layout as SVG."""

import bisect
import itertools
import statistics
import unicodedata
from typing import NamedTuple

from reactor.testing.timelines.lanes import Mark, Span, Timeline

# No gap is drawn longer than this many typical gaps, or a ten-minute timeout would squeeze out the rest.
_LONGEST_GAP = 6
# Seconds. A real journal has tiny gaps between the records of one instant, and those are not typical.
_SHORTEST_TYPICAL_GAP = 0.02

_MARK_GLYPHS = {"message": "▼", "event": "▼", "fault": "✕", "outcome": "◆"}
_SPAN_GLYPHS = {"ok": "█", "state": "█", "running": "░"}
_ANSI_COLORS = {
    "ok": 32, "state": 34, "running": 36, "message": 36, "event": 36, "outcome": 35,
    "error": 31, "fault": 31, "denied": 31,
}  # fmt: skip
_ANSI_YELLOW = 33
_JOINERS = "\u200c\u200d"  # These are not printable, but emoji and some scripts are spelt with them.


class Axis:
    """Places times between 0 and 1: in proportion, except that long gaps are shortened.

    Attributes:
        times: Every time at which something begins, ends or happens, in order.
        shortened: The start and end of each gap that is drawn shorter than it was.
    """

    def __init__(self, timeline: Timeline) -> None:
        times = {0.0, *(mark.time for mark in timeline.marks)}
        for span in timeline.spans:
            times.update((span.start, span.end))
        self.times = sorted(times)

        intervals = list(itertools.pairwise(self.times))
        gaps = [end - start for start, end in intervals]
        longest = _LONGEST_GAP * _typical_gap(gaps)
        self.shortened = [(start, end) for start, end in intervals if end - start > longest]
        self._offsets = [0, *itertools.accumulate(min(gap, longest) for gap in gaps)]

    def place(self, time: float) -> float:
        """Where one of `times` is drawn, from 0 to 1."""
        length = self._offsets[-1]
        if length == 0:
            return 0.0
        return self._offsets[bisect.bisect_left(self.times, time)] / length


def _typical_gap(gaps: list[float]) -> float:
    if not gaps:
        return 1
    long_enough = [gap for gap in gaps if gap >= _SHORTEST_TYPICAL_GAP]
    return statistics.median_low(long_enough or gaps)


def rows_of(timeline: Timeline) -> list[tuple[str, list[Span]]]:
    """Each row's lane and spans, with the lanes in order of first use. Spans that overlap get more rows."""
    lanes: dict[str, list[list[Span]]] = {}
    for span in sorted(timeline.spans, key=lambda span: span.start):
        rows = lanes.setdefault(span.lane, [])
        for row in rows:
            if row[-1].end <= span.start:
                row.append(span)
                break
        else:
            rows.append([span])
    return [(lane, row) for lane, rows in lanes.items() for row in rows]


def clock_time(seconds: float) -> str:
    """A time to the millisecond, such as `2.5s`."""
    return f"{seconds:.3f}".rstrip("0").rstrip(".") + "s"


def one_line(text: str, width: int) -> str:
    """Untrusted text as one line of at most `width` columns, with its control codes escaped."""
    # The text may be huge, so only as much is read as could plausibly fit.
    collapsed = " ".join(text[: 4 * width + 200].split())
    line = "".join(map(_escaped, collapsed))
    if _display_width(line) <= width:
        return line
    line = line[:width]
    while line and _display_width(line) >= width:
        line = line[:-1]
    return line + "…"


def _escaped(character: str) -> str:
    if character.isprintable() or character in _JOINERS:
        return character
    return ascii(character)[1:-1]


def _display_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in text)


def _padded(text: str, width: int) -> str:
    text = one_line(text, width)
    return text + " " * (width - _display_width(text))


def draw_text(timeline: Timeline, width: int, color: bool, most: int | None) -> str:
    """A timeline as text. The arguments are those of `Timeline.to_text`."""
    drawing = _TextDrawing(timeline, max(width, 50), color)
    return "\n".join([*drawing.chart(), "", *drawing.listing(most)]).rstrip()


class _Cell(NamedTuple):
    """One column of a row. `style` is the status or the kind of mark that picks its colour."""

    glyph: str = " "
    style: str = ""


class _Entry(NamedTuple):
    """One line of the list below the chart."""

    when: str
    lane: str
    text: str
    style: str


class _TextDrawing:
    """Owns the column layout of one call of `draw_text`."""

    def __init__(self, timeline: Timeline, width: int, color: bool) -> None:
        self._timeline = timeline
        self._width = width
        self._color = color
        self._rows = rows_of(timeline)
        self._axis = Axis(timeline)
        widest_name = max([len("outside"), *(_display_width(lane) for lane, _ in self._rows)])
        self._name_width = min(widest_name, 24)
        self._columns = width - self._name_width - 2
        # The last time is placed early enough for its label to fit.
        self._last_column = self._columns - len(clock_time(self._axis.times[-1]))

    def chart(self) -> list[str]:
        """The ruler, the marks from outside, the lanes, and the turns' outcomes."""
        lines = [self._ruler(), self._row("outside", self._mark_cells("message", "event", "fault"))]
        for lane, spans in self._rows:
            lines.append(self._row(lane, self._span_cells(spans)))
        if any(mark.kind == "outcome" for mark in self._timeline.marks):
            lines.append(self._row("turns", self._mark_cells("outcome")))
        return lines

    def listing(self, most: int | None) -> list[str]:
        """A line for each mark and each piece of work, without the middle if there are over `most`."""
        entries = _entries_of(self._timeline)
        time_width = max((len(entry.when) for entry in entries), default=0)
        text_width = self._width - time_width - self._name_width - 4
        lines = []
        for entry in entries:
            text = self._colored(one_line(entry.text, text_width), entry.style)
            lines.append(f"{entry.when:>{time_width}}  {_padded(entry.lane, self._name_width)}  {text}")
        if most is not None and len(lines) > most:
            half = most // 2
            lines[half : len(lines) - half] = [f"{'…':>{time_width}}  {len(lines) - 2 * half} more"]
        return lines

    def _column(self, time: float) -> int:
        return round(self._axis.place(time) * self._last_column)

    def _colored(self, text: str, style: str) -> str:
        if self._color and style:
            return f"\x1b[{_ANSI_COLORS.get(style, _ANSI_YELLOW)}m{text}\x1b[0m"
        return text

    def _ruler(self) -> str:
        ruler = ""
        for time in self._axis.times:
            if not ruler or len(ruler) < self._column(time):
                ruler = ruler.ljust(self._column(time)) + clock_time(time)
        return " " * (self._name_width + 2) + ruler

    def _row(self, name: str, cells: list[_Cell]) -> str:
        body = ""
        for style, run in itertools.groupby(cells, key=lambda cell: cell.style):
            body += self._colored("".join(cell.glyph for cell in run), style)
        return f"{_padded(name, self._name_width)}  {body}".rstrip()

    def _mark_cells(self, *kinds: str) -> list[_Cell]:
        """A row with the marks of these kinds. Where two share a column, the later kind shows."""
        cells = [_Cell()] * self._columns
        for kind in kinds:
            for mark in self._timeline.marks:
                if mark.kind == kind:
                    cells[self._column(mark.time)] = _Cell(_MARK_GLYPHS[kind], kind)
        return cells

    def _span_cells(self, spans: list[Span]) -> list[_Cell]:
        cells = [_Cell()] * self._columns
        for span in spans:
            first = self._column(span.start)
            length = max(self._column(span.end) - first, 1)
            cells[first : first + length] = [_Cell(_SPAN_GLYPHS.get(span.status, "▒"), span.status)] * length
            for start, end in self._axis.shortened:
                if span.start <= start and end <= span.end:
                    left, right = self._column(start), self._column(end)
                    if right - left > 2:
                        cells[(left + right) // 2] = _Cell("≈", span.status)
        return cells


def _entries_of(timeline: Timeline) -> list[_Entry]:
    """The marks and the work in order of time. At one instant, marks come first."""
    timed = [(mark.time, _mark_entry(mark)) for mark in timeline.marks]
    timed += [(span.start, _span_entry(span)) for span in timeline.spans if span.status != "state"]
    timed.sort(key=lambda pair: pair[0])
    return [entry for _, entry in timed]


def _mark_entry(mark: Mark) -> _Entry:
    return _Entry(clock_time(mark.time), _MARK_GLYPHS[mark.kind], mark.note, mark.kind)


def _span_entry(span: Span) -> _Entry:
    when = f"{clock_time(span.start).removesuffix('s')}-{clock_time(span.end)}"
    return _Entry(when, span.lane, span.words, span.status)
