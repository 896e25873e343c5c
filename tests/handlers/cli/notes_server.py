"""An MCP server with one tool that only reads, and one that does not."""

from mcp.server import MCPServer
from mcp.types import ToolAnnotations

app, notes = MCPServer("notes", log_level="WARNING"), []


@app.tool(annotations=ToolAnnotations(read_only_hint=True))
def read_notes() -> str:
    return "\n".join(notes)


@app.tool()
def write_note(text: str) -> str:
    notes.append(text)
    return "written"


if __name__ == "__main__":
    app.run()
