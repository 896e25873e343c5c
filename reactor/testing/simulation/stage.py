"""Watches each piece of work in a simulated run, and lands the faults at their points.

A model step, a tool call, a hook and a journal write are all activities. Each has a point before it, one
during each of its waits, one at its end, when it has a result that nothing else has seen, and one after.
"""

import asyncio
import contextlib
import contextvars
import functools
import math
import types
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import anyio

from reactor.errors import describe
from reactor.runtime.loop import Loop
from reactor.runtime.tasks import Task, current_task
from reactor.testing.scenarios.moments import KINDS, Point, read_moment
from reactor.testing.scenarios.scenario import ON_WORK, Call, Fault, Scenario
from reactor.testing.scripted import ScriptedModel
from reactor.testing.simulation.event_loop import SimulatedLoop
from reactor.testing.waiting import frames_of

if TYPE_CHECKING:
    from reactor.testing.simulation.store import Store

JOBS = ("model", "tool", "work", "respond")
# Seconds. Work that hangs and is never cancelled would be a deadlock of the simulation's own making.
STUBBORN_FOR = 3600
current: contextvars.ContextVar["Stage"] = contextvars.ContextVar("reactor_stage")


class Activity:
    """One piece of work as it really ran. `waits` holds each wait's start, and its end if it was a sleep."""

    end: float | None = None
    deadline: float | None = None
    loop: Loop[Any] | None = None
    task: Task | None = None
    store: "Store | None" = None
    token = ""
    seq = opening = 0  # The records in its journal when it began, and the times that had been opened.
    own_code = False  # It is the user's, so its clean-up may act on the world.
    returned = cancelled = spoiled = False
    slip: str | None = None  # What it raised, if only a mistake in the code raises that.
    streamed: list[str] | None = None
    steps: Any = None
    sleep: Any = None  # The timer of the sleep that it is in. Its first argument is the sleep's future.
    shield: anyio.CancelScope | None = None
    relents: asyncio.TimerHandle | None = None

    def __init__(self, kind: str, number: int, name: str, nth: int, life: SimulatedLoop) -> None:
        self.kind, self.number, self.name, self.nth = kind, number, name, nth
        self.life, self.start = life, life.now
        self.waits: list[tuple[float, float | None]] = []
        self.awaited: list[tuple[float, str]] = []  # The functions of the user's that it waited in, in turn.
        self.faults: list[tuple[Point, int]] = []
        self.afflictions: list[Fault] = []

    def __str__(self) -> str:
        return f"{self.kind} {self.name}" if self.name else f"{self.kind} {self.number}"

    def point(self, phase: str, wait: int = 1) -> str:
        """A point of this activity, by its name where that reads back."""
        by_name = self.nth and self.name.replace("-", "_").isidentifier()
        return str(Point(phase, *((self.name, self.nth) if by_name else (self.kind, self.number)), wait))


