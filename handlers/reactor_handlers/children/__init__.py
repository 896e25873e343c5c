"""An agent inside another run: as another agent's tool, or as a state's `execute`."""

from reactor_handlers.children.approvals import Approvals
from reactor_handlers.children.executes import as_execute
from reactor_handlers.children.tools import as_tool

__all__ = ["Approvals", "as_execute", "as_tool"]
