"""An agent as another agent's tool."""

import dataclasses
from typing import Any

from msgspec.structs import replace

from reactor import Agent, Approval, Deny, RunContext, Tool, ToolError, tool
from reactor_handlers.children.running import checked_child, run_child


def as_tool(
    agent: Agent[Any],
    description: str,
    *,
    name: str | None = None,
    timeout: float | None = None,
    parallel: bool = True,
) -> Tool:
    """A tool that gives `agent` a task, in a conversation of its own, and returns its answer.

    The child shares the parent's `deps`. Its tokens count as the parent's, its approvals are listed in the
    parent's session, and it stops when the call is cancelled. After a crash it goes on from its own journal.

    Args:
        agent: The child.
        description: Tells the parent's model what the child is good for.
        name: The tool's name. By default the agent's.
        timeout: Seconds for one task, in place of the parent's `tool_timeout`.
        parallel: If false, it runs alone, in call order.
    """
    # The child's approvals wait in the parent's session, so only the parent's timeout applies to them.
    limits = dataclasses.replace(checked_child(agent).limits, approval_timeout=None)
    child = agent.replace(limits=limits)

    async def delegate(task: str, ctx: RunContext) -> Any:
        """Hand over a task.

        Args:
            task: The whole task, with all that is needed for it. Nothing else of this conversation is seen.
        """

        async def ask_parent(approval: Approval) -> Deny | bool:
            # Two grandchildren's calls may share an id. Their approvals' ids, which hold their paths, do not.
            denial = await ctx.ask(replace(approval.call, id=approval.id), approval.reason)
            if denial:
                return denial
            return True

        result = await run_child(child, task, ctx, deps=ctx.deps, approver=ask_parent)
        if result.outcome != "done":
            last_words = f"\nIts last words were: {result.text}" if result.text else ""
            raise ToolError(f"{child.name} did not finish ({result.outcome}: {result.error}).{last_words}")
        return result.output

    return tool(
        delegate,
        name=name or agent.name,
        description=description,
        timeout=timeout,
        idempotent=True,
        parallel=parallel,
    )
