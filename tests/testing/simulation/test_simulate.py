import asyncio
import gc
import threading

import anyio
import pytest
from structlog.testing import capture_logs

from reactor import (
    Agent,
    Ask,
    BuildError,
    Deny,
    Replace,
    RunContext,
    ToolCall,
    around_turn,
    before_model,
    before_tool,
    load,
)
from reactor.testing import (
    Behaviour,
    Call,
    Expect,
    Fault,
    ModelLine,
    Scenario,
    ScriptedModel,
    SlowHook,
    UserLine,
    simulate,
)

WEATHER = Scenario(
    [UserLine("Weather?"), ModelLine(calls=[Call("weather", takes=2)]), ModelLine("It is cold.")]
)


def outcomes(run):
    return [result.outcome for result in run.results]


def statuses(run):
    return [message.status for message in run.messages if message.role == "tool"]


def took(run):
    return load(run.journal).snapshot.time


def calling(name, **arguments):
    return Scenario([UserLine("Go."), ModelLine(calls=[Call(name, arguments)]), ModelLine("Done.")])


def test_a_scenario_runs_as_written():
    run = simulate(WEATHER).check()
    assert [message.text for message in run.messages] == ["Weather?", "", "ok", "It is cold."]
    assert (outcomes(run), run.state, took(run)) == (["done"], "IDLE", 4)


async def test_it_can_be_called_from_an_async_test():
    assert outcomes(simulate(WEATHER)) == ["done"]


@pytest.mark.parametrize(
    ("fault", "ends", "results", "seconds"),
    [
        (Fault("interrupt", "2.5s"), ["interrupted"], ["unknown"], 2.5),
        (Fault("interrupt", "during the first tool call"), ["interrupted"], ["unknown"], 2),
        (Fault("interrupt", "after weather"), ["interrupted"], ["ok"], 3),
        (Fault("interrupt", "during write 4"), ["interrupted"], ["cancelled"], 1),
        (Fault("message", 2), ["done", "done"], ["ok"], 5),
        (Fault("message", 2, when_busy="steer"), ["done"], ["ok"], 4),
        (Fault("message", 2, when_busy="interrupt"), ["interrupted", "done"], ["unknown"], 3),
        (Fault("message", 2, when_busy="reject"), ["done"], ["ok"], 4),
        (Fault("news", "1h", when_busy="steer"), ["done", "done"], ["ok"], 3601),
        (Fault("slow", "during tool 1", takes="10s"), ["done"], ["ok"], 14),
        (Fault("hang", "before tool 1"), ["done"], ["timeout"], 602),
        (Fault("fail", 1.5), ["done"], ["error"], 2.5),
        (Fault("hang", "during model 2, wait 2"), ["done"], ["ok"], 305),
        (Fault("fail", "during model 2, wait 2"), ["done"], ["ok"], 5.25),
        (Fault("crash", 2, takes=10), ["done"], ["unknown"], 13),
        (Fault("crash", "during model 1", takes=10), ["done"], ["ok"], 14.5),
        (Fault("crash", "during write 1"), ["done"], ["ok"], 4),
        (Fault("fail", "before write 5"), ["done"], ["unknown"], 5.3),
        (Fault("fail", "end of write 5"), ["done"], ["ok"], 4.1),
    ],
    ids=str,
)
def test_each_fault_has_its_effect(fault, ends, results, seconds):
    run = simulate(WEATHER.with_faults(fault)).check()
    assert (outcomes(run), statuses(run), took(run)) == (ends, results, seconds)


def test_two_faults_can_land_in_one_wait():
    run = simulate(
        WEATHER.with_faults(Fault("slow", "during tool 1", takes=1), Fault("fail", "during tool 1"))
    )
    assert (statuses(run.check()), took(run)) == (["error"], 4)


def test_an_interrupt_in_mid_stream_keeps_the_first_half():
    run = simulate(WEATHER.with_faults(Fault("interrupt", "during model 2, wait 2"))).check()
    assert (run.messages[-1].text, run.messages[-1].partial) == ("It is ", True)


def test_a_step_that_takes_long_does_not_stall():
    run = simulate(Scenario([UserLine("Hi"), ModelLine("Hello", takes=20)], limits={"stall_timeout": 3}))
    assert (run.results[0].text, took(run)) == ("Hello", 20)


