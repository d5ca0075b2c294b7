"""toolq's own dialect. Every other one is translated into it."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag, model_validator
from pydantic.alias_generators import to_camel

from toolq_config.documents import Written
from toolq_config.urls import check_trusted_url, check_url
from toolq_config.variables import has_placeholder
from toolq_core import limits
from toolq_core.policy import AgentPolicy, Policy
from toolq_core.risk import Risk

LONGEST_MS = 2_147_483_647

_RATE = re.compile(r"([0-9]{1,7}) ?/ ?([0-9]{1,6})? ?([a-z]+)")
_UNITS_MS = {"s": 1000, "sec": 1000, "second": 1000, "m": 60_000, "min": 60_000, "minute": 60_000}
_UNITS_MS |= {"h": 3_600_000, "hour": 3_600_000, "d": 86_400_000, "day": 86_400_000}
_LARGEST_RATE = 1_000_000

Transport = Literal["stdio", "streamable-http", "sse", "websocket", "python"]


def _as_text(value: object) -> object:
    if isinstance(value, Written):
        return value.text
    return str(value).lower() if isinstance(value, bool | int) else value


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("must not hold a NUL character")
    return text


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def parse_rate(text: str) -> limits.Rate:
    found = _RATE.fullmatch(text.strip().lower())
    if not found or found[3] not in _UNITS_MS:
        raise ValueError("should look like 50/s, 100/m, 5000/h, 10000/d or 20/10s")
    rate = limits.Rate(int(found[1]), int(found[2] or 1) * _UNITS_MS[found[3]])
    if not (0 < rate.count <= _LARGEST_RATE and 0 < rate.span_ms <= LONGEST_MS):
        raise ValueError(f"should allow 1 to {_LARGEST_RATE:,} calls, in a span of up to 24 days")
    return rate


def _is_rate(text: str) -> str:
    parse_rate(text)
    return text


Text = Annotated[
    str, BeforeValidator(_as_text, json_schema_input_type=str | float | bool), AfterValidator(_without_nul)
]
Count = Annotated[int, Field(gt=0), BeforeValidator(_not_boolean)]
Milliseconds = Annotated[float, Field(gt=0, le=LONGEST_MS, allow_inf_nan=False), BeforeValidator(_not_boolean)]
RateText = Annotated[Text, AfterValidator(_is_rate)]
Name = Annotated[Text, Field(pattern=r"^\PC{1,200}$")]
Pattern = Annotated[Text, Field(min_length=1, max_length=300)]
TrustedUrl = Annotated[Text, AfterValidator(check_trusted_url)]


class Block(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True
    )


class Reconnect(Block):
    enabled: bool = True
    """If false, the first lost connection disables the server."""
    initial_delay_ms: Milliseconds = 500
    max_delay_ms: Milliseconds = 30_000
    max_attempts: Count = 10
    """Failures in a row that disable the server."""
    retry_after_ms: Milliseconds | None = 300_000
    """When a disabled server is tried again; null is never. For a URL the default is 30,000."""

    @model_validator(mode="after")
    def _delays_are_ordered(self) -> Self:
        if self.initial_delay_ms > self.max_delay_ms:
            raise ValueError("initialDelayMs must be at most maxDelayMs")
        return self


class HealthCheck(Block):
    interval_ms: Milliseconds = 15_000
    """How long a server may be silent before it is probed."""
    timeout_ms: Milliseconds = 10_000


class Tls(Block):
    ca_file: Text | None = None
    """Certificates to trust in place of the system's."""
    cert_file: Text | None = None
    key_file: Text | None = None
    verify: bool = True


class OAuth(Block):
    """The client credentials grant."""

    issuer: Text
    client_id: Text
    client_secret: Text
    scopes: list[Text] = []


class ToolSettings(Block):
    risk: Risk | None = None
    repeatable: bool | None = None
    """Whether a call may be sent again when its outcome is unknown. It overrides the tool's hints."""
    tool_call_timeout_ms: Milliseconds | None = None


class Connections(Block):
    """A pool that grows with the backlog, and shrinks when idle."""

    min: Annotated[int, Field(ge=0, le=256), BeforeValidator(_not_boolean)] = 1
    max: Annotated[Count, Field(le=256)]
    idle_ms: Milliseconds = 300_000

    @model_validator(mode="after")
    def _bounds_are_ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError("min must be at most max")
        return self


class SessionSettings(Block):
    """A private connection for each session."""

    max: Annotated[Count, Field(le=4096)] = 16
    """Per worker."""
    idle_ms: Milliseconds = 600_000


