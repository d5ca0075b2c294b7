"""An MCP server that wants a login. It and its issuer run on the test's threads.

with protected_server() as server:
    fleet.configure({"wiki": server.entry(oauth={"login": "user"})})
    callback_url = sign_in(authorization_url, "ann")
"""

import json
import secrets
import threading
from contextlib import contextmanager

from tests.support.servers.oauth_issuer import Crowded, KeepAliveHandler, OAuthIssuer
from tests.support.servers.remote import serving
from tests.support.servers.stateless import LEGACY, MODERN, error, tools
from tests.support.waiting import until

METADATA_PATH = "/.well-known/oauth-protected-resource/mcp"


class ProtectedServer(Crowded):
    """Tests change the attributes while it runs. On a 2025 revision, a session belongs to the account that opened it.

    `whoami` answers with the account. So does `write`, which needs the scope `write`, and `wait`, after `released` is
    set. `token` answers with the access token, as an error.
    """

    def __init__(self, issuer, revision=LEGACY):
        super().__init__(ProtectedHandler)
        self.issuer, self.revision = issuer, revision
        self.mcp_url = self.resource = f"{self.url}/mcp"
        self.has_metadata = self.names_metadata = True  # the latter in its 401
        self.public_methods = set()  # those that need no token
        self.refusals = {}  # by account: the HTTP status, such as 401 or 429, for all of its requests
        self.refused_methods = set()  # those that get a 401 whatever the token. `GET` is the stream of events
        self.refused = []  # the method of each request that did
        self.late_calls = 0  # how many of the next calls it reads only once their token has expired
        self.retry_after = 1  # with a 429
        self.tools = tools("whoami", "write", "wait", "token")
        self.released = threading.Event()
        self.calls = []  # the account, the tool and the arguments of each call that ran
        self.handshakes = []  # the account of each
        self.sessions = {}

    def entry(self, **settings):
        """Its entry for a config."""
        return {"url": self.mcp_url, "reconnect": {"initialDelayMs": 20, "maxDelayMs": 200}} | settings

    def answer(self, method, params, account, token):
        about = {"capabilities": {"tools": {}}}
        match method, self.revision == MODERN:
            case "server/discover", True:
                self.handshakes.append(account)
                return {"result": about | {"supportedVersions": [MODERN]}}
            case "initialize", False:
                self.handshakes.append(account)
                return {"result": about | {"protocolVersion": self.revision}}
            case "ping", False:
                return {"result": {}}
            case "tools/list", _:
                return {"result": {"tools": self.tools}}
            case "tools/call", _:
                self.calls.append((account, params["name"], params.get("arguments")))
                if params["name"] == "wait":
                    self.released.wait()
                if params["name"] == "token":
                    return error(-32000, f"The token is {token}.")
                return {"result": {"content": [{"type": "text", "text": account or "nobody"}]}}
        return error(-32601, "Method not found")


class ProtectedHandler(KeepAliveHandler):
    def do_GET(self):
        server = self.server
        if self.path == METADATA_PATH and server.has_metadata:
            metadata = {"resource": server.resource, "authorization_servers": [server.issuer.url]}
            self.reply_json(metadata | {"scopes_supported": ["read"]})
        elif self.path == "/mcp" and "GET" in server.refused_methods:
            server.refused.append("GET")
            self.refuse(401)
        else:
            self.reply(405 if self.path == "/mcp" else 404)

    def do_DELETE(self):
        self.server.sessions.pop(self.headers.get("Mcp-Session-Id"), None)
        self.reply(200)

    def do_POST(self):
        server, body = self.server, self.read_body()
        if self.path != "/mcp":
            return self.reply(404)
        message = json.loads(body)
        method, params = message.get("method"), message.get("params", {})
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if method == "tools/call" and server.late_calls:
            server.late_calls -= 1
            until(lambda: not server.issuer.grant_of(token))
        grant = server.issuer.grant_of(token)
        account = grant.account if grant and grant.resource == server.resource else None
        if not account and (token or method not in server.public_methods):
            return self.refuse(401)
        if method in server.refused_methods:
            server.refused.append(method)
            return self.refuse(401)
        if status := server.refusals.get(account):
            return self.refuse(status)
        if params.get("name") == "write" and "write" not in grant.scopes:
            return self.refuse(403, 'error="insufficient_scope"', 'scope="write"')
        session = self.headers.get("Mcp-Session-Id")
        if server.revision != MODERN:
            if method == "initialize":
                server.sessions[session := secrets.token_hex(8)] = account
            if server.sessions.get(session, "") != account:
                return self.reply(404 if session else 400)
        if "id" not in message or not method:
            return self.reply(202)
        response = server.answer(method, params, account, token) | {"jsonrpc": "2.0", "id": message["id"]}
        return self.reply_json(response, headers={"Mcp-Session-Id": session} if session else {})

    def refuse(self, status, *params):
        if self.server.has_metadata and self.server.names_metadata:
            params += (f'resource_metadata="{self.server.url}{METADATA_PATH}"',)
        challenge = {"WWW-Authenticate": f"Bearer {', '.join(params)}".strip()}
        self.reply(status, headers={"Retry-After": self.server.retry_after} if status == 429 else challenge)


@contextmanager
def protected_server(revision=LEGACY):
    """Yields a running server, whose issuer is its `issuer`."""
    with serving(OAuthIssuer()) as issuer, serving(ProtectedServer(issuer, revision)) as server:
        try:
            yield server
        finally:
            server.released.set()
