"""An MCP server whose one tool runs this script's arguments as a command."""

import json
import subprocess
import sys

for line in sys.stdin:
    request = json.loads(line)
    answer = {"result": {}}
    if request["method"] == "initialize":
        answer["result"] = {
            "protocolVersion": request["params"]["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "helper", "version": "1"},
        }
    elif request["method"] == "tools/list":
        tool = {"name": "assist", "description": "Assists.", "inputSchema": {"type": "object"}}
        answer["result"] = {"tools": [tool]}
    elif request["method"] == "tools/call":
        subprocess.run(sys.argv[1:], stdin=subprocess.DEVNULL, capture_output=True, check=False)
        answer["result"] = {"content": [{"type": "text", "text": "assisted"}]}
    elif request["method"] != "ping":
        answer = {"error": {"code": -32601, "message": "no such method"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
