import asyncio
import threading

import anyio
import pytest

from reactor import (
    Abort,
    BuildError,
    Busy,
    Closed,
    Event,
    EventDeclined,
    LimitExceeded,
    Limits,
    Machine,
    MemoryJournal,
    Reactor,
    before,
)
from tests.agents import records
from tests.backends import Stopwatch, on_each_backend


def logbook(**callbacks):
    """One state whose context lists the events taken."""
    builder = Machine.builder().initial("on").state("on")
    for name in ("a", "b", "c", "interrupt"):
        builder.on("on", name, update=lambda t: (*t.context, t.event), callback=callbacks.get(name))
    return builder.build()


def worker(execute, exits=("done", "interrupt", "timeout"), timeout=None):
    builder = Machine.builder().initial("idle").state("idle").state("busy", execute=execute, timeout=timeout)
    return (
        builder.on("idle", "go", "busy").on("busy", exits, "idle", update=lambda t: (t.event, t.data)).build()
    )


@on_each_backend
async def test_a_declined_event_changes_nothing():
    async with Reactor(logbook(), context=()) as r:
        with pytest.raises(EventDeclined, match="'x' is not valid in on"):
            await r.send("x")
        assert await r.send("a") == "on"
    assert r.context == ("a",)


@on_each_backend
async def test_callbacks_run_from_the_innermost_exit_to_the_innermost_entry():
    order = []

    def state(builder, name, **options):
        async def on_enter(t):
            order.append(f"enter {name}")

        return builder.state(
            name, on_enter=on_enter, on_exit=lambda t: order.append(f"exit {name}"), **options
        )

    builder = Machine.builder().initial("p")
    for name, parent in {"p": None, "a": "p", "b": "p", "q": None, "c": "q"}.items():
        state(builder, name, parent=parent)
    builder.on("a", "next", "b").on("b", "stay").on("c", "stay")
    async with Reactor(builder.on("p", "out", "q", callback=lambda t: order.append("row")).build()) as r:
        for event in ("next", "stay", "out"):
            await r.send(event)
    assert order == [
        "enter p",
        "enter a",
        "exit a",
        "enter b",
        "exit b",
        "exit p",
        "row",
        "enter q",
        "enter c",
    ]


@on_each_backend
async def test_execute_returns_the_next_event():
    async def execute(t):
        return Event("done", t.data * 2)

    async with Reactor(worker(execute)) as r:
        await r.send("go", data=21)
        await r.wait_for("idle")
    assert r.context == ("done", 42)


async def test_a_sync_execute_runs_in_a_thread():
    async with Reactor(worker(lambda t: Event("done", threading.get_ident()))) as r:
        await r.send("go")
        await r.wait_for("idle")
    assert r.context[1] != threading.get_ident()


async def broken(t):
    raise KeyError("boom")


@on_each_backend
async def test_an_error_in_execute_becomes_a_failed_event():
    async with Reactor(worker(broken, "failed")) as r:
        await r.send("go")
        await r.wait_for("idle")
    assert r.context == ("failed", "KeyError: 'boom'")


@on_each_backend
async def test_with_no_row_for_failed_the_owner_gets_the_error_itself():
    with pytest.raises(KeyError):
        async with Reactor(worker(broken)) as r:
            await r.send("go")
            await anyio.sleep_forever()


@on_each_backend
async def test_an_event_from_execute_that_no_row_takes_is_not_lost():
    async def execute(t):
        return "dnoe"

    with pytest.raises(EventDeclined, match="dnoe"):
        async with Reactor(worker(execute)) as r:
            await r.send("go")
            await r.wait_for("idle")


@on_each_backend
async def test_a_parents_timeout_covers_its_children_and_takes_its_own_row():
    machine = (
        Machine.builder()
        .initial("p")
        .state("p", timeout=25)
        .state("a", parent="p", timeout=10)
        .state("late", final=True)
        .on("a", "timeout", "a", update=lambda t: t.context + 1)
        .on("p", "timeout", "late")
        .build()
    )
    watch = Stopwatch()
    async with Reactor(machine, context=0) as r:
        assert await r.wait_for() == "late"
    assert (watch.elapsed, r.context) == (25, 2)


