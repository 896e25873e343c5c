import subprocess
import sys

import pytest

from reactor import BuildError, Machine, ReactorWarning


def test_build_reports_every_mistake_at_once():
    async def slow_guard(t): ...

    builder = (
        Machine.builder()
        .state("new")
        .state("paying", timeout=3)
        .state("paid", final=True, on_enter=lambda: 0)
        .on("new", "pay", "payng")
        .on("new", "pay", "paid", guard=slow_guard)
        .on("paid", "undo", "new")
    )
    with pytest.raises(BuildError) as caught:
        builder.build()
    wanted = [
        "no initial state",
        "no row takes 'timeout'",
        "must take one argument",
        "did you mean 'paying'?",
    ]
    wanted += ["is hidden by the earlier row", "is async", "leaves a final state"]
    assert len(caught.value.mistakes) == len(wanted)
    for words, mistake in zip(wanted, caught.value.mistakes, strict=True):
        assert words in mistake


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda b: b.state("a"), "defined 2 times"),
        (lambda b: b.state("x", parent="y").state("y", parent="x"), "its own ancestor"),
        (lambda b: b.state("x", parent="aa"), "did you mean 'a'"),
        (lambda b: b.state("x", initial="a"), "not its child"),
        (lambda b: b.state("x", timeout=-1).on("x", "timeout"), "positive number"),
        (lambda b: b.state("x", timout=1), "did you mean 'timeout'"),
        (lambda b: b.on("a", 3), "non-empty strings, not 3"),
        (lambda b: b.event("goo", data=int), "did you mean 'go'"),
    ],
)
def test_a_mistake_is_named(spoil, words):
    with pytest.raises(BuildError, match=words):
        spoil(Machine.builder().initial("a").state("a").on("a", "go")).build()


def test_a_dict_of_the_wrong_shape_is_refused():
    with pytest.raises(BuildError, match=r"\(state, event\)"):
        Machine("a", {"a": {"go": "b"}})


def test_unreachable_states_and_dead_ends_are_warnings():
    with pytest.warns(ReactorWarning) as warned:
        machine = Machine.builder().initial("a").state("a").state("b").state("c").on("a", "go", "b").build()
    assert machine.warnings == ("state 'b' is a dead end", "state 'c' is unreachable")
    assert len(warned) == 2


def mypy_says(folder, program):
    pytest.importorskip("mypy")
    (folder / "user.py").write_text(program, encoding="utf-8")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "user.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


@pytest.mark.exhaustive
def test_a_machine_or_agent_needs_no_annotation_under_mypy(tmp_path):
    said = mypy_says(
        tmp_path,
        "from reactor import Agent, Machine\n"
        "from reactor.testing import ScriptedModel\n"
        "door = Machine(initial='shut', transitions={('shut', 'open'): 'ajar'})\n"
        "agent = Agent(ScriptedModel())\n",
    )
    assert said.startswith("Success"), said


@pytest.mark.exhaustive
def test_replies_take_lists_and_updates_narrow_by_kind_under_mypy(tmp_path):
    said = mypy_says(
        tmp_path,
        "from reactor import Reply, Session, ToolCall\n"
        "reply = Reply(tool_calls=[ToolCall(name='add')])\n"
        "async def show(session: Session) -> None:\n"
        "    async for update in session.updates():\n"
        "        if update.kind == 'text':\n"
        "            print(update.text)\n"
        "        elif update.kind == 'message' and update.message.role == 'tool':\n"
        "            print(update.message.name)\n",
    )
    assert said.startswith("Success"), said


@pytest.mark.exhaustive
def test_the_contexts_type_flows_to_callbacks_under_mypy(tmp_path):
    said = mypy_says(
        tmp_path,
        "from reactor import Machine, Reactor\n"
        "m = Machine.builder(context=int).on('a', 'go', guard=lambda t: t.context.upper()).build()\n"
        "reveal_type(Reactor(m, context=1).context)\n",
    )
    assert '"int" has no attribute "upper"' in said
    assert 'Revealed type is "int"' in said.replace("builtins.", "")
