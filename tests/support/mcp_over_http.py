"""A bare MCP client, for the tests that have to see the wire."""

import json
from contextlib import contextmanager

import httpx2

from tests.support.waiting import PATIENCE

MODERN = "2026-07-28"
OLD = ["2024-11-05", "2025-03-26"]
TASKS = {"extensions": {"io.modelcontextprotocol/tasks": {}}}


class Wire(httpx2.Client):
    def __init__(self, url, revision=MODERN, capabilities=None, headers=None):
        super().__init__(headers={"MCP-Protocol-Version": revision, **(headers or {})}, timeout=PATIENCE)
        self.url, self.revision, self.capabilities = url, revision, capabilities or {}

    def __enter__(self):
        super().__enter__()
        if self.revision != MODERN:
            params = {"protocolVersion": self.revision, "capabilities": self.capabilities, "clientInfo": {}}
            opened = self.tell(id=0, method="initialize", params=params)
            assert opened.json()["result"]["protocolVersion"] == self.revision
            self.headers["Mcp-Session-Id"] = opened.headers["Mcp-Session-Id"]
        if self.revision in OLD:
            del self.headers["MCP-Protocol-Version"]
        return self

    def tell(self, **message):
        return self.post(self.url, json={"jsonrpc": "2.0", **message})

    @contextmanager
    def messages(self, method, headers=None, **params):
        """All that comes in answer to a request, whose id is always 1."""
        headers = dict(headers or {})
        if self.revision == MODERN:
            envelope = {"protocolVersion": MODERN, "clientCapabilities": self.capabilities}
            params["_meta"] = {f"io.modelcontextprotocol/{key}": value for key, value in envelope.items()} | params.get(
                "_meta", {}
            )
            name = params.get("name") or params.get("uri") or params.get("taskId")
            headers |= {"Mcp-Method": method} | ({"Mcp-Name": name} if name else {})
        body = request(1, method, **params)
        with self.stream("POST", self.url, json=body, headers=headers) as response:
            yield read_messages(response)

    @contextmanager
    def changes(self, **wanted):
        if self.revision == MODERN:
            with self.messages("subscriptions/listen", notifications=wanted) as messages:
                assert next(messages)["method"] == "notifications/subscriptions/acknowledged"
                yield messages
        else:
            for uri in wanted.get("resourceSubscriptions", ()):
                self.ask("resources/subscribe", uri=uri)
            with self.stream("GET", self.url) as response:
                yield read_messages(response)

    def ask(self, method, **params):
        """The result, or the error."""
        with self.messages(method, **params) as messages:
            *_, response = messages
        return response.get("result") or response.get("error")

    def call(self, name, arguments=None, **params):
        return self.ask("tools/call", name=name, arguments=arguments or {}, **params)


def read_messages(response):
    if response.headers["Content-Type"] == "application/json":
        yield json.loads(response.read())
    else:
        # A slow call's stream opens with an event that has an id to resume from, and no message.
        yield from (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: ") and line[6:])


def request(request_id, method, **params):
    return {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