def test_a_tool_that_ignores_its_cancellation_returns_too_late():
    faults = Fault("ignore_cancel", "before tool 1"), Fault("message", 1.5, when_busy="interrupt")
    run = simulate(WEATHER.with_faults(*faults)).check()
    assert statuses(run) == ["unknown"]
    assert [span.end for span in run.timeline.spans if span.lane == "weather (late)"] == [3]


def test_swap_gives_the_other_order_of_a_tie():
    tied = WEATHER.with_faults(Fault("interrupt", 3))
    assert statuses(simulate(tied)) == ["unknown"]
    assert statuses(simulate(tied.with_faults(Fault("swap", 3)))) == ["ok"]


def test_after_an_interrupt_the_next_message_gets_its_own_answer():
    scenario = WEATHER.replace(script=[*WEATHER.script, UserLine("Thanks."), ModelLine("Any time.")])
    assert simulate(scenario.with_faults(Fault("interrupt", 2))).results[1].text == "Any time."


def test_scripted_verdicts_and_approvals():
    calls = [Call("a", denied="no"), Call("b", approval="deny"), Call("c", approval="approve")]
    script = [UserLine("Rude", denied="manners"), UserLine("Go."), ModelLine(calls=calls)]
    run = simulate(Scenario([*script, ModelLine("Early", denied="not yet"), ModelLine("X", aborted="stop")]))
    assert (outcomes(run.check()), statuses(run)) == (["denied", "aborted"], ["denied", "denied", "ok"])


def test_a_slow_hook_past_its_timeout_denies_the_call():
    assert statuses(simulate(WEATHER.replace(hooks=[SlowHook("before_tool", "2m")])).check()) == ["denied"]


def test_the_users_own_model_tools_and_hooks_run():
    def add(a: int, b: int, ctx: RunContext) -> int:
        ctx.deps.append(threading.current_thread() is threading.main_thread())
        return a + b

    @before_tool("add")
    def doubled(call):
        return Replace({"a": 20, "b": 22})

    model = ScriptedModel(ToolCall("c", "add", {"a": 1, "b": 2}), "Done.")
    run = simulate(Scenario([UserLine("Add.")]), Agent(model, tools=[add], hooks=[doubled]), deps=list)
    assert (run.check().messages[2].text, run.deps) == ("42", [False])


def test_a_hook_around_the_turn_is_entered_and_left():
    seen = []

    @around_turn
    def traced(ctx):
        seen.append("in")
        yield
        seen.append("out")

    simulate(WEATHER, hooks=[traced]).check()
    assert seen == ["in", "out"]


def test_a_scripted_result_stands_in_for_the_real_tool():
    async def launch() -> str:
        raise AssertionError("the real tool ran")

    scenario = calling("launch").replace(tools={"launch": Behaviour(returns="pretend")})
    assert simulate(scenario, Agent(ScriptedModel(), tools=[launch])).messages[2].text == "pretend"
    with pytest.raises(BuildError, match="did you mean 'launch'"):
        misspelt = scenario.replace(tools={"lanch": Behaviour(returns="pretend")})
        simulate(misspelt, Agent(ScriptedModel(), tools=[launch]))


def test_a_call_of_a_tool_that_the_agent_lacks_shows_as_the_models_mistake():
    def launch() -> str:
        return "off"

    [_, call, _] = simulate(calling("lanch"), Agent(ScriptedModel(), tools=[launch])).timeline.spans
    assert (call.lane, call.status) == ("lanch", "error")


def test_the_users_ask_is_approved_and_a_host_tool_is_provided():
    def browser() -> str: ...

    agent = Agent(ScriptedModel(), tools=[browser], hooks=[before_tool(lambda call: Ask())])
    run = simulate(calling("browser").with_faults(Fault("crash", 2.5)), agent).check()
    assert (statuses(run), outcomes(run)) == (["ok"], ["done"])


def test_a_thread_of_the_users_own_holds_the_clock():
    async def crunch() -> int:
        return await anyio.to_thread.run_sync(lambda: threading.Event().wait(0.02) or 7)

    assert simulate(calling("crunch"), Agent(ScriptedModel(), tools=[crunch])).messages[2].text == "7"


