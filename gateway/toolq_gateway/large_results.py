"""Keeps a large result off a 2026 client's event stream.

The Python SDK, and so FastMCP, fails a request at an event of over 1 MiB, and takes JSON of any size.
"""

import msgspec

from toolq_gateway.exchange import Exchange, Json
from toolq_gateway.relay import STATE_PREFIX

_LARGEST_EVENT = 2**20 - 1024
_MAY_ASK_AGAIN = ("tools/call", "resources/read", "prompts/get")


def for_stream(exchange: Exchange, response: Json) -> Json:
    """Returns the response, or one that has the client ask again. The call has ended, so that request gets JSON."""
    state, params = STATE_PREFIX + exchange.accepted_id, exchange.params
    has_asked_again = params.get("requestState") == state and not params.get("inputResponses")
    if not exchange.accepted_id or exchange.method not in _MAY_ASK_AGAIN or has_asked_again:
        return response
    if (
        response.get("result", {}).get("resultType") != "complete"
        or len(msgspec.json.encode(response)) < _LARGEST_EVENT
    ):
        return response
    return response | {"result": {"resultType": "input_required", "requestState": state}}
