"""Scenarios of three model steps, which the tests explore briefly and the benchmark at length."""

from reactor.testing import Behaviour, Call, ModelLine, Scenario, SlowHook, UserLine

PLAIN = Scenario(
    [
        UserLine("Plan my trip."),
        ModelLine("Looking it up.", [Call("search")]),
        ModelLine(calls=[Call("book", takes=2)]),
        ModelLine("It is booked."),
    ]
)
PARALLEL = Scenario(
    [
        UserLine("Plan my trip."),
        ModelLine(calls=[Call("search"), Call("search", cleanup=0.5), Call("pay", takes=2)]),
        ModelLine("Booking.", [Call("book", approval="approve"), Call("search", fails="no results")]),
        ModelLine("It is booked."),
    ],
    tools={"search": Behaviour(idempotent=True), "pay": Behaviour(parallel=False)},
    limits={"max_parallel_tools": 2},
)
HOOKED = Scenario(
    PLAIN.script,
    hooks=[
        SlowHook(point, 0.25) for point in ("before", "after", "before_tool", "after_tool", "after_model")
    ],
    limits={"max_steps": 3, "tool_timeout": 3, "turn_timeout": 15, "stall_timeout": 2, "hook_timeout": 1},
    responds=1,
)
SCENARIOS = {"plain": PLAIN, "parallel": PARALLEL, "hooked": HOOKED}