def test_a_crash_runs_no_finally_and_an_interrupt_does():
    async def hold(ctx: RunContext) -> str:
        ctx.deps.append("locked")
        try:
            await asyncio.sleep(5)
        finally:
            ctx.deps.append("unlocked")
        return "ok"

    agent = Agent(ScriptedModel(), tools=[hold])
    crashed = simulate(calling("hold").with_faults(Fault("crash", 2)), agent, deps=list).check()
    gc.collect()
    assert crashed.deps == ["locked"]
    stopped = simulate(calling("hold").with_faults(Fault("interrupt", 2)), agent, deps=list).check()
    assert stopped.deps == ["locked", "unlocked"]


def test_a_crash_drops_what_the_agents_maker_held():
    def make(seen):
        memory = []

        @before_model
        def count(request):
            memory.append(1)
            seen.append(len(memory))

        return Agent(ScriptedModel(), hooks=[count])

    assert simulate(WEATHER, make, deps=list).deps == [1, 2]
    assert simulate(WEATHER.with_faults(Fault("crash", 2)), make, deps=list).deps == [1, 1]


def test_a_hook_that_unpairs_the_request_breaks_a_promise():
    @before_model
    def last_only(request):
        return Replace(request.replace(messages=request.messages[-1:]))

    assert [problem.kind for problem in simulate(WEATHER, hooks=[last_only]).problems] == ["Paired"]


def test_a_deadlock_says_who_waits_for_what():
    async def stuck() -> str:
        await asyncio.Event().wait()
        return "never"

    scenario = calling("stuck").replace(limits={"tool_timeout": None, "turn_timeout": None})
    [problem] = simulate(scenario, Agent(ScriptedModel(), tools=[stuck])).problems
    assert problem.kind == "Deadlock"
    assert "waits in TOOL_CALL" in problem.message
    assert "tool stuck waits for Event.wait at test_simulate.py:" in problem.message


def test_a_tool_is_told_that_there_is_no_network():
    async def fetch() -> str:
        await asyncio.create_subprocess_exec("true")
        return "ran"

    run = simulate(calling("fetch"), Agent(ScriptedModel(), tools=[fetch]))
    assert "a simulation has no network or subprocesses" in run.messages[2].text
    assert [problem.kind for problem in run.problems] == ["Error"]


def test_what_is_not_as_expected_fails_with_the_timeline():
    right = Expect(outcomes=["done"], statuses=["ok"], text="It is cold.", state="IDLE", within=4)
    simulate(WEATHER.replace(expect=right)).check()
    wrong = Expect(outcomes=["timeout"], statuses=[], text="Hot.", state="THINKING", error="boom", within=3)
    run = simulate(WEATHER.replace(expect=wrong))
    assert [problem.kind for problem in run.problems] == ["Expected"] * 6
    with pytest.raises(AssertionError, match=r"(?s)outcomes \['timeout'\], but got \['done'\].*weather +█"):
        run.check()


def test_an_invariant_fails_by_false_by_assert_or_by_raising():
    def is_false(run):
        return False

    def asserts(run):
        raise AssertionError("no receipt")

    def raises(run):
        return run.deps.missing

    run = simulate(WEATHER, invariants=[lambda run: None, is_false, asserts, raises])
    assert [problem.kind for problem in run.problems] == ["is_false", "asserts", "raises"]
    assert run.problems[1].message == "no receipt"


