import asyncio

import pytest

from reactor.testing import VirtualClock


def test_a_wait_that_nothing_can_end_is_a_deadlock():
    async def forgotten():
        await asyncio.Event().wait()

    with pytest.raises(RuntimeError, match=r"Deadlock.*forgotten waits for Event.wait at test_clock.py:\d"):
        VirtualClock(patience=0.001).run(forgotten)