class Stage:
    """What one run shares through all its crashes. `life` is the event loop of the process now alive."""

    life: SimulatedLoop
    from_outside: Callable[[Fault], None]

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.activities: list[Activity] = []
        self.loops: list[Loop[Any]] = []  # The runs opened in this life, children included.
        self.players: dict[object, Any] = {}
        self.landed: dict[int, float] = {}  # When each fault, by its index, did.
        self.breaches: list[tuple[str, str]] = []
        self._counts: dict[str, int] = {}
        self._armed: dict[tuple[str, int], list[tuple[Point, int]]] = {}
        self._shields = False
        self.failed_writes = 0
        self.scripted: dict[ScriptedModel, ScriptedModel] = {}  # Each run plays a copy, from the start.
        self.asked: dict[tuple[str, str], Call] = {}  # The scripted calls that wait for approval.
        self.children: list[str] = []  # The name of each child agent opened.
        for index, fault in enumerate(scenario.faults):
            self._shields = self._shields or fault.do == "ignore_cancel"
            if isinstance(point := read_moment(fault.at), Point):
                self._armed.setdefault((point.what, point.number), []).append((point, index))

    @property
    def aims_at_a_write(self) -> bool:
        return any(what == "write" for what, _ in self._armed)

    def begin(self, kind: str, name: str = "") -> Activity:
        counts, nth = self._counts, 0
        number = counts[kind] = counts.get(kind, 0) + 1
        if name and name.lower() not in KINDS:
            nth = counts[name] = counts.get(name, 0) + 1
        self.activities.append(activity := Activity(kind, number, name, nth, self.life))
        if self._armed:
            activity.faults = self._armed.get((kind, number), []) + self._armed.get((name, nth), [])
        return activity

    def running(self) -> tuple[Loop[Any], Task] | tuple[None, None]:
        """The run and the job that the current task serves."""
        task = current_task()
        for loop in reversed(self.loops):
            if task and task.owner is loop.tasks:
                return loop, task
        return None, None

    def land(self, index: int, activity: Activity | None = None) -> None:
        if index in self.landed or self.life.dead:
            return
        fault = self.scenario.faults[index]
        if fault.do not in ON_WORK:
            self.landed[index] = self.life.now
            return self.from_outside(fault)
        under_way = (
            each for each in self.activities if each.kind in JOBS and each.steps and each.life is self.life
        )
        for each in [activity] if activity else under_way:
            self.landed[index], each.spoiled = self.life.now, True
            each.afflictions.append(fault)
            if fault.do == "ignore_cancel" and each.shield:
                each.shield.shield = True
                each.relents = self.life.call_later(STUBBORN_FOR, setattr, each.shield, "shield", False)
            elif fault.do == "fail" and each.sleep and not each.sleep.cancelled():
                waking = each.sleep._args[0]
                each.sleep.cancel()
                if not waking.done():
                    waking.set_result(None)

    async def perform(self, activity: Activity, function: Callable[..., Any], *args: Any) -> Any:
        """Call the function, and await what it returns, with the activity's faults landing on the way."""
        life = self.life
        try:
            with anyio.CancelScope() if self._shields else _NO_SCOPE as activity.shield:
                if activity.faults:
                    await self._reach(activity, "before")
                result = function(*args)
                if hasattr(result, "__await__"):
                    result = await self._watch(activity, result)
                if activity.faults:
                    await self._reach(activity, "end of")
            activity.returned = True
            return result
        except (AttributeError, NameError, TypeError, AssertionError) as error:
            activity.slip = describe(error)
            raise
        finally:
            if activity.relents:
                activity.relents.cancel()
            if not life.dead:
                activity.end, activity.steps = life.now, None
                activity.cancelled = activity.task is not None and activity.task.cancelled
                for point, index in activity.faults:
                    if point.phase == "after":
                        life.call_soon(self.land, index, activity)

    async def _reach(self, activity: Activity, phase: str) -> None:
        for point, index in activity.faults:
            # Work that never waits has no `during` of its own.
            if point.phase == phase or (point.phase, point.wait, phase) == ("during", 1, "end of"):
                self.land(index, activity)
        await self._suffer(activity)

    async def _suffer(self, activity: Activity) -> None:
        if self.life.dead:
            await anyio.sleep_forever()
        while activity.afflictions:
            fault = activity.afflictions.pop(0)
            if fault.do == "fail":
                raise ConnectionError(fault.text or "simulated failure")
            if fault.do == "hang" or fault.takes:
                await anyio.sleep(math.inf if fault.do == "hang" else fault.takes)

    @types.coroutine
    def _watch(self, activity: Activity, awaitable: Any) -> Generator[Any, Any, Any]:
        life, whole = self.life, activity
        steps = activity.steps = (
            awaitable if type(awaitable) is types.CoroutineType else awaitable.__await__()
        )
        error: BaseException | None = None
        try:
            while True:
                life.last_timer = None
                try:
                    signal = steps.send(None) if error is None else steps.throw(error)
                except StopIteration as stop:
                    return stop.value
                if life.dead:
                    landing = []
                else:
                    if error is not None and activity is whole and whole.task and whole.task.cancelled:
                        activity = self.begin("cleanup") if whole.kind in JOBS else whole
                    landing = self._wait(activity, signal)
                error = None
                try:
                    yield signal
                except GeneratorExit:
                    steps.close()
                    raise
                except BaseException as raised:
                    error = raised
                activity.sleep = None
                for index in landing:  # The wait was cut short of its middle.
                    self.land(index, activity)
                if (activity.afflictions and error is None) or (landing and life.dead and not life.buried):
                    try:
                        yield from self._suffer(activity).__await__()
                    except BaseException as raised:
                        error = raised
        finally:
            error = None  # Or its traceback would keep this frame in a cycle.
            if activity is not whole and not life.dead:
                activity.end = life.now

    def _wait(self, activity: Activity, signal: Any) -> list[int]:
        """Note a wait, and set the faults of this wait to land in the middle of it."""
        life, timer, wakes = self.life, self.life.last_timer, None
        if signal is not None and timer is not None and timer._args and timer._args[0] is signal:
            activity.sleep, wakes = timer, timer.when()
        activity.waits.append((life.now, wakes))
        if activity.own_code and activity.kind in ("tool", "work"):
            own = [frame.f_code.co_name for frame, is_own in frames_of(activity.steps) if is_own]
            callee = own[1] if len(own) > 1 else ""
            if callee != (activity.awaited[-1][1] if activity.awaited else ""):
                activity.awaited.append((life.now, callee))
        if not activity.faults:
            return []
        wait = len(activity.waits)
        landing = [
            index for point, index in activity.faults if point.phase == "during" and point.wait == wait
        ]
        for index in landing:
            land = functools.partial(self.land, index, activity)
            if wakes is None:
                life.call_soon(land)
            else:
                life.call_at((life.now + min(wakes, activity.deadline or wakes)) / 2, land)
        return landing


_NO_SCOPE = contextlib.nullcontext()


async def the_stage() -> Stage:
    """The run that the calling code is in. In a process that has crashed, nothing new begins."""
    stage = current.get()
    if asyncio.get_running_loop() is not stage.life or stage.life.dead:
        await anyio.sleep_forever()
    return stage
