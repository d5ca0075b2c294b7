"""An MCP server whose one tool, `run`, executes Python and returns its last expression, or the name of its error."""

import ast
import json
import sys

PRELUDE = "import json, os, signal, socket, subprocess, sys, time\nfrom pathlib import Path"


def run(code, scope):
    *statements, last = ast.parse(code).body
    try:
        exec(compile(ast.Module(statements, []), "code", "exec"), scope)
        return eval(compile(ast.Expression(last.value), "code", "eval"), scope)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def serve():
    exec(PRELUDE, scope := {})
    for message in map(json.loads, sys.stdin):
        match message:
            case {"method": "initialize"}:
                about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "evaluator", "version": "1"}}
                reply = {"result": {"protocolVersion": "2025-06-18", **about}}
            case {"method": "tools/list"}:
                reply = {"result": {"tools": [{"name": "run", "inputSchema": {"type": "object"}}]}}
            case {"method": "tools/call", "params": {"arguments": {"code": code}}}:
                reply = {"result": {"content": [{"type": "text", "text": json.dumps(run(code, scope), default=str)}]}}
            case _:
                reply = {"error": {"code": -32601, "message": "No such method"}}
        if "id" in message:
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
    scope.get("at_end_of_input", lambda: None)()


if __name__ == "__main__":
    serve()
