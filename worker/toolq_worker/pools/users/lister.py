"""Lists a server's tools for the catalog, through one user's connection.

Users may see different tools. So the catalog has the list of one user, whom the manifest names, and every worker lists
as that user: when its pool starts, and whenever another list suggests that the server has changed. Another user takes
over only if that one can't connect any more.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

import anyio

from toolq_broker.catalog.listings import Listings
from toolq_core.errors import BrokerUnavailable, LoginRequired, ToolqError
from toolq_core.fleet import Listing
from toolq_core.recent import Recent
from toolq_core.text import one_line
from toolq_core.tools import Tool
from toolq_core.wakeup import Wakeup
from toolq_worker.pools.connector import Credentials
from toolq_worker.pools.pooled_connection import PooledConnection
from toolq_worker.pools.users.accounts import MustWait

_CHECK_SECONDS = 1.0
# A worker is told of each credential that is stored. The search is in case that message was lost.
_SEARCH_SECONDS = 60.0
_MOST_CANDIDATES = 16
_TRIED_AT_ONCE = 4
_DIGESTS_KEPT = 4096


class Lister:
    def __init__(
        self,
        server: str,
        listings: Listings,
        connect_as: Callable[[str], Awaitable[tuple[Credentials, PooledConnection]]],
        find_users: Callable[[int], Awaitable[list[str]]],
        on_list: Callable[[str], None],
        on_change: Callable[[], None],
    ) -> None:
        self._credentials: Credentials | None = None  # with which it last listed
        self.latest: PooledConnection | None = None  # the connection that listed, which may have closed since
        self.published: dict[str, Tool] = {}  # the server's tools in the catalog
        self.problem: str | None = None
        self._server = server
        self._listings = listings
        self._connect_as = connect_as
        self._find_users = find_users
        self._on_list = on_list
        self._on_change = on_change
        self._listing: Listing | None = None
        self._has_read_listing = False
        self._reading = asyncio.Lock()
        self._is_due = True
        self._passed_over: str | None = None
        self._candidates: dict[str, None] = {}  # the next to try is the last
        self._trying: set[str] = set()
        self._search_at = 0.0
        self._seen: Recent[None] = Recent(_DIGESTS_KEPT)
        self._wakeup = Wakeup()

    @property
    def user(self) -> str | None:
        return self._credentials.user if self._credentials else None

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            while True:
                await self._read_listing()
                if self._is_due and (user := await self._next_to_try()):
                    self._trying.add(user)
                    tasks.start_soon(self._try, user)
                await self._wakeup.wait(_CHECK_SECONDS)

    async def find(self, name: str) -> Tool | None:
        """The tool as the catalog has it."""
        if name not in self.published:
            await self._read_listing()
        return self.published.get(name)

    @property
    def is_listed(self) -> bool:
        return self._listing is not None

    def connection_listed(self, credentials: Credentials, pooled: PooledConnection) -> None:
        """Hears of each connection's tools, when it opens and when they change."""
        user, digest = credentials.user, pooled.tools.published.digest
        if user == self._incumbent or (self._has_read_listing and not self._incumbent):
            self._adopt(credentials, pooled)
            return
        self._propose(user)
        if not self.latest or digest != self.latest.tools.published.digest:
            self._seen.get(digest, self._doubt)  # once for each list, since some users' will always differ

    def cares_about(self, user: str) -> bool:
        """Whether a change to the user's credentials could change what it does."""
        return self._is_due or user in (self._incumbent, self.user)

    def credentials_read(self, user: str, credentials: Credentials | None) -> None:
        """Hears what a user has stored now, which is None if something is missing."""
        if self.cares_about(user) and (credentials is None or credentials != self._credentials):
            if credentials:
                self._propose(user)
            self._doubt()
            self._wakeup.set()

    @property
    def _incumbent(self) -> str | None:
        """The user whose list the catalog has, or is about to have."""
        listed_by = self._listing and self._listing.listed_by
        return listed_by if listed_by and listed_by != self._passed_over else self.user

    def _doubt(self) -> None:
        self._is_due = True

    def _propose(self, user: str) -> None:
        self._candidates.pop(user, None)
        self._candidates[user] = None
        if len(self._candidates) > _MOST_CANDIDATES:
            del self._candidates[next(iter(self._candidates))]

    def _adopt(self, credentials: Credentials, pooled: PooledConnection) -> None:
        before = self.latest and self.latest.tools
        self._credentials, self.latest, self.problem, self._is_due = credentials, pooled, None, False
        if self._passed_over == credentials.user:
            self._passed_over = None
        if pooled.tools is not before:
            self._on_list(pooled.tools.published.digest)
        self._on_change()

    async def _read_listing(self) -> None:
        async with self._reading:
            await self._follow(await self._listings.of(self._server))

    async def _follow(self, listing: Listing | None) -> None:
        before = self._listing
        if listing and listing.digest != (before and before.digest):
            if (tools := await self._listings.tools_in(listing)) is None:
                return  # a newer list has replaced it
            self.published = tools
            self._on_list(listing.digest)
            self._on_change()
        elif not listing:
            self.published = {}
        self._listing, self._has_read_listing = listing, True
        if not listing or listing.listed_by != self._passed_over:
            self._passed_over = None
        own = self.latest and self.latest.tools.published.digest, self.user
        if listing and listing != before and (listing.digest, listing.listed_by) != own:
            self._doubt()

    async def _next_to_try(self) -> str | None:
        if incumbent := self._incumbent:
            return None if incumbent in self._trying else incumbent
        if time.monotonic() >= self._search_at:
            self._candidates = dict.fromkeys(await self._find_users(_MOST_CANDIDATES)) | self._candidates
            self._search_at = time.monotonic() + _SEARCH_SECONDS
        while self._candidates and len(self._trying) < _TRIED_AT_ONCE:
            if (user := self._candidates.popitem()[0]) not in self._trying:
                return user
        return None

    async def _try(self, user: str) -> None:
        try:
            credentials, pooled = await self._connect_as(user)
        except (MustWait, ToolqError) as error:
            self._note_failure(user, error)
        else:
            if self._is_due and self._incumbent in (None, user):
                self._adopt(credentials, pooled)
        finally:
            self._trying.remove(user)

    def _note_failure(self, user: str, error: Exception) -> None:
        if not self._is_due:
            return
        if user == self._incumbent and not isinstance(error, MustWait | BrokerUnavailable):
            if user == self.user:
                self._credentials = self.latest = None
                self._on_change()
            if self._listing and user == self._listing.listed_by:
                self._passed_over = user
            self._search_at = 0.0
            self._wakeup.set()
        if not isinstance(error, LoginRequired):
            self._candidates = {user: None} | self._candidates
        if not self.is_listed:
            self.problem = one_line(f"its tools couldn't be listed as user {user!r}: {error}", 1000)
            self._on_change()
