"""An OAuth issuer for logins, as strict as the hosted ones, and a stand-in for a person's browser."""

import base64
import hashlib
import json
import secrets
import threading
import time
from collections import Counter
from dataclasses import dataclass
from html import escape
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import httpx2
import jwt

from tests.support.servers.remote import Handler, Local


@dataclass
class Grant:
    """What one login allows. Its tokens all stop working when it is revoked."""

    account: str
    client_id: str
    scopes: list[str]
    resource: str | None
    refresh_token: str | None = None  # the only one that works
    is_revoked: bool = False


class Refused(Exception):
    """Its argument is an OAuth error code."""


class KeepAliveHandler(Handler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def read_body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def reply_json(self, body, status=200, headers=()):
        self.reply(status, json.dumps(body).encode(), headers)


class Crowded(Local):
    """A server that a thousand users may connect to at once."""

    request_queue_size = 2048

    def handle_error(self, request, client_address):
        """Workers are killed in mid-request on purpose."""


class OAuthIssuer(Crowded):
    """A refresh token works once, and a second use revokes its grant. Tests change the attributes while it runs."""

    def __init__(self):
        super().__init__(IssuerHandler)
        self.is_down = False  # answers 503 to everything
        self.registers = self.revokes = self.refreshes = True  # whether it offers each of these
        self.lifetime = 3600  # of the next access tokens, in seconds
        self.signs_in = None  # the account that every browser is signed in to. Without one, a page asks
        self.clients = {}  # by id
        self.after_rotating = lambda: None  # runs before the reply to a refresh is sent
        self.grants, self.authorizations = [], []  # the latter are the parameters that browsers came with
        self.counts = Counter()  # register, authorization_code, refresh_token, reuse and revoke
        self.issued = set()  # every code and token, none of which toolq may show
        self._codes, self._access, self._refresh = {}, {}, {}
        self._lock = threading.Lock()

    def add_client(self, client_id, secret=None, redirect_uris=None):
        """Registers a client beforehand, with any redirect URI by default. An https id is a metadata document."""
        self.clients[client_id] = {"client_secret": secret, "redirect_uris": redirect_uris}

    def add_client_with_keys(self, client_id, public_keys):
        """Registers a client that proves itself by `private_key_jwt`. It has each key under its `kid`."""
        self.clients[client_id] = {"client_secret": None, "redirect_uris": None, "keys": public_keys}

    def grant_of(self, access_token):
        """None unless the token is good."""
        grant, expires = self._access.get(access_token, (None, 0))
        return grant if grant and not grant.is_revoked and time.time() < expires else None

    def expire(self, account=None):
        """Ends an account's access tokens early, or everyone's, so that their next use needs a refresh."""
        with self._lock:
            self._access = {token: at for token, at in self._access.items() if account not in (None, at[0].account)}

    def revoke(self, account=None):
        """Withdraws an account's consent, or everyone's."""
        for grant in self.grants:
            grant.is_revoked |= account in (None, grant.account)

    def metadata(self):
        offered = {"authorization": True, "token": True, "registration": self.registers, "revocation": self.revokes}
        return {f"{name}_endpoint": f"{self.url}/{name}" for name, is_offered in offered.items() if is_offered} | {
            "issuer": self.url,
            "response_types_supported": ["code"],
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": ["none", "client_secret_basic", "client_secret_post"],
            "client_id_metadata_document_supported": True,
            "authorization_response_iss_parameter_supported": True,
        }

    def register(self, request):
        self.counts["register"] += 1
        secret = None if request.get("token_endpoint_auth_method") == "none" else self._new("client-secret")
        self.add_client(client_id := f"client-{secrets.token_hex(6)}", secret, request["redirect_uris"])
        return request | {"client_id": client_id} | ({"client_secret": secret} if secret else {})

    def authorize(self, query, account):
        """Returns where the browser goes next."""
        self.authorizations.append(query)
        if query.get("decline"):
            answer = {"error": "access_denied"}
        else:
            answer = {"code": self._new("code")}
            self._codes[answer["code"]] = (query, account)
        return f"{query['redirect_uri']}?{urlencode(answer | {'state': query['state'], 'iss': self.url})}"

    def check_authorization(self, query):
        if not (client := self.clients.get(query.get("client_id"))):
            raise Refused("invalid_client")
        is_registered = client["redirect_uris"] is None or query.get("redirect_uri") in client["redirect_uris"]
        if not is_registered or query.get("code_challenge_method") != "S256":
            raise Refused("invalid_request")

    def token(self, form):
        self.counts[form["grant_type"]] += 1
        is_refresh = form["grant_type"] == "refresh_token"
        with self._lock:
            grant = self._spend_refresh_token(form) if is_refresh else self._spend_code(form)
            tokens = {"access_token": self._new("access"), "token_type": "Bearer", "expires_in": self.lifetime}
            self._access[tokens["access_token"]] = (grant, time.time() + self.lifetime)
            if self.refreshes:
                tokens["refresh_token"] = grant.refresh_token = self._new("refresh")
                self._refresh[grant.refresh_token] = grant
        if is_refresh:
            self.after_rotating()
        return tokens | {"scope": " ".join(grant.scopes)}

    def revoke_token(self, form):
        self.counts["revoke"] += 1
        if grant := self._refresh.get(form["token"]) or self.grant_of(form["token"]):
            grant.is_revoked = True
        return {}

    def _spend_code(self, form):
        query, account = self._codes.pop(form.get("code"), ({}, None))
        proof = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).decode().rstrip("=")
        is_same = all(query.get(name) == form.get(name) for name in ("client_id", "redirect_uri", "resource"))
        if not is_same or query["code_challenge"] != proof:
            raise Refused("invalid_grant")
        self.grants.append(Grant(account, form["client_id"], query.get("scope", "").split(), form.get("resource")))
        return self.grants[-1]

    def _spend_refresh_token(self, form):
        grant = self._refresh.get(form["refresh_token"])
        if grant and grant.refresh_token != form["refresh_token"]:
            self.counts["reuse"] += 1
            grant.is_revoked = True
        if not grant or grant.is_revoked or grant.client_id != form["client_id"]:
            raise Refused("invalid_grant")
        return grant

    def _new(self, kind):
        self.issued.add(secret := f"{kind}-{secrets.token_hex(12)}")
        return secret


