"""A user's own credentials, server by server, as far as an agent may know of them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from toolq_broker.backend.live_catalog import LiveCatalog
from toolq_broker.credentials import logins
from toolq_broker.credentials.keyring import Undecryptable
from toolq_broker.credentials.stored_login import read_login
from toolq_broker.credentials.user_secrets import remove_secret
from toolq_broker.credentials.vault import SECRET, Vault, VaultEntry
from toolq_broker.redis.link import Link
from toolq_core.accounts import AccountInfo
from toolq_core.errors import Denied, InvalidArguments, UsageError
from toolq_core.fleet import UserNeeds
from toolq_core.names import agent_as_actor, checked_name, suggest


class RedisAccounts:
    def __init__(self, link: Link, catalog: LiveCatalog) -> None:
        self._vault = Vault(link)
        self._catalog = catalog

    async def list(self, agent: str | None, user: str | None) -> list[AccountInfo]:
        user, reachable = named_user(user), sorted((await self._reachable(agent)).items())
        return await asyncio.gather(*(self._describe(server, needs, user) for server, needs in reachable))

    async def connect_link(self, agent: str | None, server: str, user: str | None) -> str:
        raise Denied("Only a gateway gives connect links. Give the client its http:// or https:// URL.")

    async def disconnect(self, agent: str | None, server: str, user: str | None) -> bool:
        user, needs = named_user(user), await self.needs(agent, server)
        by = agent_as_actor(agent)
        with _needing_the_key():
            had_login = needs.login and await logins.log_out(self._vault, server, user, by=by)
        return any([had_login, *[await remove_secret(self._vault, name, user, by=by) for name in needs.secrets]])

    async def needs(self, agent: str | None, server: str) -> UserNeeds:
        """A server that the agent may not reach gets the same error as one that doesn't exist."""
        if needs := (reachable := await self._reachable(agent)).get(server):
            return needs
        unknown = f"No server that takes each user's own credentials is named {server[:200]!r}."
        raise InvalidArguments(unknown + suggest(server, list(reachable)))

    async def _reachable(self, agent: str | None) -> dict[str, UserNeeds]:
        manifest = (await self._catalog.fresh(recheck=True)).manifest
        return {name: needs for name, needs in manifest.user_needs.items() if manifest.policy.of(agent).may_reach(name)}

    async def _describe(self, server: str, needs: UserNeeds, user: str) -> AccountInfo:
        lacks_login = needs.login and not await self._has_working_login(server, user)
        lacking = [name for name in needs.secrets if not await self._vault.has(VaultEntry(SECRET, name, user))]
        return AccountInfo(server, not lacks_login and not lacking, lacks_login, tuple(lacking))

    async def _has_working_login(self, server: str, user: str) -> bool:
        with _needing_the_key(), suppress(Undecryptable):
            login = await read_login(self._vault, server, user)
            return login is not None and not login.lost and not login.has_expired
        return False


@contextmanager
def _needing_the_key() -> Iterator[None]:
    """To the caller of a gateway, a missing key is a refusal, and not a setting of its own to fix."""
    try:
        yield
    except UsageError as error:
        raise Denied(str(error)) from None


def named_user(user: str | None) -> str:
    if user is None:
        raise InvalidArguments("An account is a user's. Name one with `user=`, or with the header Toolq-User.")
    return checked_name("user", user)
