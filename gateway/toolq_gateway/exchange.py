"""One MCP request, in a form that is the same for every protocol revision and transport."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from mcp_types import INTERNAL_ERROR

from toolq_broker.calls.record import Record
from toolq_core.apps import declared_apps
from toolq_core.backend import Json as Json
from toolq_core.errors import BrokerUnavailable
from toolq_gateway.identity import Identity

Send = Callable[[Json], None]

TASKS = "io.modelcontextprotocol/tasks"
TOOL_SESSION_HEADER = "toolq-session"
QUESTION_CAPABILITIES = ("elicitation", "sampling", "roots")
ROUND_PARAMS = ("inputResponses", "requestState")


class RpcError(Exception):
    def __init__(self, code: int, message: str, data: object = None, *, status: int = 200) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"code": code, "message": message} | ({} if data is None else {"data": data})

    def response(self, request_id: object) -> Json:
        return {"jsonrpc": "2.0", "id": request_id, "error": self.body}


def as_rpc_error(error: RpcError | BrokerUnavailable) -> RpcError:
    return error if isinstance(error, RpcError) else RpcError(INTERNAL_ERROR, f"{error.code}: {error}", status=503)


@dataclass(slots=True)
class Exchange:
    id: str | int
    method: str
    params: Json
    meta: Json
    opener: Identity  # as the connection has it. An MCP session belongs to this one
    caller: Identity  # the same, with the user that `_meta` names
    send: Send  # sends the caller a message ahead of the response; `discard` if it takes none
    headers: Mapping[str, str] | None
    revision: str
    is_modern: bool = False
    capabilities: Json = field(default_factory=dict)
    log_level: str | None = "info"
    session: str | None = None  # the id of a 2025 client's MCP session
    call_id: str | None = None  # the call to cancel if the caller gives up
    key_digest: str | None = None  # of the call's idempotency key
    accepted_id: str = ""  # the call's id, once Redis has accepted it
    on_accepted: Callable[[], None] | None = None
    resumes: Record | None = None  # the call that a resumed stream goes on waiting for
    progress: float | None = None  # the last value that the caller was sent
    total: float | None = None  # the last that the server gave
    own_session: str | None = None  # the default `tool_session`: the MCP session's, stdin's, or else the agent's
    # Hears of each user that `_meta` names in a call to a stateful server, whose session is to end with the client's.
    on_users_session: Callable[[str], object] = lambda user: None

    @classmethod
    def of(cls, message: Json, caller: Identity, send: Send, headers: Mapping[str, str] | None, revision: str) -> Self:
        method, params = message["method"], message.get("params", {})
        return cls(message["id"], method, params, params.get("_meta", {}), caller, caller, send, headers, revision)

    @property
    def key(self) -> Any:
        """The idempotency key that the request gives. It isn't validated until the call is submitted."""
        return self.meta.get("toolq/key") or (self.headers or {}).get("idempotency-key")

    @property
    def tool_session(self) -> Any:
        """The name of the session to use on stateful servers. It isn't validated until the call is submitted."""
        return self.meta.get("toolq/session") or (self.headers or {}).get(TOOL_SESSION_HEADER) or self.own_session

    @property
    def progress_token(self) -> Any:
        return self.meta.get("progressToken")

    @property
    def takes_tasks(self) -> bool:
        extensions = self.capabilities.get("extensions")
        return self.is_modern and isinstance(extensions, dict) and TASKS in extensions


def forwarded_capabilities(declared: Json) -> Json:
    """The part of a client's capabilities that servers are told of."""
    return {name: declared[name] for name in QUESTION_CAPABILITIES if name in declared} | declared_apps(declared)


def discard(message: Json) -> None:
    """The `Send` of a client that takes nothing but the response."""


def notification(method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "method": method, "params": params}
