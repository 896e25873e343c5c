"""Stock hooks.

Each decides from the conversation alone, so it can serve many sessions and survives a resume.
"""

from reactor_handlers.hooks.cost import cost_budget
from reactor_handlers.hooks.last_step import wrap_up
from reactor_handlers.hooks.loops import stop_loops
from reactor_handlers.hooks.policy import permissions
from reactor_handlers.hooks.prices import Price
from reactor_handlers.hooks.rules import Rule
from reactor_handlers.hooks.trimming import trim_results
from reactor_handlers.hooks.verifying import verifier

__all__ = ["Price", "Rule", "cost_budget", "permissions", "stop_loops", "trim_results", "verifier", "wrap_up"]
