import asyncio

import pytest

from reactor.testing import VirtualClock


def test_a_wait_that_nothing_can_end_is_a_deadlock():
    async def forgotten():
        await asyncio.Event().wait()

    with pytest.raises(RuntimeError, match=r"Deadlock.*forgotten waits for Event.wait at test_clock.py:\d"):
        VirtualClock(patience=0.001).run(forgotten)


def test_the_event_loop_is_on_real_time_again_after_the_block():
    async def main():
        loop = asyncio.get_running_loop()
        before = dict(vars(loop))
        with VirtualClock() as clock:
            await asyncio.sleep(3600)
        return clock.now, vars(loop) == before

    assert asyncio.run(main()) == (3600, True)


def test_it_says_when_no_event_loop_is_running():
    with pytest.raises(RuntimeError, match="needs asyncio's own event loop"), VirtualClock():
        pass
