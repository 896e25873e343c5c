"""`schedule`: a trigger that fires by a cron line in a time zone, or at an interval.

A *tick* is a time at which the schedule is due, in seconds since the epoch. `_Interval` and `_Cron` answer
the same two questions: `latest(now)` is the last tick at or before a time, and `after(tick)` is the next one.
"""

import dataclasses
import math
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import anyio

from reactor import BuildError, wall_clock
from reactor.calling import maybe_await
from reactor_handlers.extras import needs_extra
from reactor_handlers.triggers.firing import Firing, MessageResult, fingerprint, with_defaults

# A sleep does not count time for which the computer is suspended, so check the wall clock this often.
LONGEST_SLEEP = 60
# A tick this many seconds away counts as reached. Rounding could otherwise cause endless tiny sleeps.
TOLERANCE = 1e-4


def schedule(
    message: str | Callable[[datetime], MessageResult],
    *,
    cron: str | None = None,
    every: float | None = None,
    tz: str | tzinfo = "UTC",
    catch_up: float = 0,
) -> AsyncIterable[Firing]:
    """Fire on a schedule. Of several missed ticks only the latest fires, and one during a turn is skipped.

    Args:
        message: The text, or a function of the tick's time that returns text, a `Firing` or None.
        cron: Five fields, as in Debian's cron. It needs the `triggers` extra.
        every: Instead of `cron`, seconds between ticks. They count from 1970, so restarts do not move them.
        tz: The time zone of `cron` and of the ticks.
        catch_up: At the start, fire a tick under this many seconds old, unless the session has had it.
    """
    if (cron is None) == (every is None):
        raise BuildError("a schedule needs either cron= or every=")
    if not (isinstance(message, str) or callable(message)):
        raise BuildError(f"message must be text or a function of the time, got {type(message).__name__}")
    if not (isinstance(catch_up, int | float) and catch_up >= 0):
        raise BuildError(f"catch_up must be a number of seconds, 0 or more, got {catch_up!r}")
    zone = _zone(tz)
    ticks = _Interval(every) if cron is None else _Cron(cron, zone)
    return _Schedule(message, ticks, zone, catch_up)


class _Interval:
    """Ticks at every multiple of an interval since the epoch."""

    def __init__(self, seconds: object) -> None:
        if not (isinstance(seconds, int | float) and 0.001 <= seconds < math.inf):
            raise BuildError(f"every is in seconds and must be a number, 0.001 or more, got {seconds!r}")
        self._step_ms = round(seconds * 1000)  # Whole milliseconds, so that a tick is always the same number.

    def latest(self, now: float) -> float:
        return round(now * 1000) // self._step_ms * self._step_ms / 1000

    def after(self, tick: float) -> float:
        return (round(tick * 1000) // self._step_ms + 1) * self._step_ms / 1000


class _Cron:
    """Ticks at the times that a cron line names, in a time zone."""

    def __init__(self, line: str, zone: tzinfo) -> None:
        with needs_extra("triggers"):
            from cronsim import CronSimError

        self._line = line
        self._zone = zone
        try:
            next(self._ticks(wall_clock.now()))
        except (CronSimError, StopIteration, AttributeError) as error:
            raise BuildError(f"cron={line!r}: {str(error).lower() or 'it never fires'}") from None

    def latest(self, now: float) -> float:
        ticks = self._ticks(math.floor(now) + 1, reverse=True)
        return next((tick for tick in ticks if tick <= now), -math.inf)

    def after(self, tick: float) -> float:
        # When daylight saving time ends, an hour repeats, and the next local time can be in the past.
        return next((later for later in self._ticks(tick) if later > tick), math.inf)

    def _ticks(self, start: float, reverse: bool = False) -> Iterator[float]:
        from cronsim import CronSim

        times = CronSim(self._line, datetime.fromtimestamp(start, self._zone), reverse)
        return (each.timestamp() for each in times)


@dataclasses.dataclass(frozen=True)
class _Schedule:
    """The trigger. It is a class, not a generator, so that `deliver` can read its default `when_busy`."""

    message: str | Callable[[datetime], MessageResult]
    ticks: _Interval | _Cron
    zone: tzinfo
    catch_up: float
    when_busy: str = "skip"

    async def __aiter__(self) -> AsyncIterator[Firing]:
        now = wall_clock.now()
        tick = self.ticks.latest(now)
        if now - tick >= self.catch_up:
            tick = self.ticks.after(now)
        while True:
            await _sleep_until(tick)
            tick = max(tick, self.ticks.latest(wall_clock.now()))  # Skip any that were missed meanwhile.
            content = await self._message_at(tick)
            if content is not None:
                firing = with_defaults(content, source="schedule")
                # The text tells apart two schedules that tick together.
                yield with_defaults(firing, id=f"schedule:{tick:.3f}:{fingerprint(firing.text)}")
            await anyio.lowlevel.checkpoint()
            tick = self.ticks.after(tick)

    async def _message_at(self, tick: float) -> Firing | str | None:
        if isinstance(self.message, str):
            return self.message
        time = datetime.fromtimestamp(tick, self.zone)
        content: Firing | str | None = await maybe_await(self.message(time))
        return content


async def _sleep_until(tick: float) -> None:
    while True:
        remaining = tick - wall_clock.now()
        if remaining <= TOLERANCE:
            return
        await anyio.sleep(min(remaining, LONGEST_SLEEP))


def _zone(tz: str | tzinfo) -> tzinfo:
    if isinstance(tz, tzinfo):
        return tz
    try:
        return UTC if tz == "UTC" else ZoneInfo(tz)
    except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
        raise BuildError(f"tz must be a known time zone, such as 'Europe/Oslo', got {tz!r}") from None
