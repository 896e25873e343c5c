import anyio
import pytest
from structlog.testing import capture_logs

from reactor import (
    Abort,
    Aborted,
    Ask,
    BuildError,
    Deny,
    EventDenied,
    Machine,
    MemoryJournal,
    Reactor,
    Replace,
    after,
    before,
    load,
)
from tests.backends import Stopwatch, on_each_backend


def shop(on_denied=False):
    builder = (
        Machine.builder()
        .initial("open")
        .state("open", timeout=100)
        .state("cart", parent="open")
        .state("paid", parent="open")
        .state("shut", final=True)
        .on("cart", "pay", "paid", update=lambda t: t.data)
        .on("open", ("interrupt", "timeout"), "shut")
    )
    return (builder.on("cart", "denied", "shut", update=lambda t: t.data) if on_denied else builder).build()


def saying(verdict, **filters):
    return before(lambda t: verdict, **filters)


@on_each_backend
async def test_each_hook_sees_the_one_befores_replace_and_replay_needs_neither():
    hooks, journal = (
        [before(lambda t: Replace(t.data + 1)), before(lambda t: Replace(t.data * 10))],
        MemoryJournal(),
    )
    async with Reactor(shop(), hooks=hooks, journal=journal) as r:
        await r.send("pay", 1)
    assert r.context == load(journal, shop()).context == 20


@on_each_backend
async def test_deny_with_no_row_changes_nothing_and_tells_the_sender():
    journal = MemoryJournal()
    async with Reactor(shop(), hooks=[saying(Deny("too dear"))], journal=journal) as r:
        with pytest.raises(EventDenied, match="too dear"):
            await r.send("pay", 1)
    assert (r.state, r.context, load(journal, shop()).state) == ("cart", None, "cart")
    assert b"too dear" in journal.records[-1]


@on_each_backend
async def test_deny_takes_the_row_for_denied():
    async with Reactor(shop(on_denied=True), hooks=[saying(Deny("too dear"))]) as r:
        assert await r.send("pay") == "shut"
    assert r.context == {"event": "pay", "reason": "too dear"}


@on_each_backend
async def test_abort_beats_deny_and_ends_the_run_for_good():
    journal = MemoryJournal()
    async with Reactor(shop(), hooks=[saying(Deny()), saying(Abort("fraud"))], journal=journal) as r:
        with pytest.raises(Aborted, match="fraud"):
            await r.send("pay")
    async with Reactor(shop(), journal=journal) as r:
        for attempt in (lambda: r.send("pay"), lambda: r.wait_for("paid")):
            with pytest.raises(Aborted, match="fraud"):
                await attempt()


@pytest.mark.parametrize("said", [False, "no", Ask("sure?")])
@on_each_backend
async def test_what_is_no_verdict_here_fails_closed(said):
    async with Reactor(shop(), hooks=[saying(said)]) as r:
        with pytest.raises(TypeError, match="it returned"):
            await r.send("pay")
    assert r.state == "cart"


@on_each_backend
async def test_a_hook_that_overruns_its_timeout_fails_closed():
    watch = Stopwatch()
    async with Reactor(shop(), hooks=[before(lambda t: anyio.sleep(9), timeout=2)]) as r:
        with pytest.raises(TimeoutError, match="longer than 2 s"):
            await r.send("pay")
    assert (r.state, watch.elapsed) == ("cart", 2)


@on_each_backend
async def test_interrupts_and_timeouts_cannot_be_denied():
    for stop in (Reactor.interrupt, lambda r: None):
        async with Reactor(shop(), hooks=[saying(Deny()), before(lambda t: 1 / 0)]) as r:
            stop(r)
            assert await r.wait_for() == "shut"


@pytest.mark.parametrize(("interrupt", "ends_at"), [(True, 1), (False, 100)])
@on_each_backend
async def test_an_interrupt_or_a_timeout_that_leaves_the_state_cancels_a_waiting_hook(interrupt, ends_at):
    @before(event="pay", timeout=999)
    async def slow(t):
        await anyio.sleep(1)
        if interrupt:
            r.interrupt()
        await anyio.sleep_forever()

    watch = Stopwatch()
    async with Reactor(shop(), hooks=[slow]) as r:
        with pytest.raises(EventDenied, match="cut short"):
            await r.send("pay")
    assert (r.state, watch.elapsed) == ("shut", ends_at)


@on_each_backend
async def test_a_slow_observer_finishes_but_does_not_hold_up_an_interrupt():
    seen, watch = [], Stopwatch()

    @after(event="pay")
    async def audit(t):
        await anyio.sleep(30)
        seen.append(t.target)

    async with Reactor(shop(), hooks=[audit]) as r:
        r.send_nowait("pay")
        await anyio.sleep(1)
        r.interrupt()
        await r.wait_for("shut")
        assert watch.elapsed == 1
    assert seen == ["paid"]


@on_each_backend
async def test_an_observers_error_is_logged_and_the_run_goes_on():
    seen = []
    with capture_logs() as lines:
        async with Reactor(
            shop(), hooks=[after(lambda t: 1 / 0), after(lambda t: seen.append(t.context))]
        ) as r:
            assert await r.send("pay", 5) == "paid"
    assert seen == [5]
    assert [line["event"] for line in lines] == ["reactor.transition", "reactor.hook_failed"]


@pytest.mark.parametrize(
    ("filters", "events"),
    [
        ({"source": "cart"}, ["pay"]),
        ({"source": "open"}, ["pay", "interrupt"]),
        ({"target": "shut"}, ["interrupt"]),
        ({"event": ["pay", "timeout"]}, ["pay"]),
        ({"source": "paid", "event": "pay"}, []),
    ],
)
async def test_filters_choose_the_transitions_that_a_hook_sees(filters, events):
    seen = []
    async with Reactor(shop(), hooks=[after(lambda t: seen.append(t.event), **filters)]) as r:
        await r.send("pay")
        r.interrupt()
    assert seen == events


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: [saying(None, event="pai")], "no event 'pai'; did you mean 'pay'"),
        (lambda: [saying(None, source="CART")], "did you mean 'cart'"),
        (lambda: [before(evnt="pay")], "did you mean 'event'"),
        (lambda: [before("pay")], "filters are keywords"),
        (lambda: [before(lambda a, b: None)], r"must take \(transition\)"),
        (lambda: [print], "use one of @before, @after"),
        (lambda: saying(None), "a list of hooks"),
    ],
)
def test_a_wrong_hook_fails_when_the_reactor_is_built(make, words):
    with pytest.raises(BuildError, match=words):
        Reactor(shop(), hooks=make())
