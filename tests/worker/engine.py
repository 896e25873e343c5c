"""The least that an outside engine can be: one `Run`, its orders as tasks, and a delay on each."""

import asyncio
import contextlib

import anyio

from reactor import MemoryJournal
from reactor.worker import RemoteSession, Run, Worker


class OneJournal:
    def __init__(self, records=()):
        self.kept = MemoryJournal(records)

    def journal(self, id):
        return self.kept


class Engine:
    """`lose(n)` says whether the worker of the nth order dies `before` it, or `after` it but unheard."""

    def __init__(self, agent, store, delay=0.001, lose=lambda n: None, hand_over=False):
        self.worker, self.store = Worker(agent, store, deps=lambda id: "deps"), store
        self.delay, self.lose, self.hand_over = delay, lose, hand_over
        self.orders, self.runs, self.run = [], 0, None
        self._tasks, self._changed = {}, anyio.Event()
        self.session = RemoteSession("s", self, store.journal("s"))

    @contextlib.asynccontextmanager
    async def running(self):
        await self._open(None)
        serving = asyncio.create_task(self._serve())
        try:
            yield self.session
            while not (self.run.idle or serving.done()):
                await anyio.sleep(self.delay)
        finally:
            for task in (serving, *self._tasks.values()):
                task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await serving

    async def post(self, request):
        self.run.admit(request)
        ticket = self.run.post(request, _now())
        self._changed.set()
        while ticket.answer is None:
            await anyio.sleep(self.delay)
        return ticket.answer

    async def query(self, question):
        return self.run.query(question)

    async def _open(self, handed_over_at):
        _, profile = await self.worker.open("s")
        self.run = Run("s", await self.store.journal("s").read(), profile, _now(), handed_over_at)
        self.runs += 1

    async def _serve(self):
        while True:
            self._changed = anyio.Event()
            start, cancel = self.run.advance(_now())
            for key in cancel:
                self._tasks[key].cancel()
            for order in start:
                self.orders.append(order)
                self._tasks[order.key] = task = asyncio.create_task(self._perform(order, len(self.orders)))
                task.add_done_callback(lambda task, key=order.key: self._finished(key, task))
            if self.run.winding_down and self.run.drained:
                await self._open(self.run.seq)
                continue
            self.run.winding_down |= self.hand_over and any("model" in order.key for order in start)
            self.run.winding_down |= self.hand_over and any("tool" in order.key for order in start)
            with anyio.CancelScope(deadline=self.run.deadline or float("inf")):
                await self._changed.wait()

    async def _perform(self, order, number):
        await anyio.sleep(self.delay)
        if self.lose(number) != "before":
            outcome = await self.worker.perform("s", order.body, self)
            return None if self.lose(number) else outcome

    def _finished(self, key, task):
        del self._tasks[key]
        self.run.finish(key, None if task.cancelled() else task.result(), _now())
        self._changed.set()


def _now():
    return asyncio.get_running_loop().time() + 1e-6  # A timer may ring within the clock's resolution.
