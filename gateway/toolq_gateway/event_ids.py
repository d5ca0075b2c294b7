"""The id of an event on a resumable stream. It holds all that a gateway needs to resume, so Redis stores nothing.

A client can write any id, so an id proves nothing: `find_call` checks each of its calls against the call's record.
"""

import hashlib
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

import msgspec
from mcp_types import INVALID_REQUEST
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS

from toolq_broker.calls.record import Record
from toolq_core.errors import Interrupted
from toolq_core.names import LONGEST_NAME
from toolq_gateway.exchange import Exchange, RpcError
from toolq_gateway.fleet import Fleet
from toolq_gateway.identity import Identity
from toolq_gateway.ownership import find_own

PREFIX = "toolq."
# The id comes back in a header, and proxies refuse one of over 8 KB.
_LONGEST = 7000


class OpenRequest(msgspec.Struct, array_like=True):
    id: str | int
    method: Literal["tools/call", "resources/read", "prompts/get", "completion/complete"]
    call_id: Annotated[str, msgspec.Meta(max_length=LONGEST_NAME)]
    key_proof: str | None
    progress_token: Any
    progress: float | None
    total: float | None

    @classmethod
    def of(cls, exchange: Exchange) -> Self:
        method: Any = exchange.method
        proof = _key_proof(exchange.session, exchange.key_digest)
        progress = (exchange.progress_token, exchange.progress, exchange.total)
        return cls(exchange.id, method, exchange.accepted_id, proof, *progress)


class EventId(msgspec.Struct, array_like=True):
    revision: str
    requests: Annotated[list[OpenRequest], msgspec.Meta(max_length=100)]  # those with no response yet
    salt: str = msgspec.field(default_factory=lambda: secrets.token_urlsafe(6))  # MCP wants no two ids alike

    def encode(self) -> bytes | None:
        """Returns None if the id is too long for a client to send back."""
        text = PREFIX.encode() + urlsafe_b64encode(msgspec.json.encode(self)).rstrip(b"=")
        return text if len(text) <= _LONGEST else None

    @classmethod
    def decode(cls, text: str) -> Self:
        with suppress(ValueError, RecursionError):
            found = msgspec.json.decode(urlsafe_b64decode(text[len(PREFIX) : _LONGEST] + "=="), type=cls)
            if found.revision in HANDSHAKE_PROTOCOL_VERSIONS:
                return found
        raise RpcError(INVALID_REQUEST, "The Last-Event-ID is damaged. Send it as it came.", status=400)


async def find_call(fleet: Fleet, request: OpenRequest, caller: Identity, session: str | None) -> Record | None:
    """Returns the call's record if it is the caller's own, and was made in this MCP session."""
    record = None
    with suppress(Interrupted):  # a damaged record can't say whose it is
        record = await find_own(fleet, caller, request.call_id)
    if record is None or record.method != request.method:
        return None
    # A keyed call passes to the last session that sent its key. The proof shows that this one has sent it too.
    is_own = record.owner == session or (record.key and request.key_proof == _key_proof(session, record.key))
    return record if is_own else None


def _key_proof(session: str | None, key_digest: str | None) -> str | None:
    return key_digest and hashlib.sha256(f"{session} {key_digest}".encode()).hexdigest()[:16]
