"""An OpenID Connect issuer, at which people sign in before they may use a connect link."""

from jwt.algorithms import RSAAlgorithm

from tests.support.issuer import KEYS, token_from
from tests.support.servers.oauth_issuer import IssuerHandler, OAuthIssuer

CLIENT_ID, CLIENT_SECRET = "toolq-pages", "the/secret:of-the-pages"


class SignInIssuer(OAuthIssuer):
    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = SignInHandler
        self.add_client(CLIENT_ID, CLIENT_SECRET)
        self.changes = {}  # to the next ID tokens, as `token_from` takes them
        self.auth_methods = ["client_secret_basic"]

    def metadata(self):
        own = {"jwks_uri": f"{self.url}/keys", "token_endpoint_auth_methods_supported": self.auth_methods}
        return super().metadata() | own

    def token(self, form):
        query, account = self._codes.get(form.get("code"), ({}, None))
        claims = {"aud": form["client_id"], "sub": "12345", "email": account, "nonce": query.get("nonce")}
        return super().token(form) | {"id_token": token_from(self, **claims | self.changes)}


class SignInHandler(IssuerHandler):
    def do_GET(self):
        key = RSAAlgorithm.to_jwk(KEYS["first"].public_key(), as_dict=True) | {"kid": "first"}
        pages = {"/keys": {"keys": [key]}, "/.well-known/openid-configuration": self.server.metadata()}
        if self.path in pages and not self.server.is_down:
            self.reply_json(pages[self.path])
        elif self.path.startswith("/.well-known/") and not self.server.is_down:
            self.reply(404)
        else:
            super().do_GET()
