"""Who may use the gateway, and as which agent."""

import hashlib
import os
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

from mcp_types import INVALID_REQUEST

from toolq_config.loading import Config
from toolq_config.variables import Variables
from toolq_core.errors import UsageError
from toolq_core.network import is_loopback
from toolq_gateway.exchange import RpcError


class Access:
    def __init__(self, host: str, allowed_hosts: Collection[str], allowed_origins: Collection[str]) -> None:
        self._host = host
        self._hosts = {name.lower() for name in allowed_hosts}
        self._origins = {origin.lower().rstrip("/") for origin in allowed_origins}
        self._agents_by_digest: dict[bytes, str] = {}
        self._needs_token = True

    @property
    def has_tokens(self) -> bool:
        return bool(self._agents_by_digest)

    def configure(self, config: Config | None) -> None:
        agents = config.fleet.agents if config else {}
        variables = Variables(os.environ, config.plugin_folder) if config else None
        tokens = {name: variables.expand(agent.token) for name, agent in agents.items() if agent.token and variables}
        if variables and variables.missing:
            raise UsageError(f"Set the variable {min(variables.missing)}, which holds an agent's token.")
        if not all(tokens.values()) or len(set(tokens.values())) < len(tokens):
            raise UsageError("Each agent's token must be its own, and not empty.")
        if not tokens and not is_loopback(self._host):
            raise UsageError(f"The gateway needs authentication to listen on {self._host}. Give an agent a `token`.")
        self._agents_by_digest = {_digest(token): name for name, token in tokens.items()}
        is_open = not agents or ("default" in agents and "default" not in tokens)
        self._needs_token = not is_open or not is_loopback(self._host)

    def agent_for(self, headers: Mapping[str, str]) -> str | None:
        """Raises `RpcError` for a request that a web page may have made, or that has no right token."""
        host, origin = _host_name(f"//{headers.get('host', '')}"), headers.get("origin")
        # Beyond loopback every request has a token, which a page that rebinds a name doesn't.
        if not (is_loopback(host) or host in self._hosts or (not self._hosts and not is_loopback(self._host))):
            raise RpcError(INVALID_REQUEST, "This Host isn't allowed. See --allow-host.", status=421)
        if origin is not None and origin.lower() not in self._origins and not is_loopback(_host_name(origin)):
            raise RpcError(INVALID_REQUEST, "This Origin isn't allowed. See --allow-origin.", status=403)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        agent = self._agents_by_digest.get(_digest(token.strip())) if token and scheme.lower() == "bearer" else None
        if agent is None and (self._needs_token or (token and self.has_tokens)):
            raise RpcError(INVALID_REQUEST, "Give an agent's token, as `Authorization: Bearer TOKEN`.", status=401)
        return agent


def _digest(token: str) -> bytes:
    """Looked up by digest, so the time that a lookup takes says nothing of a token."""
    return hashlib.sha256(token.encode()).digest()


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