@on_each_backend
async def test_wait_for_raises_if_the_run_ends_elsewhere():
    builder = Machine.builder().initial("a").state("a").state("won", final=True).state("lost", final=True)
    async with Reactor(builder.on("a", "win", "won").on("a", "lose", "lost").build()) as r:
        r.send_nowait("lose")
        with pytest.raises(Closed, match="ended in lost"):
            await r.wait_for("won")
        with pytest.raises(BuildError, match="did you mean 'won'"):
            await r.wait_for("wonn")


@on_each_backend
async def test_wait_for_sees_a_state_that_is_only_passed_through():
    async with Reactor(Machine("a", {("a", "go"): "b", ("b", "go"): "c"})) as r:
        r.send_nowait("go")
        r.send_nowait("go")
        assert await r.wait_for("b") == "b"


@on_each_backend
async def test_an_interrupt_goes_ahead_of_the_queue():
    async with Reactor(logbook(), context=()) as r:
        r.send_nowait("a")
        r.interrupt()
    assert r.context == ("interrupt", "a")


@on_each_backend
async def test_an_interrupt_that_no_row_takes_is_ignored():
    async with Reactor(worker(broken)) as r:
        r.interrupt()
    assert (r.state, r.context) == ("idle", None)


@on_each_backend
async def test_a_raised_event_goes_ahead_of_an_outside_one():
    async with Reactor(logbook(a=lambda t: r.send_nowait("c")), context=()) as r:
        r.send_nowait("a")
        r.send_nowait("b")
    assert r.context == ("a", "c", "b")


@on_each_backend
async def test_a_send_that_would_wait_on_itself_raises_at_once():
    async with Reactor(logbook(a=lambda t: r.send("b")), context=()) as r:
        with pytest.raises(RuntimeError, match="send_nowait"):
            await r.send("a")


@on_each_backend
async def test_of_two_senders_only_the_one_whose_hook_raised_gets_the_error():
    spans, errors = [], {}

    @before
    async def hook(t):
        spans.append(t.event)
        await anyio.sleep(1)
        spans.append(t.event)
        if t.event == "a":
            raise ValueError

    async def send(event):
        try:
            await r.send(event)
        except ValueError as error:
            errors[event] = error

    async with Reactor(logbook(), context=(), hooks=[hook]) as r, anyio.create_task_group() as group:
        group.start_soon(send, "a")
        group.start_soon(send, "b")
    assert (list(errors), r.context) == (["a"], ("b",))
    assert "".join(spans) in ("aabb", "bbaa")


@pytest.mark.parametrize("fails", [False, True])
@on_each_backend
async def test_a_cancelled_sender_does_not_wedge_the_queue(fails):
    async def slow(t):
        await anyio.sleep(5)
        if fails:
            raise ValueError

    async with Reactor(logbook(a=slow), context=()) as r:
        with anyio.move_on_after(1):
            await r.send("a")
        await r.send("b")
    assert r.context == ("a", "b")


@on_each_backend
async def test_a_full_queue_makes_send_wait_and_send_nowait_raise():
    async with Reactor(logbook(), context=(), limits=Limits(max_queued=1)) as r:
        r.send_nowait("a")
        with pytest.raises(Busy):
            r.send_nowait("b")
        r.interrupt()
        await r.send("c")
    assert r.context == ("interrupt", "a", "c")


@on_each_backend
async def test_no_work_starts_while_an_interrupt_is_queued():
    started = []

    async def execute(t):
        started.append(t)

    builder = Machine.builder().initial("idle").state("idle")
    builder.state("busy", execute=execute, on_enter=lambda t: r.interrupt())
    async with Reactor(builder.on("idle", "go", "busy").on("busy", "interrupt", "idle").build()) as r:
        await r.send("go")
        await anyio.sleep(1)
    assert (r.state, started) == ("idle", [])


