"""A server with no SDK, as of 2024: a handshake, one tool to a page, and a banner where it should not be."""

import json
import sys

print("Starting up...", flush=True)
for line in sys.stdin:
    request = json.loads(line)
    method, page = request["method"], int(request.get("params", {}).get("cursor", 0))
    if method == "initialize":
        about = {"name": "old", "version": "1"}
        answer = {
            "result": {"protocolVersion": "2024-11-05", "capabilities": {"tools": {}}, "serverInfo": about}
        }
    elif method == "tools/list":
        more = {} if page else {"nextCursor": "1"}
        answer = {"result": {"tools": [{"name": f"t{page}", "inputSchema": {"type": "object"}}], **more}}
    else:
        answer = {"error": {"code": -32601, "message": f"no {method} here"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
