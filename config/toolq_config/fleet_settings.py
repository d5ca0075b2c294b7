"""The config's top-level keys."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from toolq_broker.history import settings as history_settings
from toolq_config.rule_settings import RuleSettings
from toolq_config.script_settings import ScriptSettings
from toolq_config.search_settings import SearchSettings
from toolq_config.server_settings import ServerSettings
from toolq_config.urls import check_base_url, check_site_url, check_url
from toolq_config.values import (
    LONGEST_MS,
    Block,
    Count,
    Milliseconds,
    Name,
    Pattern,
    RateText,
    Scopes,
    Text,
    Texts,
    TrustedUrl,
    not_boolean,
)
from toolq_config.variables import has_placeholder
from toolq_config.webhook_settings import WebhookSettings
from toolq_core import limits
from toolq_core.limits import DEFAULT_LEASE_MS
from toolq_core.policy import AgentPolicy, Policy
from toolq_core.risk import Risk


class PluginSettings(Block):
    use: Text
    """`module:function`."""
    name: Text | None = None
    """The server that its tools are listed under. By default, the last part of the module's name."""
    config: Any = Field(default_factory=dict)

    @property
    def server(self) -> str:
        return self.name or self.use.partition(":")[0].rpartition(".")[2]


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
    """The most tools that one server may list."""
    config_bytes: Count = _LIMITS.config_bytes
    """The largest config file. It applies to the files that are loaded after this one."""
    skill_files: Count = _LIMITS.skill_files
    skill_bytes: Annotated[Count, Field(le=256 * limits.MIB)] = _LIMITS.skill_bytes


class PerUserSettings(Block):
    """Limits for each of the agent's users. Calls that have no user are under the agent's own limits only."""

    rate: RateText | None = None
    """Such as 10/s, across the whole fleet. The user's further calls are refused."""
    max_pending: Annotated[Count, Field(le=10**9)] | None = None
    """The most unfinished calls that one user may have."""


class AgentSettings(Block):
    extends: Text | None = None
    """The agent whose settings and skills it starts from. A token is never inherited."""
    allow: list[Pattern] = []
    """Patterns of public names, such as mcp__git__*. Like `deny` and `requireApproval`, they add up along `extends`
    and across files."""
    deny: list[Pattern] = []
    risks: list[Risk] | None = None
    """The risks that it may use; by default, all. A tool that is `read` only by a guess counts as `execute`."""
    require_approval: list[Pattern] = []
    rules: list[RuleSettings] = []
    """Which calls are denied or held because of their arguments. They add up as `deny` does."""
    approval_timeout_ms: Annotated[Count, Field(le=LONGEST_MS)] = AgentPolicy().approval_timeout_ms
    rate: RateText | None = None
    """Such as 100/s, across the whole fleet. Further calls are refused."""
    max_pending: Annotated[Count, Field(le=10**9)] | None = None
    """The most unfinished calls that the agent may have."""
    per_user: PerUserSettings = PerUserSettings()
    """Each of its two settings is inherited on its own."""
    weight: Annotated[float, Field(ge=0.01, le=1000, allow_inf_nan=False), BeforeValidator(not_boolean)] = 1
    """Its share of a busy server, beside the other agents that have calls waiting."""
    token: Texts | None = None
    """Its bearer token at the gateway, or a list of several while one replaces another."""
    acts_for: list[Pattern] = []
    """Patterns of the users that it may name at the gateway, such as *@example.com. They add up as `allow` does."""
    approves: list[Pattern] = []
    """Patterns of the tools whose held calls it may see and decide at the gateway. They add up as `allow` does."""
    approvers: list[Pattern] = []
    """Patterns of the users who approve for it, as a token's `userClaim` or `connect.signIn` names them. If it is left
    out, each token of the agent approves, and nobody by signing in."""
    discovery: Literal["list", "search", "code"] = "list"
    """With `search`, the gateway shows a model three tools that find, describe and call the others. With `code` it
    shows two: one gives the others' Python signatures, and one runs a script that calls them. That needs `scripts`."""
    short_names: bool = False
    """SERVER__TOOL at the gateway, for clients that add their own prefix."""
    max_output_bytes: Count | None = None
    """Where the gateway cuts the text of this agent's results."""
    keys_from_call_ids: bool = False
    """The gateway makes idempotency keys of the call ids that Claude Code and Codex send."""
    resumable_streams: bool = True
    """A 2025 client's call that is open for half a second gets an event id, with which it can resume its stream."""
    default_session: Name | None = None
    """The session on stateful servers for its MCP requests that name none and have no MCP session."""


