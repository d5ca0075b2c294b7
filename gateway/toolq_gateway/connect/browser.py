"""Tells browsers apart by a cookie, so that the one that starts to connect or to sign in is the one that finishes."""

import hashlib
import hmac
import re
import secrets

COOKIE_SECONDS = 7200


class Browser:
    """A browser that brings no cookie is a new one. `id` is a digest of the cookie, and so can be stored."""

    def __init__(self, cookies: str, base_url: str) -> None:
        self._is_secure = base_url.startswith("https://")
        # With this prefix, a page on a sibling domain can't plant a cookie of its own choice.
        self._name = "__Host-toolq-connect" if self._is_secure else "toolq-connect"
        found = re.search(rf"(?:^|;)\s*{self._name}=([0-9a-f]{{48}})\s*(?:;|$)", cookies)
        session = re.search(rf"(?:^|;)\s*{self._name}-session=([\w-]+)", cookies)
        self.session = session[1] if session else ""  # who has signed in to approve calls, sealed
        self._secret = found[1] if found else secrets.token_hex(24)
        self.id = self._derive("id")

    @property
    def cookie(self) -> bytes:
        return self._cookie(self._name, self._secret)

    def session_cookie(self, sealed: str) -> bytes:
        """An empty one signs the browser out."""
        return self._cookie(f"{self._name}-session", sealed)

    def form_token(self, subject: str) -> str:
        return self._derive(f"form {subject}")

    def has_sent(self, form_token: str, subject: str) -> bool:
        """Whether a form is from a page that this browser was shown, and not from another site."""
        return hmac.compare_digest(form_token.encode(), self.form_token(subject).encode())

    def _cookie(self, name: str, value: str) -> bytes:
        """It is Lax and not Strict, because the browser must send it when it comes back from an issuer."""
        flags = "HttpOnly; SameSite=Lax" + ("; Secure" if self._is_secure else "")
        return f"{name}={value}; Path=/; Max-Age={COOKIE_SECONDS if value else 0}; {flags}".encode()

    def _derive(self, purpose: str) -> str:
        return hmac.new(self._secret.encode(), purpose.encode(), hashlib.sha256).hexdigest()[:32]
