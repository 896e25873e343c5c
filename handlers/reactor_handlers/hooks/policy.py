"""Allows, asks about or denies each tool call, by rules."""

from collections.abc import Iterable
from typing import Any, Literal

from reactor import (
    Ask,
    BuildError,
    Deny,
    Hook,
    ModelRequest,
    RunContext,
    ToolCall,
    before_model,
    before_tool,
    did_you_mean,
)
from reactor_handlers.hooks.rules import Rule, covers

Rules = Iterable[Rule | str] | Rule | str
_DEFAULTS = ("allow", "ask", "deny")


def permissions(
    *, allow: Rules = (), ask: Rules = (), deny: Rules = (), default: Literal["allow", "ask", "deny"] = "ask"
) -> list[Hook]:
    """Decide on every tool call. Deny rules win over ask rules, and those over allow rules.

    Put it after any hook that replaces a call's arguments, so that it judges what will run.

    Args:
        allow: Calls that run at once. Each rule is a `Rule`, or just a tool's name.
        ask: Calls that wait for approval.
        deny: Calls that never run.
        default: What happens to a call that no rule covers.
    """
    if default not in _DEFAULTS:
        raise BuildError(f"permissions: default is allow, ask or deny, not {default!r}")
    allowed, asked, denied = _rules(allow), _rules(ask), _rules(deny)
    named = [rule for rule in (*allowed, *asked, *denied) if set("*?[").isdisjoint(rule.tool)]

    def permissions(call: ToolCall) -> Deny | Ask | None:
        if rule := next((rule for rule in denied if covers(rule, call, surely=False)), None):
            return Deny(f"This call is not permitted, by the rule {rule}.")
        if rule := next((rule for rule in asked if covers(rule, call, surely=False)), None):
            return Ask(f"the rule {rule} asks for approval")
        if default == "allow" or any(covers(rule, call, surely=True) for rule in allowed):
            return None
        return Ask("no rule allows it") if default == "ask" else Deny("No rule permits this call.")

    # A misspelt deny rule would permit what it was written to forbid. These two hooks refuse one.
    def permission_rules(_: ToolCall) -> None:
        """Its filter has the agent check the tools' names."""

    def permission_arguments(request: ModelRequest, ctx: RunContext) -> None:
        if ctx.step == 1:
            schemas = {tool.name: tool.parameters for tool in request.tools}
            for rule in named:
                _check_arguments(rule, schemas.get(rule.tool, {}))

    hooks = [before_tool(permissions)]
    if named:
        hooks.append(before_tool(permission_rules, *(rule.tool for rule in named)))
    if any(rule.arguments for rule in named):
        hooks.append(before_model(permission_arguments))
    return hooks


def _rules(given: Rules) -> list[Rule]:
    several = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [each if isinstance(each, Rule) else Rule(each) for each in several]


def _check_arguments(rule: Rule, schema: dict[str, Any]) -> None:
    known = schema.get("properties", {})
    takes_any = not known and schema.get("additionalProperties") is not False
    for name in rule.arguments:
        if not takes_any and name not in known:
            raise BuildError(f"rule {rule}: the tool has no argument {name!r}{did_you_mean(name, known)}")
