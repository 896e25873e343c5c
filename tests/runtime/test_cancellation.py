import asyncio

import anyio
import pytest
from structlog.testing import capture_logs

from reactor import Limits, Machine, MemoryJournal, Reactor
from tests.backends import Stopwatch, on_each_backend


def running(execute, **options):
    builder = Machine.builder().initial("busy").state("busy", execute=execute).state("over", final=True)
    return Reactor(builder.on("busy", ("interrupt", "failed"), "over").on("busy", "note").build(), **options)


async def interrupted_after_a_second(execute, **options):
    watch = Stopwatch()
    async with running(execute, **options) as r:
        await anyio.sleep(1)
        r.interrupt()
        await r.wait_for("over")
        assert watch.elapsed == 1
    return watch.elapsed


def cleaning_for(seconds, cleaned):
    async def execute(t):
        try:
            await anyio.sleep_forever()
        finally:
            await anyio.sleep(seconds)
            cleaned.append(True)

    return execute


@on_each_backend
async def test_cancelled_work_may_await_in_its_finally_while_the_machine_moves_on():
    cleaned = []
    assert await interrupted_after_a_second(cleaning_for(2, cleaned)) == 3
    assert cleaned


@on_each_backend
async def test_clean_up_is_cut_at_the_grace():
    cleaned = []
    assert await interrupted_after_a_second(cleaning_for(99, cleaned), limits=Limits(cleanup_timeout=4)) == 5
    assert not cleaned


@on_each_backend
async def test_the_hosts_cancellation_gives_the_same_grace():
    cleaned = []
    with anyio.move_on_after(1) as scope:
        async with running(cleaning_for(2, cleaned)):
            await anyio.sleep_forever()
    assert scope.cancelled_caught and cleaned


async def test_a_host_cancelled_twice_still_leaves_no_task(clock):
    cleaned = []

    async def host():
        async with running(cleaning_for(3, cleaned)):
            await anyio.sleep_forever()

    task = asyncio.create_task(host())
    for _ in range(2):
        await asyncio.sleep(1)
        task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert cleaned


@on_each_backend
async def test_the_blocks_end_waits_for_work_that_shields_itself_and_logs_its_name():
    steps = []

    async def execute(t):
        with anyio.CancelScope(shield=True):
            with anyio.move_on_after(2):
                await anyio.sleep_forever()
            await anyio.sleep(58)
            steps.append("shielded")
        await anyio.sleep(0.1)
        steps.append("ran on")

    with capture_logs() as lines:
        assert await interrupted_after_a_second(execute) == 60
    assert steps == ["shielded"]
    assert [line["work"] for line in lines if line["log_level"] == "warning"] == ["busy:0"]


@on_each_backend
async def test_work_with_a_task_group_of_its_own_does_not_run_on():
    ran_on = []

    async def execute(t):
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep_forever)
            await anyio.sleep_forever()
        ran_on.append(True)

    assert await interrupted_after_a_second(execute) == 1
    assert not ran_on


@on_each_backend
async def test_cancelling_work_never_waits_for_a_write():
    class Slow(MemoryJournal):
        async def append(self, seq, record):
            await anyio.sleep(10 if seq else 0)
            await super().append(seq, record)

    watch, cancelled_at = Stopwatch(), []

    async def execute(t):
        try:
            await anyio.sleep_forever()
        finally:
            cancelled_at.append(watch.elapsed)

    async with running(execute, journal=Slow()) as r:
        r.send_nowait("note")
        await anyio.sleep(1)
        r.interrupt()
    assert (cancelled_at, r.state) == ([1], "over")


async def test_awaiting_a_task_that_someone_else_cancelled_is_a_failure_not_a_hang():
    async def execute(t):
        future = asyncio.Future()
        future.cancel()
        await future

    async with running(execute) as r:
        assert await r.wait_for() == "over"