class JwtSettings(Block):
    """The gateway takes JWTs that this issuer has signed for this audience."""

    issuer: TrustedUrl
    audience: Texts
    """A token's `aud` must have this, or one of a list."""
    scopes: Scopes = []
    """What clients are told to ask for. A token must have them all, in `scope`, `scp` or `roles`."""
    jwks_url: TrustedUrl | None = None
    """By default, the one in the issuer's metadata."""
    jwks_file: Text | None = None
    """A file with the issuer's public keys, in place of a URL. It is read again when it changes."""
    ca_file: Text | None = None
    """Certificates to trust for the issuer, in place of the system's."""
    agent_claim: Text = "sub"
    """The claim that names the agent."""
    user_claim: Annotated[Text, Field(min_length=1)] | None = None
    """The claim that names the user. A token that has it can name no other."""
    resource: TrustedUrl | None = None
    """The gateway's public URL, without /mcp. By default, the one that a request came to."""

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if not all(self.audience):
            raise ValueError("an `audience` can't be empty")
        if self.jwks_file is not None and (self.jwks_url or self.ca_file):
            raise ValueError("`jwksFile` is in place of `jwksUrl` and `caFile`")
        return self


class SignInSettings(Block):
    """An OpenID Connect client. Its redirect URI is the gateway's /connect/signed-in."""

    issuer: TrustedUrl
    client_id: Annotated[Text, Field(min_length=1)]
    client_secret: Text | None = None
    user_claim: Text = "sub"
    """The ID token's claim that must equal the name of the link's user."""
    scopes: Scopes = ["openid", "profile", "email"]
    ca_file: Text | None = None
    """Certificates to trust for the issuer, in place of the system's."""


class ConnectSettings(Block):
    """The links at which users connect their own accounts."""

    url: Annotated[TrustedUrl, AfterValidator(check_base_url)] | None = None
    """The gateway's public URL. By default it is `jwt.resource`, or a request's own, if its host is loopback or one of
    --allow-host."""
    sign_in: SignInSettings | None = None
    """Whoever opens a link must sign in as its user. Links are then given to models too."""
    unchecked_links_to_models: bool = False
    """Gives links to models without a `signIn`. Whoever opens such a link connects their account as its user."""
    lifetime_ms: Annotated[Count, Field(ge=1000, le=1_800_000)] = 600_000
    """How long a link lasts unused."""


class AuditSettings(Block):
    """Whether the audit trail keeps the start of each call's arguments and result."""

    arguments: bool = False
    results: bool = False


class HistoryBlock(Block):
    """Where the registry keeps ended calls and the audit trail."""

    url: Text | None = None
    """Such as sqlite:///history.db or postgresql://toolq@db/toolq, or `none`. TOOLQ_HISTORY_URL overrides it."""
    keep_ms: Span = history_settings.KEEP_MS
    max_bytes: Annotated[Count, Field(le=10**15)] = history_settings.MAX_BYTES
    """Past this size, the oldest entries go before their time."""

    @model_validator(mode="after")
    def _keeps_something(self) -> Self:
        """A number of days or of gigabytes would have the whole history pruned as soon as the file is saved."""
        if self.keep_ms < 1000:
            raise ValueError("`keepMs` is in milliseconds, so this would empty the history. A day is 86400000")
        if self.max_bytes < 10_000:
            raise ValueError("`maxBytes` is in bytes, so this would empty the history. A GiB is 1073741824")
        return self

    @field_validator("url")
    @classmethod
    def _is_a_url(cls, url: str | None) -> str | None:
        if url not in (None, history_settings.NO_HISTORY) and not has_placeholder(url):
            history_settings.HistoryUrl.parse(url)
        return url