@pytest.mark.parametrize(
    ("at", "why"), [("during wether", "did you mean 'weather'?"), ("during tool 2", "only 1 of 'tool'")]
)
def test_a_fault_that_never_lands_is_a_problem(at, why):
    [problem] = simulate(WEATHER.with_faults(Fault("interrupt", at))).problems
    assert problem.kind == "Unused" and why in problem.message


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"scenario": Scenario()}, "begin it with a `user` line"),
        (
            {"scenario": WEATHER.with_faults(Fault("interupt", 1))},
            r"faults\[0\].do.*did you mean 'interrupt'",
        ),
        ({"scenario": WEATHER.with_faults(Fault("event", 1, "pay"))}, "is for a plain machine"),
        ({"scenario": WEATHER.replace(until=3)}, "until: this key is for a plain machine"),
        ({"scenario": WEATHER, "deps": []}, "a function that makes a fresh list"),
        ({"scenario": WEATHER, "agent": "gpt"}, "expected an Agent"),
        ({"scenario": WEATHER, "invariant": []}, "did you mean 'invariants'"),
        (
            {"scenario": WEATHER, "hooks": [before_tool(lambda call: Deny(), "wether")]},
            "did you mean 'weather'",
        ),
        ({"scenario": Agent(ScriptedModel()), "agent": WEATHER}, "the scenario comes first"),
    ],
)
def test_a_wrong_argument_is_named(arguments, words):
    with pytest.raises(BuildError, match=words):
        simulate(**arguments)


async def pay(cents: int, ctx: RunContext) -> str:
    if cents > 100:
        raise ValueError("declined")
    ctx.deps.append(cents)
    return "Paid."


PAYER = Agent(ScriptedModel(), tools=[pay])


@pytest.mark.parametrize(
    ("scenario", "deps", "words"),
    [
        (calling("pya", cents=1), list, "the agent has no tool 'pya'; did you mean 'pay'?"),
        (calling("pay", cent=1), list, "Bad arguments for pay"),
        (calling("pay", cents=1), None, "tool pay raised AttributeError"),
    ],
)
def test_a_slip_that_keeps_a_tool_from_its_work_is_a_problem_unless_expected(scenario, deps, words):
    [problem] = simulate(scenario, PAYER, deps=deps).problems
    assert problem.kind == "Error" and words in problem.message
    simulate(scenario.replace(expect=Expect(statuses=["error"])), PAYER, deps=deps).check()


def test_a_tools_own_refusal_is_no_problem():
    assert statuses(simulate(calling("pay", cents=101), PAYER).check()) == ["error"]


def test_a_call_that_says_how_it_ends_needs_no_arguments():
    hanging = calling("pay").replace(tools={"pay": Behaviour(hangs=True)})
    assert statuses(simulate(hanging, PAYER).check()) == ["timeout"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tools": {"wether": Behaviour(takes=9)}}, "scenario.tools: .* did you mean 'weather'"),
        ({"expect": Expect(state="idle")}, "scenario.expect.state: .* did you mean 'IDLE'"),
        (
            {"hooks": [SlowHook("before", event="interupt")]},
            r"scenario.hooks\[0\]: .* did you mean 'interrupt'",
        ),
    ],
)
def test_a_misspelt_name_is_refused(changes, words):
    with pytest.raises(BuildError, match=words):
        simulate(WEATHER.replace(**changes))


def test_a_swap_with_no_tie_is_unused():
    [problem] = simulate(WEATHER.with_faults(Fault("swap", 0.7))).problems
    assert problem.kind == "Unused"


def test_a_run_with_a_problem_is_false():
    assert simulate(WEATHER)
    assert not simulate(WEATHER, invariants=[lambda run: False])


def test_a_tool_that_fails_the_test_is_no_deadlock():
    async def stop() -> str:
        pytest.fail("not this one")

    [problem] = simulate(calling("stop"), Agent(ScriptedModel(), tools=[stop])).problems
    assert problem.kind == "Error" and "not this one" in problem.message


def test_a_simulated_runs_steps_stay_out_of_the_hosts_log():
    with capture_logs() as lines:
        run = simulate(Scenario([UserLine("Hi"), ModelLine("Hello")]))
    assert (run.messages[-1].text, lines) == ("Hello", [])


@before_model
def shout_in_a_copy(request):
    return Replace(request.replace(stream=lambda text: request.stream(text.upper())))


@before_model
def shout_in_place(request):
    stream = request.stream
    request.stream = lambda text: stream(text.upper())


@pytest.mark.parametrize("shout", [shout_in_a_copy, shout_in_place])
def test_a_hook_that_rewrites_the_stream_raises_no_false_alarm(shout):
    interrupted = WEATHER.with_faults(Fault("interrupt", "during model 2, wait 2"))
    run = simulate(interrupted, hooks=[shout, before_model(lambda request: None)]).check()
    assert run.messages[-1].text == "IT IS "
