"""Lays a timeline out, and draws it as text."""

import bisect
import itertools
import statistics
import unicodedata

from reactor.testing.timelines.lanes import Mark, Span, Timeline

LONGEST_STRETCH = 6  # Times the usual gap. A ten-minute timeout must not squeeze the rest to nothing.
_GLYPHS = {"message": "▼", "event": "▼", "fault": "✕", "outcome": "◆"}
_FILLS = {"ok": "█", "state": "█", "running": "░"}
_COLORS = {
    "ok": 32, "state": 34, "running": 36, "message": 36, "event": 36, "outcome": 35,
    "error": 31, "fault": 31, "denied": 31,
}  # fmt: skip
_YELLOW = 33
_JOINERS = "\u200c\u200d"  # Emoji and some scripts are spelt with these.
Cell = tuple[str, str]


class Axis:
    """Places times between 0 and 1: in proportion, except that long quiet stretches are shortened."""

    def __init__(self, drawn: Timeline) -> None:
        times = {0.0, *(mark.time for mark in drawn.marks)}
        self.times = sorted(times.union(*((span.start, span.end) for span in drawn.spans)))
        gaps = [later - earlier for earlier, later in itertools.pairwise(self.times)]
        # The gaps between the records of one instant, in a real journal, are not the usual gap.
        telling = [gap for gap in gaps if gap >= 0.02] or gaps or [1]
        longest = LONGEST_STRETCH * statistics.median_low(telling)
        self.shortened = [
            (self.times[at], self.times[at + 1]) for at, gap in enumerate(gaps) if gap > longest
        ]
        self._places = [0, *itertools.accumulate(min(gap, longest) for gap in gaps)]

    def place(self, time: float) -> float:
        return self._places[bisect.bisect_left(self.times, time)] / (self._places[-1] or 1)


def rows_of(drawn: Timeline) -> list[tuple[str, list[Span]]]:
    """The lanes in order of first use. Work that overlaps gets further rows."""
    lanes: dict[str, list[list[Span]]] = {}
    for span in sorted(drawn.spans, key=lambda span: span.start):
        rows = lanes.setdefault(span.lane, [])
        if free := next((row for row in rows if row[-1].end <= span.start), None):
            free.append(span)
        else:
            rows.append([span])
    return [(lane, row) for lane, rows in lanes.items() for row in rows]


def clock_time(seconds: float) -> str:
    return f"{seconds:.3f}".rstrip("0").rstrip(".") + "s"


def tidy(text: str, width: int) -> str:
    """Other people's text as one line of at most `width` columns, with control codes shown, not obeyed."""
    words = " ".join(text[: 4 * width + 200].split())
    line = "".join(each if each.isprintable() or each in _JOINERS else ascii(each)[1:-1] for each in words)
    if _columns(line) <= width:
        return line
    line = line[:width]
    while line and _columns(line) >= width:
        line = line[:-1]
    return line + "…"


def _columns(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text)


def _padded(text: str, width: int) -> str:
    text = tidy(text, width)
    return text + " " * (width - _columns(text))


def draw_text(drawn: Timeline, width: int, color: bool, most: int | None) -> str:
    rows, axis, width = rows_of(drawn), Axis(drawn), max(width, 50)
    margin = min(max([7, *(_columns(lane) for lane, _ in rows)]), 24)
    columns = width - margin - 2
    last = columns - len(clock_time(axis.times[-1]))

    def column(time: float) -> int:
        return round(axis.place(time) * last)

    def paint(text: str, kind: str) -> str:
        return f"\x1b[{_COLORS.get(kind, _YELLOW)}m{text}\x1b[0m" if color and kind else text

    def line(name: str, cells: list[Cell]) -> str:
        runs = itertools.groupby(cells, key=lambda cell: cell[1])
        body = "".join(paint("".join(glyph for glyph, _ in run), kind) for kind, run in runs)
        return f"{_padded(name, margin)}  {body}".rstrip()

    def marks(*kinds: str) -> list[Cell]:
        cells = [(" ", "")] * columns
        for kind in kinds:
            for mark in (mark for mark in drawn.marks if mark.kind == kind):
                cells[column(mark.time)] = (_GLYPHS[kind], kind)
        return cells

    ruler = ""
    for time in axis.times:
        if not ruler or len(ruler) < column(time):
            ruler = ruler.ljust(column(time)) + clock_time(time)
    lines = [" " * (margin + 2) + ruler, line("outside", marks("message", "event", "fault"))]
    for lane, spans in rows:
        cells = [(" ", "")] * columns
        for span in spans:
            first, stop = column(span.start), column(span.end)
            cells[first : max(stop, first + 1)] = [(_FILLS.get(span.status, "▒"), span.status)] * max(
                stop - first, 1
            )
            for start, end in axis.shortened:
                if span.start <= start and end <= span.end and column(end) - column(start) > 2:
                    cells[(column(start) + column(end)) // 2] = ("≈", span.status)
        lines.append(line(lane, cells))
    if any(mark.kind == "outcome" for mark in drawn.marks):
        lines.append(line("turns", marks("outcome")))

    told = [_told(each) for each in _in_order(drawn)]
    pad = max([0, *(len(when) for when, *_ in told)])
    story = [
        f"{when:>{pad}}  {_padded(lane, margin)}  {paint(tidy(words, width - pad - margin - 4), kind)}"
        for when, lane, words, kind in told
    ]
    if most is not None and len(story) > most:
        story[most // 2 : len(story) - most // 2] = [f"{'…':>{pad}}  {len(story) - most // 2 * 2} more"]
    return "\n".join([*lines, "", *story]).rstrip()


def _in_order(drawn: Timeline) -> list[Span | Mark]:
    def key(each: Span | Mark) -> tuple[float, bool]:
        return (each.start, True) if isinstance(each, Span) else (each.time, False)

    return sorted([*drawn.marks, *(span for span in drawn.spans if span.status != "state")], key=key)


def _told(each: Span | Mark) -> tuple[str, str, str, str]:
    if isinstance(each, Mark):
        return clock_time(each.time), _GLYPHS[each.kind], each.note, each.kind
    return f"{clock_time(each.start)[:-1]}-{clock_time(each.end)}", each.lane, each.words, each.status