ConnectionCount = Annotated[
    Annotated[Count, Field(le=256), Tag("count")] | Annotated[Connections, Tag("bounds")],
    Discriminator(lambda given: "bounds" if isinstance(given, dict | Connections) else "count"),
]
OptionalSessions = Annotated[
    SessionSettings | None,
    BeforeValidator(
        lambda given: ({} if given else None) if isinstance(given, bool) else given,
        json_schema_input_type=SessionSettings | bool | None,
    ),
]


class ServerSettings(Block):
    enabled: bool = True
    transport: Transport | None = None
    """Follows from `command`, `url` or `python` if left out."""
    command: Text | None = None
    """Executed directly, never through a shell."""
    args: list[Text] = []
    env: dict[str, Text | None] = {}
    env_file: Text | None = None
    cwd: Text | None = None
    url: Text | None = None
    headers: dict[str, Text] = {}
    tls: Tls = Field(default_factory=Tls)
    proxy: Text | None = None
    oauth: OAuth | None = None
    python: Text | None = None
    """`module` or `module:attribute`: functions marked with `@toolq.tool`."""

    tool_call_timeout_ms: Milliseconds = 60_000
    """While running."""
    queue_timeout_ms: Milliseconds = limits.QueueTerms().queue_timeout_ms
    """While waiting for a worker."""
    answer_timeout_ms: Milliseconds = 600_000
    """While waiting for a caller's answer."""
    startup_timeout_ms: Milliseconds = 60_000
    questions: bool = True
    """Whether a 2025 server is told that it may ask for elicitation and sampling."""
    fail_on_startup_error: bool = False
    reconnect: Reconnect = Field(default_factory=Reconnect)
    health_check: HealthCheck = Field(default_factory=HealthCheck)
    connections: ConnectionCount = 1
    """Per worker."""
    concurrency: Count = 64
    """Calls in flight per connection."""
    rate: RateText | None = None
    """Such as 50/s, across the whole fleet. Further calls wait."""
    sessions: OptionalSessions = None
    pin: bool = False
    """Whether a tool that is new or has changed is withheld until `toolq accept`."""
    max_queued: Count = limits.QueueTerms().max_queued
    max_output_bytes: Count | None = 64_000
    """Of a result's text rendering. The result itself stays whole."""
    trust_hints: bool = True
    repeatable: bool | None = None
    """For all of its tools that don't say otherwise under `tools`."""
    include_tools: list[Text] | None = None
    exclude_tools: list[Text] = []
    tools: dict[str, ToolSettings] = {}

    @model_validator(mode="after")
    def _has_one_way_in(self) -> Self:
        given = [key for key in ("command", "url", "python") if getattr(self, key) is not None]
        if len(given) != 1:
            raise ValueError("needs exactly one of `command`, `url` and `python`")
        if not getattr(self, given[0]).strip():
            raise ValueError(f"`{given[0]}` is empty")
        if self.transport and given[0] != {"stdio": "command", "python": "python"}.get(self.transport, "url"):
            raise ValueError(f"the transport {self.transport} doesn't go with `{given[0]}`")
        if self.python and self.sessions:
            raise ValueError("Python tools share their worker's process, so they can't have `sessions`")
        return self

    @property
    def terms(self) -> limits.QueueTerms:
        return limits.QueueTerms(max(1, round(self.queue_timeout_ms)), self.max_queued, bool(self.sessions))

    @property
    def fleet_rate(self) -> limits.Rate | None:
        return parse_rate(self.rate) if self.rate else None

    @property
    def connection_bounds(self) -> Connections:
        given = self.connections
        return given if isinstance(given, Connections) else Connections(min=given, max=given)

    @property
    def retry_disabled_after_ms(self) -> float | None:
        by_default = self.url and "retry_after_ms" not in self.reconnect.model_fields_set
        return 30_000 if by_default else self.reconnect.retry_after_ms


class PluginSettings(Block):
    use: Text
    """`module:function`."""
    name: Text | None = None
    """The server that its tools are listed under. By default, the last part of the module's name."""
    config: Any = Field(default_factory=dict)


_RETENTION, _LIMITS = limits.Retention(), limits.Limits()
Span = Annotated[Count, Field(le=10 * 366 * 86_400_000)]


class RetentionSettings(Block):
    results_ms: Span = _RETENTION.results_ms
    keys_ms: Span = _RETENTION.keys_ms
    interrupted_ms: Span = _RETENTION.interrupted_ms
    audit_entries: Annotated[Count, Field(le=10**12)] = _RETENTION.audit_entries
    max_bytes: Annotated[Count, Field(le=10**14)] = _RETENTION.max_bytes


