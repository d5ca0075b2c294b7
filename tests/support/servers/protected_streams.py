"""A protected server's tools over legacy SSE, and over a WebSocket."""

import json
import queue
import secrets

from websockets.sync.server import serve

from tests.support.servers.protected import METADATA_PATH, ProtectedHandler


def account_of(server, headers):
    grant = server.issuer.grant_of(headers.get("Authorization", "").removeprefix("Bearer "))
    return grant and grant.account


def reply_to(server, text, account):
    message = json.loads(text)
    if "id" not in message:
        return None
    response = server.answer(message["method"], message.get("params", {}), account, None)
    return json.dumps(response | {"jsonrpc": "2.0", "id": message["id"]})


class ProtectedSseHandler(ProtectedHandler):
    """Use it as a protected server's `RequestHandlerClass`."""

    def do_GET(self):
        if self.path != "/mcp":
            return super().do_GET()
        if not account_of(self.server, self.headers):
            return self.refuse(401)
        events = self.server.sessions[endpoint := f"/messages/{secrets.token_hex(8)}"] = queue.Queue()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"event: endpoint\ndata: {endpoint}\n\n".encode())
        while True:
            self.wfile.write(f"data: {events.get()}\n\n".encode())

    def do_POST(self):
        body = self.read_body()
        if not (account := account_of(self.server, self.headers)):
            return self.refuse(401)
        if self.path not in self.server.sessions:
            return self.reply(405)
        if reply := reply_to(self.server, body, account):
            self.server.sessions[self.path].put(reply)
        return self.reply(202)


def protected_websocket(server):
    """It has a port of its own, and hangs up on a POST. Its metadata names the protected server as the resource."""

    def check(connection, request):
        if request.path == METADATA_PATH:
            metadata = {"resource": server.resource, "authorization_servers": [server.issuer.url]}
            return connection.respond(200, json.dumps(metadata))
        connection.account = account_of(server, request.headers)
        return None if connection.account else connection.respond(401, "")

    def handle(connection):
        for frame in connection:
            if reply := reply_to(server, frame, connection.account):
                connection.send(reply)

    return serve(handle, "127.0.0.1", 0, subprotocols=["mcp"], process_request=check)