class FlowerSettings(Block):
    url: Annotated[Text, AfterValidator(check_site_url)] | None = None
    """The address at which operators open Flower, for the links in webhooks."""
    arguments: bool | None = None
    """Whether Flower shows the start of each call's arguments. By default it shows only those of a held or an
    interrupted call, in the dialog in which an operator decides on it."""
    results: bool = False
    events_per_second: Count = Policy().flower_events_per_second
    """For the whole fleet. Past it, Flower gets every failure and a sample of the successes."""


class SkillSettings(Block):
    path: Text | None = None
    """A folder with one skill or a tree of them. It is watched."""
    url: Text | None = None
    """The URL of an HTTP index of skills."""
    headers: dict[str, Text] = {}
    refresh_ms: Milliseconds = 5000
    rank: Count | None = None
    """Among skills of one name in one layer, the lowest wins."""
    scope: Text | None = None
    """The agent whose layer these skills go in. By default, the global layer."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.path) == bool(self.url):
            raise ValueError("needs exactly one of `path` and `url`")
        if self.url and not has_placeholder(self.url):
            check_url(self.url, "streamable-http")
        return self


class FleetSettings(Block):
    skills: list[SkillSettings] = []
    agents: dict[Name, AgentSettings] | None = None
    """Without this block everything is allowed."""
    search: SearchSettings = Field(default_factory=SearchSettings)
    jwt: JwtSettings | None = None
    connect: ConnectSettings = Field(default_factory=ConnectSettings)
    metrics_token: Text | None = None
    """The bearer token for the gateway's /metrics. Without one, /metrics is served only on loopback."""
    audit: AuditSettings = Field(default_factory=AuditSettings)
    history: HistoryBlock = Field(default_factory=HistoryBlock)
    flower: FlowerSettings = Field(default_factory=FlowerSettings)
    webhooks: Annotated[list[WebhookSettings], Field(max_length=16)] = []
    plugins: list[PluginSettings] = []
    scripts: ScriptSettings | None = None
    """Adds the server `scripts`, whose tool runs Python that calls other tools. `{}` takes the defaults."""
    retention: RetentionSettings = Field(default_factory=RetentionSettings)
    limits: LimitSettings = Field(default_factory=LimitSettings)
    drain_timeout_ms: Milliseconds = 30_000
    """How long a stopping worker lets its running calls finish."""
    lease_ms: Annotated[int, Field(ge=3000, le=3_600_000)] = DEFAULT_LEASE_MS
    """How long a worker may be silent, as when its machine is lost, before its calls are handed on."""
    min_replicas: Annotated[int, Field(ge=0, le=100), BeforeValidator(not_boolean)] | None = None
    """How many of Redis's replicas must have a step before it counts. While fewer are healthy, new calls are refused.
    By default, all the healthy ones, even if that is none."""
    partitions: Annotated[Count, Field(le=256)] | None = None
    """Among how many partitions a Cluster's servers are spread, 16 by default. A plain Redis is always one. It is fixed
    when the fleet first starts, and only `toolq restore` changes it."""


def json_schema() -> dict[str, Any]:
    """The config's JSON Schema, for editors. Like the loader, it allows unknown keys at the top and in a server."""

    class ConfigFile(FleetSettings):
        mcp_servers: dict[str, ServerSettings | str] = {}

    schema = ConfigFile.model_json_schema()
    del schema["additionalProperties"], schema["$defs"]["ServerSettings"]["additionalProperties"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "toolq config"}
