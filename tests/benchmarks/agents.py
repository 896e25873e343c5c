"""One agent in Reactor, the floors and the peers, each in its lightest fair set-up."""

import asyncio
import os
import tempfile
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import anyio

os.environ.update(  # No tracing, banners or update checks; set before any peer is imported.
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    PYDANTIC_AI_NO_BANNER="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
    DO_NOT_TRACK="1",
)

Tool = Callable[[int, int], Awaitable[int]]
Turn = Callable[[], Awaitable[object]]


# Every model is stateless and O(1): it asks for add(last result, 1) until the result is n.
def floor_agent(add: Tool, n: int, *, spawn: bool) -> Turn:
    async def model(history: list[Any]) -> Any:
        return {"a": history[-1], "b": 1} if history[-1] < n else "done"

    async def bare() -> object:
        history: list[Any] = [0]
        while (reply := await model(history)) != "done":
            history += reply, await add(reply["a"], reply["b"])
        return reply

    async def child(done: asyncio.Future[Any], call: Callable[..., Any], *args: Any) -> None:
        with anyio.CancelScope():
            done.set_result(await call(*args))

    async def tasks() -> object:
        history: list[Any] = [0]
        loop = asyncio.get_running_loop()
        async with anyio.create_task_group() as group:

            def start(*call: Any) -> asyncio.Future[Any]:
                group.start_soon(child, done := loop.create_future(), *call)
                return done

            while (reply := await start(model, history)) != "done":
                history += reply, await start(add, reply["a"], reply["b"])
        return reply

    return tasks if spawn else bare


def langgraph_agent(add: Tool, n: int, *, save: bool) -> Turn:
    from langchain_core.messages import AIMessage
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import END, START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode

    async def model(state: MessagesState) -> dict[str, Any]:
        a = int(state["messages"][-1].content)
        call = {"name": "add", "args": {"a": a, "b": 1}, "id": f"c{a}"}
        return {"messages": [AIMessage("", tool_calls=[call]) if a < n else AIMessage("done")]}

    async def route(state: MessagesState) -> str:  # Async, as a sync router runs in a thread.
        return "tools" if state["messages"][-1].tool_calls else END

    builder = StateGraph(MessagesState).add_node("model", model).add_node("tools", ToolNode([add]))
    builder.add_edge(START, "model").add_edge("tools", "model").add_conditional_edges("model", route)
    graph = builder.compile(checkpointer=InMemorySaver() if save else None)

    async def turn() -> object:
        config = {"recursion_limit": 2 * n + 9, "configurable": {"thread_id": os.urandom(8).hex()}}
        return (await graph.ainvoke({"messages": [("user", "0")]}, config))["messages"][-1].content

    return turn


def pydantic_agent(add: Tool, n: int) -> Turn:
    from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, ToolCallPart, UsageLimits
    from pydantic_ai.models.function import FunctionModel

    async def model(messages: list[Any], _info: object) -> ModelResponse:
        a = int(messages[-1].parts[-1].content)
        part = ToolCallPart("add", {"a": a, "b": 1}, f"c{a}") if a < n else TextPart("done")
        # Without a usage, FunctionModel estimates one from the whole history on every call.
        return ModelResponse([part], usage=RequestUsage(input_tokens=1, output_tokens=1))

    agent = Agent(FunctionModel(model), name="bench", tools=[add])

    async def turn() -> object:
        return (await agent.run("0", usage_limits=UsageLimits(request_limit=None))).output

    return turn


def openai_agent(add: Tool, n: int) -> Turn:
    from agents import Agent, Model, ModelResponse, RunConfig, Runner, Usage, function_tool
    from openai.types import responses as r

    text = r.ResponseOutputText(type="output_text", text="done", annotations=[])
    answer = r.ResponseOutputMessage(
        id="m", type="message", role="assistant", status="completed", content=[text]
    )

    class Scripted(Model):
        async def get_response(self, *, input: Any, **_: Any) -> ModelResponse:
            a = int(input[-1].get("output", 0))
            call = r.ResponseFunctionToolCall(
                type="function_call", name="add", call_id=f"c{a}", arguments=f'{{"a":{a},"b":1}}'
            )
            return ModelResponse([call if a < n else answer], Usage(), None)

        def stream_response(self, *_: Any, **__: Any) -> Any:
            raise NotImplementedError

    agent = Agent("bench", model=Scripted(), tools=[function_tool(add)])
    config = RunConfig(tracing_disabled=True)

    async def turn() -> object:
        return (await Runner.run(agent, "0", max_turns=n + 9, run_config=config)).final_output

    return turn


def burr_agent(add: Tool, n: int) -> Turn:
    from burr.core import ApplicationBuilder, GraphBuilder, State, action, default, when

    @action(reads=["history"], writes=["history", "done"])
    async def model(state: State) -> State:
        a = state["history"][-1]
        return state.append(history={"a": a, "b": 1} if a < n else "done").update(done=a >= n)

    @action(reads=["history"], writes=["history"])
    async def tool(state: State) -> State:
        return state.append(history=await add(**state["history"][-1]))

    @action(reads=[], writes=[])
    async def end(state: State) -> State:
        return state

    edges = ("model", "end", when(done=True)), ("model", "tool", default), ("tool", "model")
    graph = GraphBuilder().with_actions(model, tool, end).with_transitions(*edges).build()

    async def turn() -> object:
        app = ApplicationBuilder().with_graph(graph).with_state(history=[0]).with_entrypoint("model")
        *_, state = await app.build().arun(halt_after=["end"])
        return state["history"][-1]

    return turn


def reactor_agent(add: Tool, n: int, *, journal: bool) -> Turn:
    from reactor import Agent, Limits, ModelRequest, Reply, ToolCall

    async def model(request: ModelRequest) -> Reply:
        a = int(request.messages[-1].text)
        return Reply(tool_calls=[ToolCall(f"c{a}", "add", {"a": a, "b": 1})]) if a < n else Reply("done")

    agent = Agent(model, tools=[add], limits=Limits(max_steps=n + 9))
    folder = tempfile.TemporaryDirectory()

    async def turn() -> object:
        return (
            await agent.run("0", journal=Path(folder.name, os.urandom(8).hex()) if journal else None)
        ).text

    return turn


AGENTS: dict[str, Callable[[Tool, int], Turn]] = {
    "bare": partial(floor_agent, spawn=False),
    "tasks": partial(floor_agent, spawn=True),
    "reactor": partial(reactor_agent, journal=False),
    "reactor-journal": partial(reactor_agent, journal=True),
    "langgraph": partial(langgraph_agent, save=False),
    "langgraph-saver": partial(langgraph_agent, save=True),
    "pydantic-ai": pydantic_agent,
    "openai-agents": openai_agent,
    "burr": burr_agent,
}
