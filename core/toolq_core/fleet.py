"""What workers say about their servers, and what the registry makes of it."""

from enum import StrEnum

import msgspec

from toolq_core.limits import Limits, QueueTerms


class ServerState(StrEnum):
    CONNECTED = "connected"
    CONNECTING = "connecting"
    BACKOFF = "backoff"
    DRAINING = "draining"
    DISABLED = "disabled"
    REMOVED = "removed"

    @property
    def rank(self) -> int:
        """Lower is nearer to taking calls."""
        return list(ServerState).index(self)


class Replica(msgspec.Struct, frozen=True, rename="camel"):
    """One worker's report on one server."""

    server: str
    worker: str
    state: ServerState
    lease: str = ""
    transport: str | None = None
    identity: str | None = None  # a digest of the command or URL, which themselves stay out of Redis
    digest: str | None = None  # of its tool list
    listed_at: int = 0  # when any worker first announced that list
    tools: int = 0
    protocol: str | None = None
    connections: int = 0
    slots: int = 0
    pids: tuple[int, ...] = ()
    attempt: int = 0
    next_retry: float | None = None  # seconds since the epoch
    last_error: str | None = None
    problems: tuple[str, ...] = ()
    capabilities: tuple[str, ...] = ()
    instructions: str | None = None
    terms: QueueTerms = QueueTerms()


class Listing(msgspec.Struct, frozen=True, rename="camel"):
    """A server's place in a generation."""

    digest: str
    terms: QueueTerms
    unserved_since: int | None = None
    capabilities: tuple[str, ...] = ()
    instructions: str | None = None


class AgentView(msgspec.Struct, frozen=True, rename="camel"):
    """How the gateway shows the fleet to one agent."""

    discovery: str = "list"
    short_names: bool = False
    max_output_bytes: int | None = None


class Closure(msgspec.Struct, frozen=True, rename="camel"):
    """Why a server's waiting calls fail instead of waiting."""

    reason: str
    since: int


class Manifest(msgspec.Struct, frozen=True, rename="camel"):
    """The registry's word on the fleet. `generation` moves only when the listed tools do."""

    generation: int = 0
    listed: dict[str, Listing] = {}
    unavailable: dict[str, str] = {}
    closed: dict[str, Closure] = {}
    configured: tuple[str, ...] = ()
    limits: Limits = Limits()
    agents: dict[str, AgentView] = {}

    def view_for(self, agent: str | None) -> AgentView:
        return self.agents.get(agent or "") or self.agents.get("default") or AgentView()

    @property
    def digests(self) -> dict[str, str]:
        return {server: listing.digest for server, listing in self.listed.items()}
