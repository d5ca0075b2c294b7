"""Who may use the gateway, and as which agent and user."""

import hashlib
import logging
import math
import os
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from urllib.parse import quote, unquote, urlsplit

from mcp_types import INTERNAL_ERROR, INVALID_REQUEST

from toolq_broker import tracing
from toolq_config.fleet_settings import JwtSettings
from toolq_config.loading import Config
from toolq_config.variables import Variables
from toolq_core.errors import UsageError
from toolq_core.network import gateway_root, is_loopback
from toolq_core.policy import DEFAULT_AGENT
from toolq_gateway.exchange import Json, RpcError
from toolq_gateway.identity import Identity
from toolq_gateway.issuer import BadToken, Issuer
from toolq_gateway.issuer_keys import IssuerUnreachable

log = logging.getLogger("toolq.gateway")

METADATA_PATH = "/.well-known/oauth-protected-resource"

_METRICS = ""  # the metrics token is filed under this name, which no agent can have
_VARY = (b"vary", b"Origin")
_EXPOSED = (
    b"access-control-expose-headers",
    b"Mcp-Session-Id, MCP-Protocol-Version, WWW-Authenticate, ETag, Retry-After, Toolq-After",
)


class _InsufficientScope(RpcError):
    pass


class Access:
    def __init__(
        self, host: str, port: int, allowed_hosts: Collection[str], allowed_origins: Collection[str], *, has_tls: bool
    ) -> None:
        self.tokens: dict[str, set[str]] = {}  # by agent
        self._host = host
        self._port = port
        self._has_tls = has_tls
        self._hosts = {name.lower() for name in allowed_hosts}
        self._origins = {_as_browsers_send(origin) for origin in allowed_origins}
        for origin in sorted(self._origins - {"null"}):
            if not re.fullmatch(r"[^/*]+://[^/*]+", origin):
                log.warning("--allow-origin %s matches no page. Give a scheme and a host: https://app.example", origin)
        self._agents_by_digest: dict[bytes, str] = {}
        self._issuer: Issuer | None = None
        self._metrics_digest: bytes | None = None
        self._needs_token = True
        self._anonymous = Identity(None)

    def configure(self, config: Config | None) -> None:
        agents, jwt = (config.fleet.agents, config.fleet.jwt) if config else (None, None)
        tokens = _tokens(config) if config else {}
        metrics_token = min(tokens.pop(_METRICS, ()), default=None)
        if not tokens and not jwt and not is_loopback(self._host):
            raise UsageError(
                f"The gateway needs authentication to listen on {self._host}. Give an agent a `token`, or set `jwt`."
            )
        if jwt != (self._issuer and self._issuer.settings):
            self._issuer = Issuer(jwt, self._vouched_endpoints(jwt)) if jwt else None
        self.tokens = tokens
        self._agents_by_digest = {_digest(token): name for name, own in tokens.items() for token in own}
        self._metrics_digest = _digest(metrics_token) if metrics_token else None
        is_open = agents is None or (DEFAULT_AGENT in agents and DEFAULT_AGENT not in tokens)
        self._needs_token = bool(jwt) or not is_open or not is_loopback(self._host)
        self._anonymous = Identity(None, is_local=agents is None)

    def check_site(self, headers: Mapping[str, str]) -> None:
        """Raises `RpcError` if the Host or Origin header suggests that a foreign web page sent the request.

        The Host check stops DNS rebinding. A gateway that listens beyond loopback skips it unless --allow-host is
        given: there every request needs a token, and such a page has none.
        """
        host, origin = _host_name(f"//{headers.get('host', '')}"), headers.get("origin")
        if not (_is_loopback(host) or host in self._hosts or (not self._hosts and not _is_loopback(self._host))):
            raise RpcError(INVALID_REQUEST, "This Host isn't allowed. See --allow-host.", status=421)
        if origin is not None and origin.lower() not in self._origins and not _is_loopback(_host_name(origin)):
            raise _foreign_origin()

    def cors_headers(self, headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
        """The headers that let a page read the response. Only an origin that --allow-origin names gets them."""
        if not self._origins:
            return []
        if (origin := headers.get("origin", "")).lower() not in self._origins:
            return [_VARY]
        return [_VARY, (b"access-control-allow-origin", origin.encode("latin-1")), _EXPOSED]

    def preflight_headers(self, headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
        """Answers a browser that asks whether its page may send a request. It gives no token with that question."""
        if headers.get("origin", "").lower() not in self._origins:
            raise _foreign_origin()
        # Any header may be sent: a tool's schema can name its own, so there is no fixed list.
        wanted = headers.get("access-control-request-headers", "")
        return [
            (b"access-control-allow-methods", b"GET, POST, DELETE"),
            (b"access-control-allow-headers", wanted.encode("latin-1")),
            (b"access-control-allow-private-network", b"true"),
            (b"access-control-max-age", b"600"),
        ]

    def check_scraper(self, headers: Mapping[str, str]) -> None:
        """Guards /metrics. An agent's token isn't enough, because the metrics name every server and tool."""
        is_open = self._metrics_digest is None and _is_loopback(self._host)
        if not is_open and _digest(_bearer(headers)) != self._metrics_digest:
            raise RpcError(INVALID_REQUEST, "Give the config's `metricsToken`, as a bearer token.", status=401)

    async def identify(self, headers: Mapping[str, str], server: str | None = None) -> Identity:
        """Returns whom the token stands for. Raises `RpcError` for a bad or missing token.

        `server` is the one that the request's path names. The identity has it only if the token is confined to it.
        """
        if not (token := _bearer(headers)) or not (self._agents_by_digest or self._issuer):
            if self._needs_token:
                raise unidentified()
            return self._anonymous
        if agent := self._agents_by_digest.get(digest := _digest(token)):
            return Identity(agent)
        try:
            if self._issuer is None:
                raise BadToken("it is no agent's")
            grant = await self._issuer.grant_of(token, digest)
            if grant.servers is not None and server not in grant.servers:
                raise BadToken("its audience is one server's endpoint, and this is another path")
        except BadToken as error:
            raise RpcError(INVALID_REQUEST, f"The token is refused: {error}.", status=401) from None
        except IssuerUnreachable:
            raise RpcError(INTERNAL_ERROR, "The issuer's keys can't be read just now.", status=503) from None
        if grant.missing_scopes:
            refusal = f"denied: the token lacks the scope {' and '.join(grant.missing_scopes)}."
            raise _InsufficientScope(INVALID_REQUEST, refusal, status=403)
        return grant.identity if grant.servers is None else grant.identity._replace(server=server)

    async def voucher_for(self, token: str) -> tuple[Identity, str, float]:
        """For a page's sign-in, which keeps no token: whom it stands for, a voucher of that, and until when."""
        identity = await self.identify({"authorization": f"Bearer {token}"})
        if (digest := _digest(token)) in self._agents_by_digest or not (token and self._issuer):
            return identity, digest.hex(), math.inf
        return identity, self._issuer_mark, (await self._issuer.grant_of(token, digest)).good_until

    def still_vouches(self, voucher: str, agent: str) -> bool:
        """False once the config has lost that token, or has changed `jwt`."""
        return voucher == self._issuer_mark or self._agents_by_digest.get(bytes.fromhex(voucher)) == agent

    @property
    def _issuer_mark(self) -> str:
        return _digest(self._issuer.settings.model_dump_json()).hex() if self._issuer else ""

    def challenge(self, refusal: RpcError, headers: Mapping[str, str], path: str) -> list[tuple[bytes, bytes]]:
        """The WWW-Authenticate header, if another token would get past this refusal."""
        if isinstance(refusal, _InsufficientScope):
            params = ['error="insufficient_scope"']
        elif refusal.status == 401:
            params = ['error="invalid_token"'] if _bearer(headers) else []
        else:
            return []
        if self._issuer:
            if scopes := self._issuer.settings.scopes:
                params.append(f'scope="{" ".join(scopes)}"')
            params.append(f'resource_metadata="{self.public_url(headers)}{METADATA_PATH}{quote(path)}"')
        return [(b"www-authenticate", f"Bearer {', '.join(params)}".rstrip().encode())]

    def metadata(self, headers: Mapping[str, str], path: str) -> Json:
        """Returns the OAuth protected resource metadata (RFC 9728) for this path."""
        if self._issuer is None:
            raise RpcError(INVALID_REQUEST, "This gateway has no issuer of tokens.", status=404)
        return {
            "resource": self.public_url(headers) + quote(path),
            "authorization_servers": [self._issuer.settings.issuer],
            **({"scopes_supported": scopes} if (scopes := self._issuer.settings.scopes) else {}),
            "bearer_methods_supported": ["header"],
            "resource_name": "toolq",
        }

    def vouched_url(self, headers: Mapping[str, str]) -> str | None:
        """The gateway's URL, for a person's browser. A caller can send any Host, so only one that is named counts."""
        url = self.public_url(headers)
        if (self._issuer and self._issuer.settings.resource) or _is_loopback(host := _host_name(url)):
            return url
        return url if host in self._hosts and url.startswith("https://") else None

    def _vouched_endpoints(self, jwt: JwtSettings) -> set[str]:
        """The URLs of /mcp that the operator has named, in the config or on the command line.

        A request's Host can't be one. Whoever holds a token for another service could send that service's name in it.
        """
        if jwt.resource:
            return {f"{gateway_root(jwt.resource)}/mcp"}
        scheme = "https" if self._has_tls else "http"
        names = self._hosts | ({self._host, "localhost"} if is_loopback(self._host) else set())
        sites = {f"{scheme}://{_as_in_a_url(name)}:{self._port}" for name in names}
        sites |= {f"{each}://{_as_in_a_url(name)}" for name in self._hosts for each in (scheme, "https")}
        return {f"{site}/mcp" for site in sites} | {each for each in jwt.audience if each.endswith("/mcp")}

    def public_url(self, headers: Mapping[str, str]) -> str:
        if self._issuer and self._issuer.settings.resource:
            return gateway_root(self._issuer.settings.resource)
        scheme = "https" if self._has_tls or headers.get("x-forwarded-proto") == "https" else "http"
        return f"{scheme}://{re.sub(r'[^]A-Za-z0-9.:[-]', '', headers.get('host', ''))}"


def unidentified() -> RpcError:
    return RpcError(INVALID_REQUEST, "Give an agent's token, as `Authorization: Bearer TOKEN`.", status=401)


def trace_context(carrier: Mapping[str, object], headers: Mapping[str, str]) -> dict[str, str]:
    """The trace context in `carrier`, less any member that holds the request's token, since servers are sent it."""
    context = tracing.context_in(carrier)
    if context and (token := _bearer(headers)):
        for name in context.keys() - {"traceparent"}:
            members = str(carrier[name]).split(",")
            kept = ",".join(member for member in members if token not in member and token not in unquote(member))
            context[name] = "" if token in kept else kept
    return tracing.context_in({name: value for name, value in context.items() if value})


def _as_in_a_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _as_browsers_send(origin: str) -> str:
    origin = origin.lower().rstrip("/")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _foreign_origin() -> RpcError:
    return RpcError(INVALID_REQUEST, "This Origin isn't allowed. See --allow-origin.", status=403)


def _bearer(headers: Mapping[str, str]) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _tokens(config: Config) -> dict[str, set[str]]:
    variables = Variables(os.environ, config.plugin_folder)
    written = {name: agent.token for name, agent in (config.fleet.agents or {}).items()}
    written[_METRICS] = None if config.fleet.metrics_token is None else [config.fleet.metrics_token]
    tokens = {name: {variables.expand(token).strip() for token in own} for name, own in written.items() if own}
    if variables.missing:
        raise UsageError(f"Set the variable {min(variables.missing)}, which holds a token.")
    every = [token for own in tokens.values() for token in own]
    if not all(every) or len(set(every)) < len(every):
        raise UsageError("Each agent's token must be its own, and not empty.")
    return tokens


def _digest(token: str) -> bytes:
    """Tokens are compared by digest, so that an attacker learns nothing from how long a comparison takes."""
    return hashlib.sha256(token.encode()).digest()


_is_loopback = lru_cache(maxsize=64)(is_loopback)


@lru_cache(maxsize=64)
def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
