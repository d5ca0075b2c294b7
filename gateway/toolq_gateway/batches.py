"""JSON-RPC batches, which MCP allowed until its revision of 2025-06-18."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from mcp_types import INVALID_REQUEST

from toolq_core.errors import BrokerUnavailable
from toolq_core.limits import Limits
from toolq_gateway.exchange import Json, RpcError, Send, as_rpc_error, discard
from toolq_gateway.messages import (
    ENVELOPE_BYTES,
    names_its_revision,
    parse_message,
    request_id_in,
    too_large,
    unreadable,
)
from toolq_gateway.revisions import BATCHING

# Starts work on a message. The outcome is its response, or None if it gets none.
Start = Callable[[Json], Awaitable[Json | None]]

_MOST_MEMBERS = 100
# Decodes one member more than a batch may have, and skips the rest. A list could take millions of them.
_FirstMembers: Any = msgspec.defstruct(
    "_FirstMembers",
    [(f"member{index}", msgspec.Raw, msgspec.Raw()) for index in range(_MOST_MEMBERS + 1)],
    array_like=True,
)

is_batch = re.compile(rb"\s*\[").match


def start_batch(
    body: bytes, limits: Limits, revision: str | None, start: Start, on_response: Send = discard
) -> Awaitable[list[Json]]:
    """Starts every member, and returns an awaitable of their responses, in order. A bad member fails alone.

    `revision` is None if the client has named none. Raises `RpcError` if the batch as a whole is refused.
    """
    if revision is not None and revision not in BATCHING:
        raise RpcError(INVALID_REQUEST, f"MCP {revision[:40]} has no batches. Send each message alone.", status=400)

    async def report(work: Awaitable[Json | None]) -> Json | None:
        if response := await work:
            on_response(response)
        return response

    running = asyncio.gather(*(report(_start_member(member, limits, start)) for member in _split(body, limits)))

    async def responses() -> list[Json]:
        return list(filter(None, await running))

    return responses()


def _split(body: bytes, limits: Limits) -> list[bytes]:
    if len(body) > limits.arguments_bytes + ENVELOPE_BYTES:
        raise too_large(limits)
    try:
        members = list(filter(None, msgspec.structs.astuple(msgspec.json.decode(body, type=_FirstMembers))))
    except (ValueError, RecursionError) as error:
        raise unreadable(error, limits) from None
    if not 0 < len(members) <= _MOST_MEMBERS:
        raise RpcError(INVALID_REQUEST, f"A batch must have from 1 to {_MOST_MEMBERS} messages.", status=400)
    return list(map(bytes, members))


def _start_member(member: bytes, limits: Limits, start: Start) -> Awaitable[Json | None]:
    async def refuse(error: RpcError | BrokerUnavailable) -> Json:
        return as_rpc_error(error).response(request_id_in(member))

    async def finish(work: Awaitable[Json | None]) -> Json | None:
        try:
            return await work
        except (RpcError, BrokerUnavailable) as error:
            return await refuse(error)

    try:
        message = parse_message(member, limits)
        if message.get("method") == "initialize" or names_its_revision(message):
            raise RpcError(INVALID_REQUEST, "`initialize`, or a request of a 2026 revision, can't be in a batch.")
        return finish(start(message))
    except RpcError as error:
        return refuse(error)
