"""uvloop on virtual time. Its callbacks, threads and I/O are its own; only the timers are replaced."""

import asyncio
import heapq
import itertools
import math
import time

import anyio
import uvloop

PATIENCE = 2  # Real seconds that a worker thread may hold the clock still.


class VirtualUvloop(uvloop.Loop):
    def __init__(self):
        super().__init__()
        self.now, self.moved_at, self.moved = 0.0, time.monotonic(), True
        self.timers, self.order = [], itertools.count()
        self.limiter, self.threads = None, set()

    def time(self):
        return self.now

    def call_soon(self, callback, *args, context=None):
        self.moved = True
        return super().call_soon(callback, *args, context=context)

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        if when != math.inf:
            heapq.heappush(self.timers, (when, next(self.order), timer))
        return timer

    def run_in_executor(self, *args):
        self.threads.add(future := super().run_in_executor(*args))
        future.add_done_callback(self.threads.discard)
        return future

    def _timer_handle_cancelled(self, timer):
        pass

    def tick(self):
        """Runs in every pass of the loop, and jumps to the next timer after one in which nothing moved."""
        if self.moved or self.threads or self.limiter.borrowed_tokens:
            self.moved_at = time.monotonic() if self.moved or self.moved_at is None else self.moved_at
            may_jump = time.monotonic() - self.moved_at > PATIENCE
        else:
            may_jump, self.moved_at = self.moved_at is None, None
        self.moved = False
        while self.timers and self.timers[0][2].cancelled():
            heapq.heappop(self.timers)
        if self.timers and may_jump:
            self.now = max(self.now, self.timers[0][0])
        while self.timers and self.timers[0][0] <= self.now:
            timer = heapq.heappop(self.timers)[2]
            self.call_soon(lambda timer=timer: timer.cancelled() or timer._run())
        super().call_soon(self.tick)


def run_on_uvloop(main):
    async def on_the_clock():
        loop = asyncio.get_running_loop()
        loop.limiter = anyio.to_thread.current_default_thread_limiter()
        loop.tick()
        await main()

    with asyncio.Runner(loop_factory=VirtualUvloop) as runner:
        runner.run(on_the_clock())
