from datetime import datetime

import anyio
import pytest

from reactor import Agent, BuildError, MemoryJournal
from reactor.testing import ScriptedModel, VirtualClock
from reactor_handlers.triggers import deliver, schedule

DAY = 86_400


def heard(start, seconds, *triggers, journal=None, turn_takes=0, **options):
    async def main():
        async with Agent(ScriptedModel("Ok.", delay=turn_takes, repeat=True)).session(journal=journal) as s:
            with anyio.move_on_after(seconds):
                async with anyio.create_task_group() as group:
                    for trigger in triggers:
                        group.start_soon(lambda trigger=trigger: deliver(trigger, s, **options))
        return [message.text for message in s.messages if message.source == "schedule"]

    return VirtualClock(epoch=datetime.fromisoformat(start).timestamp()).run(main)


def stamp(time):
    return f"{time:%d %H:%M%z}"


@pytest.mark.parametrize(
    ("start", "seconds", "cron", "ticks"),
    [
        ("2025-03-29T00:00Z", 2 * DAY, "0 9 * * *", ["29 09:00+0100", "30 09:00+0200"]),
        ("2025-03-29T12:00Z", 2 * DAY, "30 2 * * *", ["30 03:00+0200", "31 02:30+0200"]),
        ("2025-10-25T12:00Z", 2 * DAY, "30 2 * * *", ["26 02:30+0200", "27 02:30+0100"]),
        ("2025-10-26T01:10Z", 2 * DAY - 3600, "30 2 * * *", ["27 02:30+0100"]),
        ("2025-10-26T00:10Z", 7200, "30 * * * *", ["26 02:30+0200", "26 02:30+0100"]),
    ],
)
def test_cron_keeps_local_time_when_the_clocks_change(start, seconds, cron, ticks):
    assert heard(start, seconds, schedule(stamp, cron=cron, tz="Europe/Oslo")) == ticks


@pytest.mark.parametrize(("policy", "minutes"), [(None, [1, 3]), ("queue", [1, 2, 3, 4])])
def test_a_tick_during_a_turn_is_skipped_unless_asked_to_queue(policy, minutes):
    ticks = schedule(lambda time: str(time.minute), every=60)
    assert heard("2025-01-01T00:00:20Z", 240, ticks, turn_takes=90, when_busy=policy) == list(
        map(str, minutes)
    )


def test_a_tick_missed_in_a_restart_fires_once_and_only_within_catch_up():
    journal = MemoryJournal()

    def restart(at, catch_up):
        return heard(at, 10, schedule(stamp, cron="0 9 * * *", catch_up=catch_up), journal=journal)

    assert restart("2025-01-05T09:40Z", 0) == restart("2025-01-05T09:41Z", 600) == []
    assert restart("2025-01-05T09:42Z", 9 * DAY) == restart("2025-01-05T09:43Z", 9 * DAY) == ["05 09:00+0000"]


def test_of_the_ticks_that_a_slow_reader_misses_only_the_latest_fires():
    async def main():
        ticks = aiter(schedule(lambda time: str(time.minute), every=60))
        first = await anext(ticks)
        await anyio.sleep(310)
        return [firing.text for firing in (first, await anext(ticks), await anext(ticks))]

    assert VirtualClock(epoch=1).run(main) == ["1", "6", "7"]


def test_two_schedules_that_tick_together_are_both_heard():
    both = schedule(lambda _: "a", every=60), schedule(lambda _: "b", every=60)
    assert sorted(heard("2025-01-01T00:00:01Z", 90, *both, when_busy="queue")) == ["a", "b"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "either cron= or every="),
        ({"cron": "* * * * *", "every": 1}, "either cron= or every="),
        ({"cron": "0 25 * * *"}, "bad hour"),
        ({"cron": "0 0 31 2 *"}, "bad day"),
        ({"every": 0}, "every is"),
        ({"every": 1, "tz": "Mars/Olympus"}, "Mars/Olympus"),
        ({"every": 1, "catch_up": -1}, "catch_up"),
    ],
)
def test_a_bad_schedule_is_refused_when_it_is_made(options, cause):
    with pytest.raises(BuildError, match=cause):
        schedule("Go.", **options)
