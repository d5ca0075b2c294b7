"""Workers' reports on their servers, and the manifest that the registry builds from them."""

from enum import StrEnum
from typing import Literal

import msgspec

from toolq_core.limits import Limits, QueueLimits
from toolq_core.policy import Policy

ValidationMode = Literal["lenient", "strict", "off"]
# How a replica's `last_error` starts if its server is down for this reason.
NO_SANDBOX = "its sandbox can't be made"
# What its `last_error` calls a server that ended inside a sandbox.
SANDBOXED_PROCESS = "sandboxed process"


class ServerState(StrEnum):
    CONNECTED = "connected"
    IDLE = "idle"  # it has no connection, and the next call will make one
    CONNECTING = "connecting"
    BACKOFF = "backoff"
    DRAINING = "draining"
    LOGIN_REQUIRED = "login_required"
    DISABLED = "disabled"
    REMOVED = "removed"

    @property
    def rank(self) -> int:
        """Orders the states: the lower the rank, the closer the server is to taking calls."""
        return list(ServerState).index(self)

    @property
    def is_ready(self) -> bool:
        return self in (ServerState.CONNECTED, ServerState.IDLE)

    @property
    def is_closed(self) -> bool:
        """Whether calls fail, rather than wait, if no worker's copy of the server is in a better state."""
        return self in (ServerState.LOGIN_REQUIRED, ServerState.DISABLED)


class UserNeeds(msgspec.Struct, frozen=True, rename="camel"):
    """The credentials that each user must have stored to call a server."""

    login: bool = False  # their own OAuth login
    secrets: tuple[str, ...] = ()  # their names, sorted

    def __or__(self, other: "UserNeeds") -> "UserNeeds":
        return UserNeeds(self.login or other.login, tuple(sorted({*self.secrets, *other.secrets})))


class Replica(msgspec.Struct, frozen=True, rename="camel"):
    """One worker's report on one server."""

    server: str
    worker: str
    state: ServerState
    lease: str = ""
    version: str | None = None  # of toolq
    transport: str | None = None
    identity: str | None = None  # a digest of the command or URL, which may hold secrets
    digest: str | None = None  # of its tool list
    listed_at: int = 0  # when any worker first announced that list
    tools: int = 0
    protocol: str | None = None
    connections: int = 0
    sessions: int = 0
    max_sessions: int = 0
    slots: int = 0
    pids: tuple[int, ...] = ()
    attempt: int = 0
    reconnects: int = 0
    next_retry: float | None = None  # seconds since the epoch
    last_error: str | None = None
    problems: tuple[str, ...] = ()
    capabilities: tuple[str, ...] = ()
    instructions: str | None = None
    queue_limits: QueueLimits = msgspec.field(default=QueueLimits(), name="terms")
    is_pinned: bool = False
    user_needs: UserNeeds | None = None  # None if all users share its connections
    listed_by: str | None = None  # the user whose connection gave its tool list
    validation: ValidationMode = "lenient"
    is_sandboxed: bool = False


class Listing(msgspec.Struct, frozen=True, rename="camel"):
    """One server's entry in the manifest."""

    digest: str
    queue_limits: QueueLimits = msgspec.field(name="terms")
    unserved_since: int | None = None
    capabilities: tuple[str, ...] = ()
    instructions: str | None = None
    is_pinned: bool = False  # whether a worker's config has `pin: true` for it
    withheld: tuple[str, ...] = ()  # the tools that differ from the accepted ones
    listed_by: str | None = None  # the user whose connection gave the list, if each has their own


class ClosedServer(msgspec.Struct, frozen=True, rename="camel"):
    """Why a server's waiting calls fail instead of waiting."""

    reason: str
    since: int


class SearchModel(msgspec.Struct, frozen=True, rename="camel"):
    """The state of the leading registry's embedding model. Until it is ready or has a problem, it is loading."""

    name: str
    is_ready: bool = False
    problem: str | None = None


class Manifest(msgspec.Struct, frozen=True, rename="camel"):
    """The registry's published view of the fleet. `generation` goes up only when the offered tools change."""

    generation: int = 0
    listed: dict[str, Listing] = {}
    unavailable: dict[str, str] = {}
    closed: dict[str, ClosedServer] = {}
    configured: tuple[str, ...] = ()
    limits: Limits = Limits()
    policy: Policy = Policy()
    version: str | None = None  # of the registry's toolq
    user_needs: dict[str, UserNeeds] = {}  # of each server that takes users' own credentials, listed or not
    # The servers whose tools no user's connection has listed yet. They are in `unavailable`, and still take calls.
    unlisted: dict[str, QueueLimits] = {}
    rule_warnings: tuple[str, ...] = ()  # of rules that match no tool or argument
    search: SearchModel | None = None

    def queue_limits_of(self, server: str) -> QueueLimits | None:
        """None if the server takes no calls."""
        return listing.queue_limits if (listing := self.listed.get(server)) else self.unlisted.get(server)

    @property
    def offered(self) -> dict[str, tuple[str, tuple[str, ...]]]:
        """For each server, a value that changes exactly when the tools that it offers change."""
        return {server: (listing.digest, listing.withheld) for server, listing in self.listed.items()}

    @property
    def servers(self) -> list[str]:
        """All that it names."""
        return [*self.listed, *self.unavailable, *self.closed]

    @property
    def digests(self) -> dict[str, str]:
        return {server: listing.digest for server, listing in self.listed.items()}
