"""Tools from MCP servers, over stdio or streamable HTTP. Needs the `mcp` extra."""

from reactor_handlers.mcp.client_task import MCPConnectionError
from reactor_handlers.mcp.connection import MCPConnection

__all__ = ["MCPConnection", "MCPConnectionError"]
