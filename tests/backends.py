"""Runs an async test on virtual time under asyncio, trio and uvloop."""

import functools
import inspect

import anyio
import pytest
import trio
from trio.testing import MockClock

from reactor.testing import VirtualClock


def on_each_backend(test):
    @functools.wraps(test)
    def run(backend, **fixtures):
        main = functools.partial(test, **fixtures)
        if backend == "asyncio":
            VirtualClock().run(main)
        elif backend == "trio":
            trio.run(main, clock=MockClock(autojump_threshold=0))
        else:
            pytest.importorskip("uvloop")
            from tests.virtual_uvloop import run_on_uvloop

            run_on_uvloop(main)

    del run.__wrapped__
    fixtures = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([inspect.Parameter("backend", 1), *fixtures])
    return pytest.mark.parametrize("backend", ["asyncio", "trio", "uvloop"])(run)


class Stopwatch:
    def __init__(self):
        self._start = anyio.current_time()

    @property
    def elapsed(self):
        return round(anyio.current_time() - self._start, 3)
