"""The schedule: a cron line in a time zone, or an interval."""

import dataclasses
import math
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import anyio

from reactor import BuildError, wall_clock
from reactor_handlers.extras import needs_extra
from reactor_handlers.triggers.firing import Firing, Said, awaited, completed, fingerprint

LONGEST_SLEEP = 60  # A sleep does not count the time for which the machine itself sleeps.


def schedule(
    message: str | Callable[[datetime], Said],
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
        raise BuildError(f"message is text or a function of the time, not {type(message).__name__}")
    if not (isinstance(catch_up, int | float) and catch_up >= 0):
        raise BuildError(f"catch_up is a number of seconds, 0 or more, not {catch_up!r}")
    zone = _zone(tz)
    ticks = _Interval(every) if cron is None else _Cron(cron, zone)
    return _Schedule(message, ticks, zone, catch_up)


class _Interval:
    def __init__(self, seconds: object) -> None:
        if not (isinstance(seconds, int | float) and 0.001 <= seconds < math.inf):
            raise BuildError(f"every is a number of seconds, 0.001 or more, not {seconds!r}")
        self._step = round(seconds * 1000)  # Whole milliseconds, so that a tick is always the same number.

    def latest(self, now: float) -> float:
        return round(now * 1000) // self._step * self._step / 1000

    def after(self, tick: float) -> float:
        return (round(tick * 1000) // self._step + 1) * self._step / 1000


class _Cron:
    def __init__(self, line: str, zone: tzinfo) -> None:
        with needs_extra("triggers"):
            from cronsim import CronSimError

        self._line, self._zone = line, zone
        try:
            next(self._ticks(wall_clock.now()))
        except (CronSimError, StopIteration, AttributeError) as error:
            raise BuildError(f"cron={line!r}: {str(error).lower() or 'it never fires'}") from None

    def latest(self, now: float) -> float:
        ticks = self._ticks(math.floor(now) + 1, reverse=True)
        return next((tick for tick in ticks if tick <= now), -math.inf)

    def after(self, tick: float) -> float:
        # Within an hour that the clocks repeat, the next time on the wall can be one that has passed.
        return next((later for later in self._ticks(tick) if later > tick), math.inf)

    def _ticks(self, start: float, reverse: bool = False) -> Iterator[float]:
        from cronsim import CronSim

        times = CronSim(self._line, datetime.fromtimestamp(start, self._zone), reverse)
        return (each.timestamp() for each in times)


@dataclasses.dataclass(frozen=True)
class _Schedule:
    message: str | Callable[[datetime], Said]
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
            while (wait := tick - wall_clock.now()) > 1e-4:
                await anyio.sleep(min(wait, LONGEST_SLEEP))
            tick = max(tick, self.ticks.latest(wall_clock.now()))
            message = self.message
            said = message if isinstance(message, str) else message(datetime.fromtimestamp(tick, self.zone))
            if (said := await awaited(said)) is not None:
                firing = completed(said, source="schedule")
                # The text tells apart two schedules that tick together.
                yield completed(firing, id=f"schedule:{tick:.3f}:{fingerprint(firing.text)}")
            await anyio.lowlevel.checkpoint()
            tick = self.ticks.after(tick)


def _zone(tz: str | tzinfo) -> tzinfo:
    if isinstance(tz, tzinfo):
        return tz
    try:
        return UTC if tz == "UTC" else ZoneInfo(tz)
    except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
        raise BuildError(f"tz={tz!r} is not a known time zone, such as 'Europe/Oslo'") from None
