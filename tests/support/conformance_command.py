"""The client that the conformance suite runs. It hands its scenario to the test at PORT, and ends when that hangs up.

python conformance_command.py PORT URL
"""

import json
import os
import socket
import sys

port, url = sys.argv[1:]
scenario = {
    "name": os.environ["MCP_CONFORMANCE_SCENARIO"],
    "url": url,
    "context": json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}")),
}
with socket.create_connection(("127.0.0.1", int(port))) as test:
    test.sendall(json.dumps(scenario).encode() + b"\n")
    test.recv(1)