class IssuerHandler(KeepAliveHandler):
    def do_GET(self):
        issuer, (path, _, query) = self.server, self.path.partition("?")
        if issuer.is_down:
            self.reply(503)
        elif path == "/.well-known/oauth-authorization-server":
            self.reply_json(issuer.metadata())
        elif path == "/authorization":
            self.authorize(dict(parse_qsl(query)))
        else:
            self.reply(404)

    def do_POST(self):
        issuer, body = self.server, self.read_body()
        try:
            if issuer.is_down:
                self.reply(503)
            elif self.path == "/registration" and issuer.registers:
                self.reply_json(issuer.register(json.loads(body)), 201)
            elif self.path == "/token":
                self.reply_json(issuer.token(self.authenticated(body)))
            elif self.path == "/revocation" and issuer.revokes:
                self.reply_json(issuer.revoke_token(self.authenticated(body)))
            else:
                self.reply(404)
        except Refused as error:
            self.reply_json({"error": str(error)}, 401 if str(error) == "invalid_client" else 400)

    def authorize(self, query):
        try:
            self.server.check_authorization(query)
        except Refused as error:
            return self.reply_json({"error": str(error)}, 400)
        if account := query.get("account", self.server.signs_in):
            return self.reply(302, headers={"Location": self.server.authorize(query, account)})
        kept = "".join(f'<input type="hidden" name="{escape(name)}" value="{escape(query[name])}">' for name in query)
        page = f"""<!doctype html><title>Sign in</title><form>{kept}<label>Account <input name="account"></label>
            <button>Allow</button> <button name="decline" value="1">Decline</button></form>"""
        return self.reply(200, page.encode(), {"Content-Type": "text/html"})

    def authenticated(self, body):
        """Returns a request's form, with the id of the client that sent it."""
        form = dict(parse_qsl(body.decode()))
        if basic := self.headers.get("Authorization", "").removeprefix("Basic "):
            form["client_id"], form["client_secret"] = map(unquote, base64.b64decode(basic).decode().split(":"))
        client = self.server.clients.get(form.get("client_id"))
        if not client or client["client_secret"] != form.get("client_secret"):
            raise Refused("invalid_client")
        if "keys" in client:
            self.check_assertion(form, client["keys"])
        return form

    def check_assertion(self, form, keys):
        wanted = {"issuer": form["client_id"], "subject": form["client_id"], "audience": self.server.url}
        try:
            header = jwt.get_unverified_header(assertion := form["client_assertion"])
            jwt.decode(assertion, keys[header["kid"]], [header["alg"]], {"require": ["exp", "jti"]}, **wanted)
        except (KeyError, jwt.PyJWTError):
            raise Refused("invalid_client") from None


def sign_in(authorization_url, account, *, decline=False):
    """Signs in at the issuer, and returns the address that the browser is sent on to."""
    response = visit(f"{authorization_url}&{urlencode({'account': account} | ({'decline': 1} if decline else {}))}")
    assert response.status_code == 302, response.text
    return response.headers["Location"]


def visit(url):
    assert urlsplit(url).hostname in ("127.0.0.1", "localhost"), url
    with httpx2.Client(verify=False, trust_env=False, timeout=None) as browser:  # loading certificates is slow
        return browser.get(url)
