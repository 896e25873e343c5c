"""Runs an async test on virtual time under asyncio, then under trio."""

import functools
import inspect

import anyio
import pytest
import trio
from trio.testing import MockClock

from reactor.testing import VirtualClock


def on_both_backends(test):
    @functools.wraps(test)
    def run(backend, **fixtures):
        main = functools.partial(test, **fixtures)
        if backend == "asyncio":
            VirtualClock().run(main)
        else:
            trio.run(main, clock=MockClock(autojump_threshold=0))

    del run.__wrapped__
    fixtures = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([inspect.Parameter("backend", 1), *fixtures])
    return pytest.mark.parametrize("backend", ["asyncio", "trio"])(run)


class Stopwatch:
    def __init__(self):
        self._start = anyio.current_time()

    @property
    def elapsed(self):
        return round(anyio.current_time() - self._start, 3)
