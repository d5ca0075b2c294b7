"""The pool of a server that takes each user's own credentials. It opens no shared connection."""

import asyncio
import time
from contextlib import suppress
from functools import partial

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from toolq_broker.catalog.reports import ToolList
from toolq_broker.credentials.vault import VaultEntry
from toolq_broker.delivery.deliveries import Capacity
from toolq_config.launch import Launch, LaunchError
from toolq_core.errors import LoginRequired
from toolq_core.fleet import Replica, ServerState, UserNeeds
from toolq_core.loops import keep_running
from toolq_core.text import Masker
from toolq_worker.mcp.dialer import Dialer
from toolq_worker.mcp.tool_threads import ToolThreads
from toolq_worker.pools.connector import Connector, Credentials
from toolq_worker.pools.pool import PoolOwner, ServerPool
from toolq_worker.pools.pooled_connection import PooledConnection
from toolq_worker.pools.session_connections import SessionConnection
from toolq_worker.pools.users.accounts import Account, Accounts, MustWait
from toolq_worker.pools.users.lister import Lister
from toolq_worker.pools.users.user_connection import UserConnection
from toolq_worker.pools.users.user_connections import UserConnections
from toolq_worker.pools.users.user_slots import UserSlots
from toolq_worker.process.open_files import allow_open_files
from toolq_worker.sandbox.bubblewrap import try_sandbox

# Connections come and go all the time, and each report makes the registry read all the fleet's.
_REPORT_SECONDS = 1.0
_FEWEST_ACCOUNTS = 1024
_SANDBOX_RETRY_SECONDS = 30.0


