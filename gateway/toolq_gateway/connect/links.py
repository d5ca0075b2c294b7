"""Makes and reads connect links. A link is sealed with the fleet's key, so making one stores nothing."""

import logging
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TypeVar

import msgspec

from toolq_broker.backend.accounts import named_user
from toolq_broker.credentials.keyring import Keyring, Undecryptable
from toolq_broker.credentials.vault import Vault
from toolq_config.fleet_settings import ConnectSettings
from toolq_config.loading import Config
from toolq_core.errors import Denied, LoginRequired, ToolqError, UsageError
from toolq_core.network import gateway_root
from toolq_gateway.fleet import Fleet
from toolq_gateway.identity import Identity
from toolq_gateway.ownership import find_own

log = logging.getLogger("toolq.gateway")

CONNECT_PREFIX = "/connect/"

Headers = Mapping[str, str]
S = TypeVar("S", bound=msgspec.Struct)


class ConnectLink(msgspec.Struct, frozen=True, array_like=True):
    """It is sealed as an array, to keep the URL short. So a new field goes last, and has a default."""

    id: str
    agent: str | None
    user: str
    server: str
    made: float
    expires: int
    needs_sign_in: bool  # so that a gateway whose config has no `signIn` refuses it
    session: str | None = None  # the MCP session to tell when the user has connected


class Links:
    def __init__(self, fleet: Fleet, vouched_url: Callable[[Headers], str | None] = lambda _: None) -> None:
        """`vouched_url` gives the gateway's URL from a request's headers, for a config that names none."""
        self.fleet = fleet
        self.vault = Vault(fleet.link)
        self.settings = ConnectSettings()
        self._vouched_url = vouched_url

    def configure(self, config: Config | None) -> None:
        self.settings = config.fleet.connect if config else ConnectSettings()
        if config and "connect" in config.fleet.model_fields_set and (problem := self.problem_with_key()):
            log.error("%s", problem)

    @property
    def are_for_models(self) -> bool:
        """A model can be talked into passing a link on. Whoever opens it would connect their account as its user."""
        return self.settings.sign_in is not None or self.settings.unchecked_links_to_models

    def base_url(self, headers: Headers | None) -> str:
        """The public URL of the pages, with a slash at its end."""
        if url := self.settings.url or (self._vouched_url(headers) if headers else None):
            return gateway_root(url) + CONNECT_PREFIX
        raise Denied("This gateway gives no connect links until its config has `connect.url`, its public address.")

    def url_of(self, link: ConnectLink, headers: Headers | None) -> str:
        return self.url_under(self.base_url(headers), link)

    def url_under(self, base_url: str, link: ConnectLink) -> str:
        # Chat apps leave a last `_` or `-` out of a link, so the URL doesn't end with the token.
        return f"{base_url}{self.seal(link)}/start"

    def seal(self, value: msgspec.Struct) -> str:
        return self._keyring().encrypt(msgspec.msgpack.encode(value), type(value).__name__).rstrip("=")

    def unseal(self, token: str, kind: type[S]) -> S | None:
        """Returns None unless this fleet has sealed a value of this kind."""
        with suppress(Undecryptable, msgspec.DecodeError):
            return msgspec.msgpack.decode(self._keyring().decrypt(token + "==", kind.__name__), type=kind)
        return None

    async def make(self, caller: Identity, server: str) -> ConnectLink:
        """Raises `InvalidArguments` if the agent may not reach the server, or if that takes no user's credentials."""
        user = named_user(caller.user)
        await self.fleet.accounts.needs(caller.agent, server)
        now, settings = time.time(), self.settings
        expires = round(now + settings.lifetime_ms / 1000)
        return ConnectLink(
            secrets.token_urlsafe(9), caller.agent, user, server, now, expires, settings.sign_in is not None
        )

    async def for_error(self, error: ToolqError, caller: Identity) -> ConnectLink | None:
        """The link that would mend the error, if its call lacked a credential of its user's."""
        with suppress(ToolqError):
            is_lacking = isinstance(error, LoginRequired) and error.call_id
            if is_lacking and (call := await find_own(self.fleet, caller, str(error.call_id))):
                return await self.make(caller._replace(user=call.user), call.server)
        return None

    async def attach(self, error: ToolqError, caller: Identity, headers: Headers | None) -> ToolqError:
        """Returns the error as an application gets it: with a new link, or with the reason why there is none."""
        if not (link := await self.for_error(error, caller)):
            return error
        try:
            return retold(error, error.message, self.url_of(link, headers), is_for_models=self.are_for_models)
        except Denied as refusal:
            return retold(error, f"{error.message} {refusal}", None)

    def problem_with_key(self) -> str | None:
        """Why nothing can be sealed, if that is so."""
        try:
            self._keyring()
        except Denied as refusal:
            return refusal.message
        return None

    def _keyring(self) -> Keyring:
        try:
            return self.vault.keyring
        except UsageError as error:
            raise Denied(f"This gateway can't make or open connect links, or sign anyone in. {error}") from None


def retold(error: ToolqError, message: str, url: str | None, *, is_for_models: bool = False) -> LoginRequired:
    """Makes a new error, because other callers may wait for the same call, and a link is for one."""
    told = LoginRequired(message, call_id=error.call_id, may_have_run=error.may_have_run)
    told.login_url, told.is_url_for_models = url, is_for_models
    return told
