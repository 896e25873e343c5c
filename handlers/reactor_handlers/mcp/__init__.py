"""Tools from MCP servers, over stdio or streamable HTTP. Needs the `mcp` extra."""

from reactor_handlers.mcp.connection import MCPConnection
from reactor_handlers.mcp.link import MCPConnectionError

__all__ = ["MCPConnection", "MCPConnectionError"]