class PerUserPool(ServerPool):
    def __init__(self, launch: Launch, needs: UserNeeds, worker: PoolOwner, threads: ToolThreads) -> None:
        super().__init__(launch, worker, None, threads, at_startup=False)
        settings = launch.settings
        self.user_slots = UserSlots(settings)  # a session's calls take none
        most_accounts = max(_FEWEST_ACCOUNTS, 2 * settings.most_users)
        self.accounts = Accounts(launch, needs, worker.logins, self._connector_of, most_accounts)
        self.lister = Lister(
            launch.name, worker.listings, self._list_as, self.accounts.some_users, self._compare, self._report_soon
        )
        self._connections = UserConnections(
            settings, self._on_tools, lambda user: user == self.lister.user, self._report_soon
        )
        self._report_timer: asyncio.TimerHandle | None = None
        self._reported_at = 0.0
        self._shortage: str | None = None
        self._sandbox_error: str | None = None

    @property
    def slots(self) -> int:
        return self.user_slots.total

    @property
    def has_calls(self) -> bool:
        return self.user_slots.taken > 0 or super().has_calls

    @property
    def capacity(self) -> Capacity | None:
        if self._call_seen:
            return Capacity(0)
        is_taking, sessions = self.is_taking and self._has_started, self.sessions
        slots = self.user_slots.free if is_taking else 0
        free_sessions = sessions.free_sessions if sessions and is_taking else 0
        if slots or free_sessions or (sessions and sessions.open):
            rate, users = self.launch.settings.fleet_rate, self.user_slots
            return Capacity(slots, free_sessions if sessions else None, rate, users.each, users.full_users)
        return None

    async def occupy(self, account: Account) -> tuple[UserConnection, PooledConnection]:
        """Waits for a slot on the user's connection, which it opens if need be. Free the slot with `vacate`."""
        if not (self.is_taking and self._has_started):
            raise MustWait("its worker let it go")
        connection = self._connections.enter(account)
        try:
            return connection, await connection.occupy()
        except BaseException as error:
            self._connections.leave(connection)
            if isinstance(error, MustWait) and connection.is_closing:
                account.require_not_backing_off()  # which says why it closed
            raise

    def vacate(self, connection: UserConnection) -> None:
        connection.vacate()
        self._connections.leave(connection)

    def drain(self) -> None:
        super().drain()
        self._connections.close_all()

    def credential_changed(self, entry: VaultEntry) -> None:
        if not (entry.user and self._has_started and self.is_taking and self.accounts.is_needed(entry)):
            return
        if self._connections.of(entry.user) or self.lister.cares_about(entry.user):
            self._connections.tasks.start_soon(self._follow_change, entry.user)
        for session in self.sessions.of_user(entry.user) if self.sessions else ():
            self._connections.tasks.start_soon(self._end_if_changed, session, entry.user)

    def report(self) -> tuple[Replica, ToolList | None]:
        lister, connections = self.lister, list(self._connections)
        self._latest = lister.latest  # while it has none, the registry keeps the list that it has, and its user
        report, tools = super().report()
        state = ServerState.CONNECTED if connections or report.sessions else ServerState.IDLE
        if self._sandbox_error and state is ServerState.IDLE:
            state, report = ServerState.DISABLED, replace(report, last_error=self._sandbox_error)
        return replace(
            report,
            state=state if self._has_started and self.is_taking else report.state,
            tools=report.tools if tools else len(lister.published),
            listed_by=lister.user,
            connections=len(connections),
            pids=tuple(sorted(filter(None, (pooled.connection.pid for pooled in connections)))),
            problems=(*report.problems, *filter(None, [lister.problem, self._shortage])),
        ), tools

    def _open_connections(self, tasks: TaskGroup) -> None:
        name, settings = self.launch.name, self.launch.settings
        # A process has three pipes. Over HTTP, a connection has a stream, and each call in flight has a socket.
        files = settings.most_users + self.slots if settings.url else 3 * settings.most_users
        self._shortage = allow_open_files(files)
        self._connections.tasks = tasks
        tasks.start_soon(keep_running, f"{name}: closing idle connections", self._connections.close_idle)
        tasks.start_soon(keep_running, f"{name}: listing its tools", self.lister.run)
        if settings.sandbox:
            tasks.start_soon(keep_running, f"{name}: trying its sandbox", self._try_sandbox)
        self._changed()

    async def _try_sandbox(self) -> None:
        """No process starts until a user comes, and an operator should hear sooner that none can."""
        while True:
            try:
                await anyio.to_thread.run_sync(try_sandbox, self.launch, abandon_on_cancel=True)
                self._sandbox_error = None
            except LaunchError as error:
                self._sandbox_error = self.launch.clean(str(error))
            self._changed()
            if not self._sandbox_error:
                return
            await anyio.sleep(_SANDBOX_RETRY_SECONDS)

    async def _close_connections(self) -> None:
        await self._connections.all_closed()

    def _connector_of(self, launch: Launch) -> Connector:
        dialer = self.connector.dial
        assert isinstance(dialer, Dialer)  # Python tools can't have users' credentials
        log = partial(self._log_of, launch.user, launch.mask)
        return Connector(
            launch, dialer.for_user(launch, log, self._worker.logins.of(launch, launch.user)), self.connector.tables
        )

    def _log_of(self, user: str | None, mask: Masker, text: str) -> None:
        self._worker.reporter.logged(self.launch.name, f"[{user}] {mask(text)}")

    async def _list_as(self, user: str) -> tuple[Credentials, PooledConnection]:
        account = await self.accounts.of(user)
        if account.is_refused:  # only a call tries these credentials again
            raise LoginRequired("the server doesn't accept the user's credentials")
        account.require_unpaused()
        began = time.monotonic()
        connection, pooled = await self.occupy(account)
        if connection.connected_at < began:
            pooled.doubt_tools()
        self.vacate(connection)
        return account.credentials, pooled

    async def _follow_change(self, user: str) -> None:
        """The user's next call would notice the change too. This ends an idle process that has a withdrawn secret."""
        connection, credentials = self._connections.of(user), None
        with suppress(Exception):  # any error of its own is reported to that call
            credentials = (await self.accounts.of(user)).credentials
        self.lister.credentials_read(user, credentials)
        if connection and connection.account.credentials != credentials:
            connection.close()

    async def _end_if_changed(self, session: SessionConnection, user: str) -> None:
        """A session's state can't be had again, so one is left to its next call if the credentials can't be read."""
        try:
            credentials = (await self.accounts.of(user)).credentials
        except LoginRequired:
            credentials = None
        except Exception:
            return
        await session.end_unless_opened_with(credentials)

    def _on_tools(self, credentials: Credentials, pooled: PooledConnection) -> None:
        self.lister.connection_listed(credentials, pooled)
        self._report_soon()

    def _compare(self, digest: str) -> None:
        """The server's tools may have changed for everyone, so connections with another list get theirs again."""
        for pooled in self._connections:
            if pooled.tools.published.digest != digest:
                pooled.doubt_tools()

    def _report_soon(self) -> None:
        def report() -> None:
            self._report_timer, self._reported_at = None, time.monotonic()
            self._worker.reporter.changed(self.launch.name)

        if not self._report_timer:
            wait = self._reported_at + _REPORT_SECONDS - time.monotonic()
            self._report_timer = asyncio.get_running_loop().call_later(wait, report)