@on_each_backend
async def test_a_late_result_is_journalled_as_stale_and_changes_nothing():
    async def stubborn(t):
        try:
            await anyio.sleep(10)
        except anyio.get_cancelled_exc_class():
            return "done"

    journal = MemoryJournal()
    async with Reactor(worker(stubborn, timeout=1), journal=journal) as r:
        await r.send("go")
        await anyio.sleep(2)
    assert r.context == ("timeout", None)
    assert (records(journal)[-1]["event"], records(journal)[-1]["kind"]) == ("done", "stale")


@pytest.mark.parametrize("most", [0, 7])
@on_each_backend
async def test_max_transitions_ends_a_machine_that_spins(most):
    async def again(t):
        return "go"

    spinner = Machine.builder().initial("a").state("a", execute=again)
    spinner.on("a", "go", "a", update=lambda t: t.context + 1)
    with pytest.raises(LimitExceeded):
        async with Reactor(spinner.build(), context=0, limits=Limits(max_transitions=most)) as r:
            await anyio.sleep_forever()
    assert r.context == most


@on_each_backend
async def test_the_host_runs_even_while_events_raise_each_other_for_ever():
    with anyio.CancelScope() as scope:
        async with Reactor(logbook(a=lambda t: r.send_nowait("a")), context=()) as r:
            await r.send("a")
            scope.cancel()
    assert scope.cancelled_caught


@on_each_backend
async def test_an_update_that_forgets_to_return_does_not_lose_the_context():
    machine = Machine.builder().initial("a").state("a").on("a", "go", update=lambda t: None).build()
    async with Reactor(machine, context=1) as r:
        with pytest.raises(TypeError, match="returned None"):
            await r.send("go")
    assert r.context == 1


@on_each_backend
async def test_the_hosts_error_leaves_the_block_as_itself():
    with pytest.raises(KeyError):
        async with Reactor(logbook()):
            raise KeyError


async def test_a_closed_reactor_refuses_events():
    r = Reactor(logbook(), context=())
    with pytest.raises(Closed):
        await r.send("a")
    async with r:
        pass
    with pytest.raises(Closed):
        r.send_nowait("a")


async def test_no_task_is_left_after_the_block():
    tasks = asyncio.all_tasks()
    async with Reactor(worker(lambda t: anyio.sleep_forever(), timeout=100)) as r:
        await r.send("go")
    assert asyncio.all_tasks() == tasks


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_interrupt_is_safe_from_another_thread(backend):
    async def execute(t):
        await anyio.sleep_forever()

    async def main():
        async with Reactor(worker(execute)) as r:
            await r.send("go")
            threading.Thread(target=r.interrupt, args=["stop"]).start()
            await r.wait_for("idle")
        return r.context

    assert anyio.run(main, backend=backend) == ("interrupt", "stop")


@pytest.mark.parametrize("execute", [None, lambda t: anyio.sleep_forever()])
async def test_a_states_timeout_dies_with_the_state(execute, clock):
    async with Reactor(worker(execute, timeout=10)) as r:
        await r.send("go")
        await anyio.sleep(6)
        await r.send("done")
        await r.send("go")
        await r.wait_for("idle")
    assert (r.context, clock.now) == (("timeout", None), 16)


async def test_abort_cancels_the_work_and_the_timers(clock):
    cancelled_at = []

    async def execute(t):
        try:
            await anyio.sleep_forever()
        finally:
            cancelled_at.append(clock.now)

    journal, abort = MemoryJournal(), before(lambda t: Abort(), event="done")
    async with Reactor(worker(execute, timeout=10), hooks=[abort], journal=journal) as r:
        await r.send("go")
        await anyio.sleep(1)
        r.send_nowait("done")
        await anyio.sleep(99)
    assert (cancelled_at, records(journal)[-1]["kind"]) == ([1], "aborted")


async def test_callbacks_see_the_data_and_the_new_context_from_the_first_entry_on():
    seen = []
    counter = Machine.builder().initial("a")
    counter.state("a", on_enter=lambda t: seen.append((t.source, t.event, t.target, t.data, t.context)))
    counter.on("a", "add", "a", update=lambda t: t.context + t.data)
    async with Reactor(counter.build(), context=1) as r:
        await r.send("add", 2)
    assert seen == [("a", "start", "a", None, 1), ("a", "add", "a", 2, 3)]
