"""One server's settings, in toolq's own keys. `dialects` translates other clients' keys into these."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from toolq_config.sandbox_settings import OptionalSandbox
from toolq_config.tool_settings import ToolSettings, renamed_tools
from toolq_config.values import Block, Count, Milliseconds, RateText, Text, not_boolean, parse_rate
from toolq_config.variables import has_placeholder, is_nearly_a_placeholder, refuse_user_secrets, user_secrets_in
from toolq_core import limits
from toolq_core.fleet import UserNeeds, ValidationMode

Transport = Literal["stdio", "streamable-http", "sse", "websocket", "python"]
# YAML reads a bare `off` as false.
Validation = Annotated[ValidationMode, BeforeValidator(lambda given: "off" if given is False else given)]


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
    """A person's login, or the client credentials grant if it has an `issuer` and a secret or a key, but no `login`."""

    login: Literal["shared", "user"] | None = None
    """`shared` is one account for the fleet, and `user` is each user's own."""
    issuer: Text | None = None
    """For a login, the default is the issuer that the server names."""
    client_id: Text | None = None
    """A client that is registered with the issuer. Without one, toolq registers itself."""
    client_secret: Text | None = None
    private_key_file: Text | None = None
    """An RSA or ECDSA key in PEM, for a client that proves itself by `private_key_jwt`."""
    key_id: Text | None = None
    """The `kid` that the issuer knows that key by."""
    client_metadata_url: Text | None = None
    """A Client ID Metadata Document, for the issuers that take one."""
    scopes: list[Text] = []
    """For a login, the default is the scopes that the server suggests."""
    resource: Text | None = None
    """What the tokens are for, if it isn't the server's `url`."""
    callback_port: Annotated[Count, Field(le=65535)] | None = None
    """Short for the `redirectUri` http://localhost:PORT/callback."""
    redirect_uri: Text | None = None
    """Where the issuer sends the browser during `toolq login`. By default it is a free port on loopback."""

    @field_validator("issuer", "redirect_uri")
    @classmethod
    def _has_a_scheme(cls, url: str | None) -> str | None:
        if url is not None and ":/" not in url and not has_placeholder(url):
            raise ValueError("should be a whole URL, such as https://HOST/PATH")
        return url

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.login is None and "login" in self.model_fields_set:  # it would mean one account for all users
            raise ValueError("`login` is empty; write `shared` or `user`")
        if self.client_secret is not None and self.client_id is None:
            raise ValueError("`clientSecret` needs a `clientId`")
        if self.private_key_file is not None and (self.client_id is None or self.client_secret is not None):
            raise ValueError("`privateKeyFile` needs a `clientId`, and is in place of a `clientSecret`")
        if self.key_id is not None and self.private_key_file is None:
            raise ValueError("`keyId` needs a `privateKeyFile`")
        if self.client_id is not None and self.client_metadata_url is not None:
            raise ValueError("takes either `clientId` or `clientMetadataUrl`")
        if self.is_client_credentials and (self.callback_port or self.redirect_uri):
            raise ValueError("a callback is for a login, so add `login: shared` or `login: user`")
        return self

    @property
    def is_client_credentials(self) -> bool:
        has_credentials = self.client_secret is not None or self.private_key_file is not None
        return self.login is None and self.issuer is not None and has_credentials


class Connections(Block):
    """A pool that grows with the backlog, and shrinks when idle."""

    min: Annotated[int, Field(ge=0, le=256), BeforeValidator(not_boolean)] = 1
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
    """The most sessions that each worker hosts."""
    idle_ms: Milliseconds = 600_000


class UserSettings(Block):
    """A connection for each user, on a server that takes their own credentials."""

    max: Annotated[Count, Field(le=65_536)] | None = None
    """The most connections in each worker. The default is 32 for a `command`, and 1,024 for a `url`."""
    idle_ms: Milliseconds = 300_000
    max_calls: Annotated[Count, Field(ge=2)] = 512
    """The most calls that each worker has at once, for all users. One user gets at most half."""


