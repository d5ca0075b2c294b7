"""What has become of the links that were spent. This is all that Redis holds of a link, and it is encrypted.

One value has the recent visits of one agent's links for one user and one server. Each user and each agent has a
limited number of attempts, so that none can use up the room that Redis has for logins under way.
"""

import time
from collections.abc import Callable
from enum import StrEnum
from typing import TypeVar

import msgspec

from toolq_broker.credentials.keyring import Undecryptable
from toolq_broker.credentials.vault import Vault, VaultEntry
from toolq_broker.storage.usage import read_usage
from toolq_core.errors import RateLimited
from toolq_gateway.connect.links import ConnectLink

T = TypeVar("T")

VISIT_SECONDS = 900  # for the browser that has spent a link to finish
_CLOCK_SKEW_SECONDS = 120
_MOST_FOR_A_USER = 30
# In each VISIT_SECONDS. That is an eighth of the vault's room for steps, and an attempt stores three at most.
_MOST_FOR_AN_AGENT = 2500
_BUDGET_FOR_AN_ATTEMPT = 400_000


class Outcome(StrEnum):
    CONNECTED = "connected"
    DECLINED = "declined"


class Visit(msgspec.Struct):
    """A spent link. It belongs to one browser, which may try again until there is an outcome."""

    browser: str
    until: float
    attempts: int = 0
    outcome: Outcome | None = None
    ended: float = 0


_ById = dict[str, Visit]


class Visits:
    def __init__(self, vault: Vault) -> None:
        self._vault = vault

    async def of(self, link: ConnectLink) -> Visit | None:
        return _decode(await self._vault.get(_entry(link))).get(link.id)

    async def attempt(self, link: ConnectLink, browser: str) -> Visit:
        """Spends the link, unless it is spent already. The visit that comes back may be another browser's.

        Raises:
            RateLimited: The user or the agent has made too many attempts.
        """

        def count(visits: _ById) -> Visit:
            visit = visits.setdefault(link.id, Visit(browser, max(link.expires, time.time() + VISIT_SECONDS)))
            if visit.browser == browser:
                visit.attempts += 1
                _require_attempts(sum(each.attempts for each in visits.values()), _MOST_FOR_A_USER)
            return visit

        count(_decode(await self._vault.get(_entry(link))))  # a user who is refused costs the agent's others nothing
        await self._count_for(link.agent)
        return await self._update(link, count)

    async def end(self, link: ConnectLink, outcome: Outcome) -> None:
        def note(visits: _ById) -> None:
            if visit := visits.get(link.id):
                visit.outcome, visit.ended = outcome, time.time()

        await self._update(link, note)

    async def outcome(self, link: ConnectLink) -> Outcome | None:
        """Calls that fail together each get a link, and their user opens only one. So that one counts for all."""
        visits = _decode(await self._vault.get(_entry(link)))
        if any(visit.outcome is Outcome.CONNECTED and visit.ended >= link.made for visit in visits.values()):
            return Outcome.CONNECTED
        return visits[link.id].outcome if link.id in visits else None

    async def note_login(self, link: ConnectLink, state: str) -> None:
        """An issuer sends the browser back with only the OAuth `state`, by which `link_of_login` finds the link."""
        entry = VaultEntry("connect-login", state)
        await self._vault.put(entry, msgspec.json.encode(link).decode(), life_ms=VISIT_SECONDS * 1000)

    async def link_of_login(self, state: str) -> ConnectLink | None:
        stored = await self._vault.get(VaultEntry("connect-login", state))
        return msgspec.json.decode(stored, type=ConnectLink) if stored else None

    async def _update(self, link: ConnectLink, change: Callable[[_ById], T]) -> T:
        while True:
            visits = _decode(stored := await self._vault.get(entry := _entry(link)))
            changed, now = change(visits), time.time()
            life = max((visit.until for visit in visits.values()), default=now) - now + _CLOCK_SKEW_SECONDS
            value = msgspec.json.encode(visits).decode()
            if await self._vault.compare_and_set(entry, stored, value, life_ms=max(1, int(life * 1000))):
                return changed

    async def _count_for(self, agent: str | None) -> None:
        budget = (await read_usage(self._vault.link, [self._vault.link])).budget
        most = max(_MOST_FOR_A_USER, min(_MOST_FOR_AN_AGENT, budget // _BUDGET_FOR_AN_ATTEMPT))
        entry = VaultEntry("connect-attempts", f"{time.time() // VISIT_SECONDS:.0f} {agent or ''}")
        while True:
            try:
                stored = await self._vault.get(entry)
            except Undecryptable:  # the fleet has a new key
                await self._vault.delete(entry)
                continue
            _require_attempts(attempts := int(stored or 0) + 1, most)
            if await self._vault.compare_and_set(entry, stored, str(attempts), life_ms=VISIT_SECONDS * 1000):
                return


def _require_attempts(attempts: int, most: int) -> None:
    if attempts > most:
        raise RateLimited("There have been too many attempts to connect.", retry_after=VISIT_SECONDS)


def _entry(link: ConnectLink) -> VaultEntry:
    return VaultEntry("connect-visits", f"{link.server}\n{link.agent or ''}", link.user)


def _decode(stored: str | None) -> _ById:
    """A visit is forgotten only when no gateway can take its link for unexpired."""
    visits = msgspec.json.decode(stored or "{}", type=_ById)
    return {name: visit for name, visit in visits.items() if visit.until + _CLOCK_SKEW_SECONDS > time.time()}
