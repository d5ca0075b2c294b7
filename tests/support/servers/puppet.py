"""An MCP server that misbehaves on request. Its one argument is its script, as JSON, which OWN_SCRIPT amends.

It appends every message that it gets to journal.jsonl in its working folder, before it acts on it.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

MODERN = "2026-07-28"
ANYTHING = {"type": "object"}
TOOLS = [
    {"name": "echo", "description": "Says its arguments back", "inputSchema": ANYTHING},
    {"name": "wait", "inputSchema": ANYTHING},
    {"name": "wait_safely", "inputSchema": ANYTHING, "annotations": {"readOnlyHint": True}},
    {"name": "crash", "inputSchema": ANYTHING},
    {"name": "crash_safely", "inputSchema": ANYTHING, "annotations": {"idempotentHint": True}},
    {"name": "act", "inputSchema": ANYTHING},
    {
        "name": "typed",
        "inputSchema": {
            "type": "object",
            "properties": {
                "count": {"type": "integer", "minimum": 1},
                "label": {"type": "string"},
                "loud": {"type": "boolean"},
                "tags": {"type": "array", "items": {"type": "string"}},
                "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            },
            "required": ["count"],
        },
    },
]

ROW = '{"id":1,"tags":["a"],"ok":true}'
PING = '{"jsonrpc":"2.0","id":"flood","method":"ping"}'
# Orders for `flood`: a line to repeat, and where to write it. Each `#` becomes the line's number.
FLOODS = {
    "yes": {"line": "y"},
    "stderr": {"line": "y", "stderr": True},
    "blank lines": {"line": ""},
    "nearly JSON": {"line": '{"jsonrpc":"2.0","id":NaN,"result":{"content":[}}'},
    "notifications": {"line": '{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}'},
    "updates": {"line": '{"jsonrpc":"2.0","method":"notifications/resources/updated","params":{"uri":"a:#"}}'},
    "logs": {"line": '{"jsonrpc":"2.0","method":"notifications/message","params":{"level":"info","data":"y"}}'},
    "requests": {"line": PING},
}
LONGEST_FLOOD_SECONDS = 60


def text(value):
    return {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}]}


class Puppet:
    def __init__(self, script, write, folder=Path()):
        self.script = script
        self.write = write
        self.revision = script.get("revision", "2025-11-25")
        self.tools = ([] if script.get("withoutOwnTools") else TOOLS) + script.get("tools", [])
        if "toolsIn" in script and (more := folder / script["toolsIn"]).exists():
            self.tools += json.loads(more.read_text())
        self.subscription = None
        self.is_deaf = False
        self.answers = {}
        self.folder = folder

    def note(self, entry):
        with (self.folder / "journal.jsonl").open("ab", buffering=0) as journal:
            journal.write(json.dumps({**entry, "pid": os.getpid(), "time": time.time()}).encode() + b"\n")

    def send(self, **message):
        self.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def receive(self, message):
        if message.get("id") == "flood":  # too many for the journal
            return
        self.note(message)
        if "method" not in message:
            self.answers[message["id"]] = message
        if "id" not in message or "method" not in message or self.is_deaf:
            return
        if (
            message["method"] == "tools/call"
            and not self.script.get("oneThread")
            and message["params"]["name"] != "echo"
        ):
            threading.Thread(target=self.answer, args=[message], daemon=True).start()
        else:
            self.answer(message)

    def answer(self, message):
        request_id, params = message["id"], message.get("params", {})
        capabilities = {"tools": {"listChanged": True}}
        if library := self.script.get("library"):
            capabilities |= {"resources": {"subscribe": True}, "prompts": {"listChanged": True}, "completions": {}}
        match message["method"], self.revision == MODERN:
            case "server/discover", True:
                result = {"supportedVersions": [MODERN], "capabilities": capabilities}
            case "server/discover", False if self.script.get("onDiscover") == "exit":
                os._exit(1)
            case "server/discover", False if self.script.get("onDiscover") == "ignore":
                return
            case "initialize", False:
                result = {"protocolVersion": self.revision, "capabilities": capabilities, "serverInfo": {"name": "p"}}
            case "resources/list", _:
                result = {"resources": [{"name": "notes", "uri": f"{library}://notes"}]}
            case "resources/templates/list", _:
                result = {"resourceTemplates": [{"name": "page", "uriTemplate": f"{library}://pages/{{number}}"}]}
            case "resources/read", _:
                result = {"contents": [{"uri": params["uri"], "text": f"from {library}"}]}
                result |= {"cacheScope": "public", "ttlMs": 60_000} if params["uri"].endswith("cached") else {}
            case "prompts/list", _:
                result = {"prompts": [{"name": "greet.me"}]}
            case "prompts/get", _:
                result = {"messages": [{"role": "user", "content": text(f"{library} {params['name']}")["content"][0]}]}
            case "completion/complete", _:
                result = {"completion": {"values": [f"{library} {params['argument']['value']}"]}}
            case "tools/call", True if "question" in params["arguments"]:
                asked = {"inputRequests": {"it": params["arguments"]["question"]}, "requestState": "opaque"}
                is_answered = params.get("requestState") == "opaque"
                result = (
                    text(params["inputResponses"]["it"]) if is_answered else {"resultType": "input_required", **asked}
                )
            case "ping" | "resources/subscribe" | "resources/unsubscribe", False:
                result = {}
            case "subscriptions/listen", True:
                self.subscription = request_id
                self.notify("notifications/subscriptions/acknowledged")
                return
            case "tools/list", _:
                result = self.page(params.get("cursor"))
            case "tools/call", _:
                result = self.call(request_id, params["name"], params["arguments"], params.get("_meta", {}))
            case _:
                self.send(id=request_id, error={"code": -32601, "message": "Method not found"})
                return
        if result is not None:
            self.send(id=request_id, result=({"resultType": "complete"} if self.revision == MODERN else {}) | result)

    def notify(self, method, **params):
        if self.revision == MODERN:
            if self.subscription is None:
                return
            params["_meta"] = {"io.modelcontextprotocol/subscriptionId": self.subscription}
        self.send(method=method, params=params)

    def page(self, cursor):
        time.sleep(self.script.get("listSeconds", 0))
        if self.script.get("endlessList"):
            return {"tools": [], "nextCursor": "again"}
        if self.script.get("paged"):  # an empty cursor is a cursor
            return {"tools": self.tools[:2], "nextCursor": ""} if cursor is None else {"tools": self.tools[2:]}
        return {"tools": self.tools}

    def call(self, request_id, name, arguments, meta):
        if name.startswith("wait"):
            while not (self.folder / f"release-{arguments['tag']}").exists():
                time.sleep(0.02)
            return text(f"released {arguments['tag']}")
        if name.startswith("crash"):
            os._exit(7)
        if name == "act":
            return self.act(request_id, arguments, meta)
        return text(arguments) | {"structuredContent": {"name": name, "arguments": arguments}}

    def flood(self, tag, line, stderr=False, pause=0):
        """Repeats a line until the tag is released: as fast as it is read, or with a pause after each."""
        count = 1 if pause else 20_000 if "#" in line else 65_536 // (len(line) + 1)
        lines = "".join(line.replace("#", str(number)) + "\n" for number in range(count)).encode()
        ends_at = time.monotonic() + LONGEST_FLOOD_SECONDS
        while time.monotonic() < ends_at and not (self.folder / f"release-{tag}").exists():
            os.write(2, lines) if stderr else self.write(lines)
            time.sleep(pause)

    def act(self, request_id, orders, meta):
        time.sleep(orders.get("sleep", 0))
        os.write(2, orders.get("stderr", "").encode() * orders.get("times", 1))
        if "stdout" in orders:
            self.write(orders["stdout"].encode())
        for step in range(orders.get("progress", 0)):
            params = {
                "progressToken": meta["progressToken"],
                "progress": step + orders.get("from", 1),
                "total": orders["progress"],
            }
            self.send(method="notifications/progress", params=params)
        for level in orders.get("log", []):
            self.send(method="notifications/message", params={"level": level, "data": {"said": level}})
        for method, params in orders.get("notify", {}).items():
            self.notify(method, **params)
        while "then" in orders and not (self.folder / f"release-{orders['then']}").exists():
            time.sleep(0.02)
        if "flood" in orders:
            self.note({"method": "flooding", "tag": orders["tag"]})
            self.flood(orders["tag"], **orders["flood"])
        if "question" in orders:
            self.send(id=f"for {request_id}", **orders["question"])
            while not (answer := self.answers.get(f"for {request_id}")):
                if "withdraw" in orders and (self.folder / f"release-{orders['withdraw']}").exists():
                    self.notify("notifications/cancelled", requestId=f"for {request_id}")
                    return None
                time.sleep(0.02)
            return text(answer.get("result", answer.get("error")))
        if "askRows" in orders:
            self.send(id="rows", method="ping", params={"rows": [[]] * orders["askRows"]})
        if "ask" in orders:
            self.send(id="question", method=orders["ask"], params={})
        if "tools" in orders:
            self.tools = TOOLS + orders["tools"]
        self.script |= orders.get("script", {})
        for _ in range(orders.get("announce", 0)):
            self.notify("notifications/tools/list_changed")
        self.is_deaf = orders.get("deaf", False)
        if "errorRows" in orders:
            return self.send(id=request_id, error={"code": 7, "message": "rows", "data": [[]] * orders["errorRows"]})
        if "error" in orders:
            return self.send(id=request_id, error={"code": -32000, "message": orders["error"]})
        if "size" in orders:
            orders["raw"] = json.dumps(text("x" * orders["size"]))
        if "rows" in orders:
            rows = ",".join([ROW] * orders["rows"])
            orders["raw"] = '{"content":[],"structuredContent":{"rows":[' + rows + "]}}"
        if "raw" not in orders:
            return text({"pid": os.getpid(), "cwd": str(Path.cwd()), "env": dict(os.environ)})
        envelope = '{"result":%s,"jsonrpc":"2.0","id":%s}\n' if orders.get("idLast") else None
        line = (
            envelope % (orders["raw"], request_id)
            if envelope
            else f'{{"jsonrpc":"2.0","id":{request_id},"result":{orders["raw"]}}}\n'
        )
        data = line.encode()
        if orders.get("lastWords"):
            self.write(f"{FLOODS['logs']['line']}\n".encode() * orders["lastWords"] + data)
            os._exit(0)
        if orders.get("split"):
            middle = data.index(orders["split"].encode()) + 1
            self.write(data[:middle])
            time.sleep(0.1)
            data = data[middle:]
        return self.write(data)


def serve_stdio(script):
    lock = threading.Lock()

    def write(data):
        with lock:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()

    puppet = Puppet(script, write)
    puppet.note({"method": "start"})
    print(script.get("stderr", ""), file=sys.stderr, flush=True)
    if Path(script.get("failWhile", "/nonexistent")).exists() or script.get("exit"):
        sys.exit(3)
    if script.get("stubborn"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sleeper = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]
        children = [subprocess.Popen(sleeper, env={}), subprocess.Popen(sleeper, start_new_session=True)]
        puppet.note({"method": "children", "pids": [child.pid for child in children]})
    time.sleep(script.get("startSeconds", 0))
    write(script.get("banner", "").encode())
    while line := sys.stdin.buffer.readline(script.get("longestLine", -1)):
        if not line.endswith(b"\n"):
            sys.exit("The line is too long")
        puppet.receive(json.loads(line))
    time.sleep(600 if script.get("stubborn") else 0)


if __name__ == "__main__":
    serve_stdio(json.loads(sys.argv[1]) | json.loads(os.environ.get("OWN_SCRIPT", "{}")))