ConnectionCount = Annotated[
    Annotated[Count, Field(le=256), Tag("count")] | Annotated[Connections, Tag("bounds")],
    Discriminator(lambda given: "bounds" if isinstance(given, dict | Connections) else "count"),
]
OAuthOrOff = Annotated[
    Annotated[OAuth, Tag("block")] | Annotated[Literal[False], Tag("switch")],
    Discriminator(lambda given: "switch" if given is False else "block"),
]
OptionalSessions = Annotated[
    SessionSettings | None,
    BeforeValidator(
        lambda given: ({} if given else None) if isinstance(given, bool) else given,
        json_schema_input_type=SessionSettings | bool | None,
    ),
]


def _has_distinct_names(tools: dict[str, ToolSettings]) -> dict[str, ToolSettings]:
    renamed_tools(tools)
    return tools


class ServerSettings(Block):
    enabled: bool = True
    transport: Transport | None = None
    """Follows from `command`, `url` or `python` if left out."""
    command: Text | None = None
    """Executed directly, never through a shell."""
    args: list[Text] = []
    env: dict[str, Text | None] = {}
    pass_env: list[Text] = []
    """Variables of the worker's own environment that the process gets too, if they are set."""
    env_file: Text | None = None
    cwd: Text | None = None
    sandbox: OptionalSandbox = None
    """Runs the command under bubblewrap."""
    url: Text | None = None
    headers: dict[str, Text] = {}
    tls: Tls = Field(default_factory=Tls)
    proxy: Text | None = None
    oauth: OAuthOrOff | None = None
    """If false, a server that answers 401 isn't offered a login."""
    python: Text | None = None
    """`module` or `module:attribute`: functions marked with `@toolq.tool`."""

    tool_call_timeout_ms: Milliseconds = 60_000
    """How long a call may run."""
    queue_timeout_ms: Milliseconds = limits.QueueLimits().queue_timeout_ms
    """How long a call may wait for a worker."""
    answer_timeout_ms: Milliseconds = 600_000
    """How long a server's question may wait for the caller's answer."""
    startup_timeout_ms: Milliseconds = 60_000
    questions: bool = True
    """Whether a 2025 server is told that it may ask for elicitation and sampling."""
    fail_on_startup_error: bool = False
    reconnect: Reconnect = Field(default_factory=Reconnect)
    health_check: HealthCheck = Field(default_factory=HealthCheck)
    connections: ConnectionCount = 1
    """How many connections each worker opens."""
    concurrency: Count = 64
    """Calls in flight per connection."""
    rate: RateText | None = None
    """Such as 50/s, across the whole fleet. Further calls wait."""
    sessions: OptionalSessions = None
    users: UserSettings = Field(default_factory=UserSettings)
    pin: bool = False
    """Whether a tool that is new or has changed is withheld until `toolq accept`."""
    max_queued: Count = limits.QueueLimits().max_queued
    max_output_bytes: Count | None = 64_000
    """Where a result's text rendering is cut. The result itself stays whole."""
    validation: Validation = Field(default="lenient", alias="validate")
    """How arguments are checked against a tool's schema. `lenient` converts what real servers accept."""
    tools_refresh_ms: Milliseconds = 50_000
    """How often the tools are listed again, in case they changed unannounced. A list's shorter `ttlMs` wins."""
    trust_hints: bool = True
    repeatable: bool | None = None
    """Whether a call may be sent again when its outcome is unknown. A tool's entry under `tools` overrides it."""
    include_tools: list[Text] | None = None
    exclude_tools: list[Text] = []
    tools: Annotated[dict[str, ToolSettings], AfterValidator(_has_distinct_names)] = {}
    """Settings for single tools, by the server's own names for them."""

    @model_validator(mode="after")
    def _has_one_target(self) -> Self:
        given = [key for key in ("command", "url", "python") if getattr(self, key) is not None]
        if len(given) != 1:
            raise ValueError("needs exactly one of `command`, `url` and `python`")
        if not getattr(self, given[0]).strip():
            raise ValueError(f"`{given[0]}` is empty")
        if self.transport and given[0] != {"stdio": "command", "python": "python"}.get(self.transport, "url"):
            raise ValueError(f"the transport {self.transport} doesn't go with `{given[0]}`")
        if self.sandbox and not self.command:
            raise ValueError(f"`sandbox` needs a `command`; it can't confine a server that has `{given[0]}`")
        if self.python and self.sessions:
            raise ValueError("Python tools share their worker's process, so they can't have `sessions`")
        if self.login and not self.url:
            raise ValueError("`oauth.login` needs a `url`")
        if self.login and self._has_authorization_header:
            raise ValueError("`oauth.login` would replace its Authorization header, so remove one of the two")
        return self

    @model_validator(mode="after")
    def _user_secrets_reach_the_server(self) -> Self:
        tools = {name: [own.description, *own.fixed] for name, own in self.tools.items()}
        may_not = {"env": [*self.env], "headers": [*self.headers], "tools": tools}
        refuse_user_secrets(self.model_dump(by_alias=True) | may_not)
        if self.python and any(user_secrets_in(self._fixed_values)):
            raise ValueError("`${user:NAME}` under `fixed` needs a server that has a `command` or a `url`")
        for key, target in (("env", "command"), ("headers", "url")):
            if [*user_secrets_in(getattr(self, key))] and not getattr(self, target):
                raise ValueError(f"`${{user:NAME}}` under `{key}` needs a server that has a `{target}`")
        if self.login == "shared" and self.user_needs:  # one user's wrong secret would pass for the loss of the login
            raise ValueError("`${user:NAME}` doesn't go with a login that all users share")
        return self

    @property
    def user_needs(self) -> UserNeeds | None:
        """None if all users share its connections."""
        login = self.login == "user"
        secrets = tuple(sorted(set(user_secrets_in([self.env, self.headers, self._fixed_values]))))
        return UserNeeds(login, secrets) if login or secrets else None

    @property
    def _fixed_values(self) -> list[object]:
        return [own.fixed for own in self.tools.values()]

    def doubts(self) -> Iterator[str]:
        """Yields a warning for each entry of `tools` that is unlikely to do what its author meant."""
        for name, own in self.tools.items():
            if own.reshapes and not self.offers(name):
                yield f"`tools.{name}` does nothing: `includeTools` or `excludeTools` leaves out the server's {name!r}"
            if re.search(r"(?<!\$)\$\{USER\}", str(own.fixed)):
                yield f"`tools.{name}.fixed`: `${{USER}}` is the worker's own account; the call's user is `${{user}}`"
            for argument in (key for key, value in own.fixed.items() if is_nearly_a_placeholder(value)):
                yield (  # without the value, which may be a secret after all
                    f"`tools.{name}.fixed.{argument}` is sent as it is written; "
                    "a placeholder looks like `${NAME}`, `${agent}` or `${user}`"
                )
            if own.new_name and own.new_name.startswith("mcp__"):
                yield f"`tools.{name}.as` should be the short name; toolq puts `mcp__SERVER__` before it"

    def offers(self, tool: str) -> bool:
        """Whether `includeTools` and `excludeTools` let a tool through, by the server's own name for it."""
        return (self.include_tools is None or tool in self.include_tools) and tool not in self.exclude_tools

    @property
    def login(self) -> Literal["shared", "user"] | None:
        """The login that the config demands."""
        return self.oauth.login if self.oauth else None

    @property
    def takes_login(self) -> bool:
        """Whether a login is sent. A server with no other credentials gets a shared one, if it asks for it."""
        if not self.url or self.oauth is False or (self.oauth and self.oauth.is_client_credentials):
            return False
        has_password = "@" in self.url.partition("://")[2].partition("/")[0]
        return bool(self.login) or not (has_password or self._has_authorization_header)

    @property
    def _has_authorization_header(self) -> bool:
        return any(name.lower() == "authorization" for name in self.headers)

    @property
    def is_resumable(self) -> bool:
        """Whether its calls save checkpoints, from which another worker goes on after a crash."""
        return False

    @property
    def queue_limits(self) -> limits.QueueLimits:
        return limits.QueueLimits(max(1, round(self.queue_timeout_ms)), self.max_queued, bool(self.sessions))

    @property
    def fleet_rate(self) -> limits.Rate | None:
        return parse_rate(self.rate) if self.rate else None

    @property
    def connection_bounds(self) -> Connections:
        given = self.connections
        return given if isinstance(given, Connections) else Connections(min=given, max=given)

    @property
    def most_users(self) -> int:
        return self.users.max or (1024 if self.url else 32)

    @property
    def retry_disabled_after_ms(self) -> float | None:
        by_default = self.url and "retry_after_ms" not in self.reconnect.model_fields_set
        return 30_000 if by_default else self.reconnect.retry_after_ms
