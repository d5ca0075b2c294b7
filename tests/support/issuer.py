"""An issuer of JWTs, with real keys."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from jwt.algorithms import ECAlgorithm, RSAAlgorithm

KEYS = {"first": rsa.generate_private_key(65537, 2048), "next": ec.generate_private_key(ec.SECP256R1())}


def key_set(*key_ids):
    kinds = {"first": RSAAlgorithm, "next": ECAlgorithm}
    return {"keys": [kinds[kid].to_jwk(KEYS[kid].public_key(), as_dict=True) | {"kid": kid} for kid in key_ids]}


class IssuerPages(BaseHTTPRequestHandler):
    def do_GET(self):
        issuer = self.server
        issuer.requests += 1
        pages = {
            "/realm/.well-known/openid-configuration": {"issuer": issuer.url, "jwks_uri": f"{issuer.url}/keys"},
            "/realm/keys": key_set(*issuer.published),
        } | getattr(issuer, "pages", {})
        self.send_response(200 if self.path in pages else 404)
        self.end_headers()
        self.wfile.write(json.dumps(pages.get(self.path)).encode())

    def log_message(self, *_):
        pass


@contextmanager
def running_issuer(tls=None):
    """`tls` is a server's SSL context. A test may add to the issuer's `pages`, by path."""
    with ThreadingHTTPServer(("127.0.0.1", 0), IssuerPages) as server:
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/realm"
        server.published, server.pages, server.requests = ["first"], {}, 0
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()


def token_from(issuer, key=KEYS["first"], kid="first", algorithm="RS256", **changes):
    claims = {"iss": issuer.url, "aud": "toolq-fleet", "sub": "reader", "exp": time.time() + 900} | changes
    return jwt.encode(
        {name: value for name, value in claims.items() if value is not None}, key, algorithm, {"kid": kid}
    )
