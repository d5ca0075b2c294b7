"""What an HTTP error means for a call: above all, whether its tool can have run."""

import re
from contextlib import suppress
from typing import NamedTuple

import httpx2

from toolq_core.errors import RateLimited, ServerError, ServerUnavailable
from toolq_core.retry_after import seconds_to_wait
from toolq_worker.mcp.decoding import Message, TooManyValues, decode_message
from toolq_worker.mcp.interface import Lost, Unsent
from toolq_worker.mcp.jsonrpc import ErrorReply
from toolq_worker.mcp.transports import WrongEndpoint

LONGEST_ERROR_BYTES = 1024 * 1024
CHECK_ID_PREFIX = "check-"  # of the requests that ask whether a session is forgotten

_REFUSED_UNREAD = (400, 404, 405, 406, 413, 415)
_INTERNAL_ERROR = -32603
_LONGEST_QUOTED_BYTES = 500
_REQUEST_ID = re.compile(rf"""["']?(?:{CHECK_ID_PREFIX})?\d+["']?""")


class Refusal(NamedTuple):
    """A response that is no success."""

    response: httpx2.Response
    body: bytes | None  # None if it is too long, or can't be read

    @property
    def status(self) -> int:
        """The HTTP status."""
        return self.response.status_code

    @property
    def cause(self) -> str:
        """The status in words."""
        return f"the server answered HTTP {self.status} {httpx2.codes.get_reason_phrase(self.status)}".rstrip()

    @property
    def reason(self) -> str:
        """What the body says, without the id of the request."""
        reply = error_reply(self.body)
        text = str(reply.error.get("message")) if reply else (self.body or b"").decode(errors="replace")
        return _REQUEST_ID.sub("", text)

    def is_like(self, other: "Refusal") -> bool:
        """Whether both were refused for one reason, in the same words."""
        if self.status != other.status or self.body is None or other.body is None:
            return False
        return self.reason == other.reason

    def as_forgotten_session(self) -> Unsent:
        """The error for a request that was refused because the server doesn't know its session."""
        return Unsent(self.cause, ServerError(f"{_capitalized(self.cause)} to each new session."))

    def as_error(self, *, is_connected: bool = False) -> Exception:
        """The error for a request that was refused for any other reason. Once connected, the URL isn't the cause."""
        status, sentence = self.status, _capitalized(self.cause)
        wait = seconds_to_wait(self.response.headers)
        if status == 429 or (status == 503 and wait is not None):
            busy = RateLimited if status == 429 else ServerUnavailable
            return Unsent(self.cause, busy(f"{sentence}. Try again later.", retry_after=1 if wait is None else wait))
        if status in (401, 403):
            return ServerError(f"{sentence}. {_advice_on_credentials(self.response)}")
        if status == 407:
            return ServerError("The proxy answered HTTP 407. Check the user and the password in the proxy's URL.")
        if redirect := self.response.next_request:
            where = redirect.url.copy_with(userinfo=b"", query=None, fragment=None)
            advice = "If that is the server, make it the `url`."
            return ServerError(f"{sentence}, and toolq doesn't follow it to {where}. {advice}", may_have_run=True)
        is_unread = status in _REFUSED_UNREAD and self.body is not None
        if reply := error_reply(self.body):
            if reply.id is not None:
                return ErrorReply(reply.error)
            sentence += f" ({reply.error.get('message')})"
            is_unread &= reply.error.get("code") != _INTERNAL_ERROR
        elif is_connected and self.body and len(self.body) <= _LONGEST_QUOTED_BYTES:
            sentence += f" ({self.body.decode(errors='replace').strip()})"
        if status >= 500:
            return Lost(self.cause)  # a proxy says this too when the server dies in mid-call
        kind = WrongEndpoint if status in (400, 404, 405) else ServerError
        return kind(f"{sentence}." if is_connected else f"{sentence}. Check its `url`.", may_have_run=not is_unread)


def error_reply(body: bytes | None) -> Message | None:
    """Returns the JSON-RPC error reply in a body, if it is one."""
    if not body or len(body) > LONGEST_ERROR_BYTES or b'"error"' not in body:
        return None
    with suppress(RecursionError, TooManyValues):
        reply = decode_message(body)
        if isinstance(reply.error, dict) and b'"jsonrpc"' in body:
            return reply
    return None


def _advice_on_credentials(response: httpx2.Response) -> str:
    """A server that offers a login, and may take one, never gets this far with a 401."""
    if response.status_code == 403:
        return "Check what its credentials are allowed to do."
    if "resource_metadata" in response.headers.get("www-authenticate", ""):
        return "Mend the credentials in its config, or remove them and use `toolq login`."
    if "authorization" in response.request.headers:
        return "It rejects the credentials in its config."
    return "It names no issuer to log in at, so it needs a valid token or key under `headers`."


def _capitalized(text: str) -> str:
    return text[0].upper() + text[1:]
