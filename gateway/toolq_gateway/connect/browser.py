"""Tells browsers apart by a cookie, so that the one that starts to connect is the one that finishes."""

import hashlib
import hmac
import re
import secrets

from toolq_gateway.connect.links import ConnectLink

_COOKIE_SECONDS = 7200


class Browser:
    """A browser that brings no cookie is a new one. `id` is a digest of the cookie, and so can be stored."""

    def __init__(self, cookies: str, base_url: str) -> None:
        self._is_secure = base_url.startswith("https://")
        # With this prefix, a page on a sibling domain can't plant a cookie of its own choice.
        self._name = "__Host-toolq-connect" if self._is_secure else "toolq-connect"
        found = re.search(rf"(?:^|;)\s*{self._name}=([0-9a-f]{{48}})\s*(?:;|$)", cookies)
        self._secret = found[1] if found else secrets.token_hex(24)
        self.id = self._derive("id")

    @property
    def cookie(self) -> bytes:
        """It is Lax and not Strict, because the browser must send it when it comes back from an issuer."""
        flags = "HttpOnly; SameSite=Lax" + ("; Secure" if self._is_secure else "")
        return f"{self._name}={self._secret}; Path=/; Max-Age={_COOKIE_SECONDS}; {flags}".encode()

    def form_token(self, link: ConnectLink) -> str:
        return self._derive(f"form {link.id}")

    def has_sent(self, form_token: str, link: ConnectLink) -> bool:
        """Whether a form is from a page that this browser was shown, and not from another site."""
        return hmac.compare_digest(form_token.encode(), self.form_token(link).encode())

    def _derive(self, purpose: str) -> str:
        return hmac.new(self._secret.encode(), purpose.encode(), hashlib.sha256).hexdigest()[:32]
