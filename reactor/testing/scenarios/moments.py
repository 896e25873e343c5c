"""When something happens in a scenario: at a time ("2.5s"), or at a point ("during tool 2")."""

import functools
import math
import re
from typing import NamedTuple

from reactor.suggestions import did_you_mean

PHASES = ("before", "during", "end of", "after")
KINDS = ("model", "tool", "hook", "write", "work", "callback", "respond", "approval", "cleanup")
LONGEST = 1e9  # Seconds. Past this, a float no longer holds microseconds.

_UNITS = {"ms": 0.001, "": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(\d+(?:\.\d*)?|\.\d+) ?([a-z]*)")
_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")
_POINT = re.compile(
    r"(?P<phase>(?:the )?end of|\S+) (?:the )?"
    rf"(?:(?P<ordinal>{'|'.join(_ORDINALS)}|\d{{1,9}}(?:st|nd|rd|th)) )?"
    r"(?P<what>.+?)(?: call| step)?(?: (?P<number>\d{1,9}))?(?:,? wait (?P<wait>\d{1,9}))?",
    re.IGNORECASE,
)


class Point(NamedTuple):
    """A place in a run. `what` is one of `KINDS`, or the name of a tool, hook or state."""

    phase: str
    what: str
    number: int = 1
    wait: int = 1

    def __str__(self) -> str:
        wait = f", wait {self.wait}" if self.wait > 1 else ""
        return f"{self.phase} {self.what} {self.number}{wait}"


def read_duration(written: object) -> float:
    """Seconds, from `2.5`, `2.5s`, `300ms` or `10m`. Raises `ValueError` for anything else."""
    seconds = math.nan
    if isinstance(written, int | float) and not isinstance(written, bool):
        seconds = written
    elif isinstance(written, str) and (match := _DURATION.fullmatch(" ".join(written.lower().split()))):
        if match[2] not in _UNITS:
            raise ValueError(f"{match[2]!r} is not a unit{did_you_mean(match[2], filter(None, _UNITS))}")
        seconds = float(match[1]) * _UNITS[match[2]]
    if not 0 <= seconds <= LONGEST:
        raise ValueError(f"{written!r} is not a duration of 0 s to 30 years, such as 2.5, 2.5s, 300ms or 10m")
    return round(float(seconds), 6)


def write_duration(seconds: float) -> str:
    return f"{seconds:.6f}".rstrip("0").rstrip(".") + "s"


def read_moment(written: object) -> float | Point:
    """A time in seconds, or a point. Raises `ValueError` for anything else."""
    return _read_words(written) if isinstance(written, str) else read_duration(written)


@functools.lru_cache(maxsize=4096)
def _read_words(written: str) -> float | Point:
    text = re.sub("^at ", "", " ".join(written.split()), flags=re.IGNORECASE)
    if re.match(r"[-+.\d]", text):
        return read_duration(text)
    if not (match := _POINT.fullmatch(text)):
        raise ValueError(f"{written!r} is not a time, such as 2.5s, or a point, such as 'during tool 2'")
    phase = match["phase"].lower().removeprefix("the ")
    if phase not in PHASES:
        raise ValueError(f"a point cannot begin with {phase!r}{did_you_mean(phase, PHASES)}")
    ordinal = (match["ordinal"] or "first").lower()
    number = int(match["number"] or (_ORDINALS.index(ordinal) + 1 if ordinal in _ORDINALS else ordinal[:-2]))
    what, wait = match["what"], int(match["wait"] or 1)
    if not (number and wait):
        raise ValueError(f"{written!r}: points are counted from 1")
    if match["wait"] and phase != "during":
        raise ValueError(f"{written!r}: only a point that begins with 'during' names a wait")
    return Point(phase, what.lower() if what.lower() in KINDS else what, number, wait)