class LimitSettings(Block):
    # Redis takes no string over 512 MiB, and the JSON parsers stop at about 1,000 levels.
    arguments_bytes: Annotated[Count, Field(le=256 * limits.MIB)] = _LIMITS.arguments_bytes
    result_bytes: Annotated[Count, Field(le=256 * limits.MIB)] = _LIMITS.result_bytes
    nesting: Annotated[Count, Field(le=512)] = _LIMITS.nesting
    tools: Count = _LIMITS.tools
    """In one server's list."""
    config_bytes: Count = _LIMITS.config_bytes
    """For the files that come after this one."""
    skill_files: Count = _LIMITS.skill_files
    skill_bytes: Annotated[Count, Field(le=256 * limits.MIB)] = _LIMITS.skill_bytes


class AgentSettings(Block):
    extends: Text | None = None
    """The agent whose settings and skills it starts from. A token is never inherited."""
    allow: list[Pattern] = []
    """Patterns of public names, such as mcp__git__*. Like `deny` and `requireApproval`, they add up along `extends`
    and across files."""
    deny: list[Pattern] = []
    risks: list[Risk] | None = None
    """By default, any. A tool that is `read` only by a guess counts as `execute`."""
    require_approval: list[Pattern] = []
    approval_timeout_ms: Annotated[Count, Field(le=LONGEST_MS)] = AgentPolicy().approval_timeout_ms
    rate: RateText | None = None
    """Such as 100/s, across the whole fleet. Further calls are refused."""
    max_pending: Annotated[Count, Field(le=10**9)] | None = None
    """The most calls that it may have open."""
    token: Text | None = None
    """Its bearer token at the gateway."""
    discovery: Literal["list", "search"] = "list"
    """With `search`, the gateway shows a model three tools that find, describe and call the others."""
    short_names: bool = False
    """SERVER__TOOL at the gateway, for clients that add their own prefix."""
    max_output_bytes: Count | None = None
    """Where the gateway cuts the text of this agent's results."""


class JwtSettings(Block):
    """The gateway takes JWTs that this issuer has signed for this audience."""

    issuer: TrustedUrl
    audience: Annotated[Text, Field(min_length=1)]
    jwks_url: TrustedUrl | None = None
    """By default, the one in the issuer's metadata."""
    agent_claim: Text = "sub"
    """The claim that names the agent."""
    resource: TrustedUrl | None = None
    """The gateway's public URL, without /mcp. By default, the one that a request came to."""


class AuditSettings(Block):
    """Whether the start of each call's payloads is kept."""

    arguments: bool = False
    results: bool = False


class FlowerSettings(Block):
    arguments: bool = False
    """Whether its pages show the start of each call's."""
    results: bool = False
    events_per_second: Count = Policy().flower_events_per_second
    """For the whole fleet. Past it, Flower gets every failure and a sample of the successes."""


class SkillSettings(Block):
    path: Text | None = None
    """A folder with one skill or a tree of them. It is watched."""
    url: Text | None = None
    """An index of skills."""
    headers: dict[str, Text] = {}
    refresh_ms: Milliseconds = 5000
    rank: Count | None = None
    """Among skills of one name in one layer, the lowest wins."""
    scope: Text | None = None
    """The agent whose layer they are in. By default, the global one."""

    @model_validator(mode="after")
    def _has_one_place(self) -> Self:
        if bool(self.path) == bool(self.url):
            raise ValueError("needs exactly one of `path` and `url`")
        if self.url and not has_placeholder(self.url):
            check_url(self.url, "streamable-http")
        return self


class FleetSettings(Block):
    skills: list[SkillSettings] = []
    agents: dict[Name, AgentSettings] | None = None
    """Without this block everything is allowed."""
    jwt: JwtSettings | None = None
    metrics_token: Text | None = None
    """The bearer token for the gateway's /metrics, which has none to give beyond loopback without it."""
    audit: AuditSettings = Field(default_factory=AuditSettings)
    flower: FlowerSettings = Field(default_factory=FlowerSettings)
    plugins: list[PluginSettings] = []
    retention: RetentionSettings = Field(default_factory=RetentionSettings)
    limits: LimitSettings = Field(default_factory=LimitSettings)
    drain_timeout_ms: Milliseconds = 30_000
    """How long a stopping worker lets its running calls finish."""


def json_schema() -> dict[str, Any]:
    """For editors. It leaves room for other clients' keys wherever the reader does."""

    class ConfigFile(FleetSettings):
        mcp_servers: dict[str, ServerSettings | str] = {}

    schema = ConfigFile.model_json_schema()
    del schema["additionalProperties"], schema["$defs"]["ServerSettings"]["additionalProperties"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "toolq config"}
