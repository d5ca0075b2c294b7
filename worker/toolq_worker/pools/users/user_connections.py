"""Which users have a connection to one server in this worker: at most `users.max`, and the rest wait in line."""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NoReturn

import anyio
from anyio.abc import TaskGroup

from toolq_config.server_settings import ServerSettings
from toolq_core.wakeup import Wakeup
from toolq_worker.pools.connector import Credentials
from toolq_worker.pools.pooled_connection import PooledConnection
from toolq_worker.pools.users.accounts import Account
from toolq_worker.pools.users.user_connection import UserConnection

# If a user has waited this long for room, a connection that is never idle has to give way.
_TURN_SECONDS = 3.0
# A user keeps their place in line this long while their calls are back in Redis.
_PLACE_KEPT_SECONDS = 5.0
_SWEEP_SECONDS = 1.0


class UserConnections:
    """No step for a call looks at other users' connections, unless some user waits for room."""

    tasks: TaskGroup  # the pool sets this when it starts

    def __init__(
        self,
        settings: ServerSettings,
        on_tools: Callable[[Credentials, PooledConnection], None],
        never_rests: Callable[[str], bool],
        on_change: Callable[[], None],
    ) -> None:
        self._on_tools = on_tools
        self._never_rests = never_rests
        self._on_change = on_change
        self._most = settings.most_users
        self._idle_seconds = settings.users.idle_ms / 1000
        self._current: dict[str, UserConnection] = {}  # by user: in line, or open and not closing
        self._line: dict[UserConnection, None] = {}
        self._open: set[UserConnection] = set()  # until it has closed, and its process has ended
        self._idle: dict[UserConnection, None] = {}  # the least recently used first
        self._closing: dict[str, set[UserConnection]] = {}  # by user
        self._leaving: set[UserConnection] = set()  # closing with no calls, and so about to make room
        self._gave_way_at = 0.0
        self._one_closed = Wakeup()

    def __iter__(self) -> Iterator[PooledConnection]:
        return (each.pooled for each in self._open if each.pooled)

    def of(self, user: str) -> UserConnection | None:
        return self._current.get(user)

    def enter(self, account: Account) -> UserConnection:
        """Counts a call on the user's connection, until `leave`. Raises if the user has none, and must back off."""
        connection = self._current.get(account.user)
        if connection and connection.account.credentials != account.credentials:
            connection.close()
        if not connection or connection.is_closing:
            account.require_not_backing_off()
            connection = self._current[account.user] = UserConnection(account, self._on_tools, self._on_close)
            self._line[connection] = None
        connection.calls += 1
        self._idle.pop(connection, None)
        if connection in self._line:
            self._make_room()
        return connection

    def leave(self, connection: UserConnection) -> None:
        connection.calls -= 1
        if connection.calls:
            if self._line:
                self._give_way_if_due(connection)
            return
        connection.idle_since = time.monotonic()
        if connection in self._open and connection.is_closing:
            self._leaving.add(connection)
        elif connection in self._open:
            self._idle[connection] = None
            if not self._never_rests(connection.account.user):
                connection.rest()
        if self._line:
            self._make_room()

    async def close_idle(self) -> NoReturn:
        while True:
            await anyio.sleep(min(self._idle_seconds, _SWEEP_SECONDS))
            now = time.monotonic()
            while (oldest := next(iter(self._idle), None)) and now - oldest.idle_since >= self._idle_seconds:
                oldest.close()
            for connection in list(self._line):
                if not connection.calls and now - connection.idle_since >= _PLACE_KEPT_SECONDS:
                    connection.close()

    def close_all(self) -> None:
        for connection in [*self._line, *self._open]:  # the line first, so that none of it is opened
            connection.close()

    async def all_closed(self) -> None:
        while self._open:
            await self._one_closed.wait()

    def _ready_in_line(self) -> Iterator[UserConnection]:
        """A user's old process ends before the new one starts, unless a call still runs in it. Nobody has three."""
        for connection in self._line:
            older = self._closing.get(connection.account.user, ())
            if connection.calls and len(older) <= 1 and all(each.calls for each in older):
                yield connection

    def _make_room(self) -> None:
        free = self._most - len(self._open)
        ready = list(islice(self._ready_in_line(), free + len(self._leaving) + len(self._idle)))
        for connection in ready[:free]:
            del self._line[connection]
            self._open.add(connection)
            self.tasks.start_soon(self._run, connection)
        for connection in list(islice(self._idle, max(0, len(ready) - free - len(self._leaving)))):
            connection.close()

    def _give_way_if_due(self, connection: UserConnection) -> None:
        """Closes a connection that has just ended one of several calls. Its user goes to the end of the line."""
        now = time.monotonic()
        if now - max(self._gave_way_at, connection.connected_at) < _TURN_SECONDS or self._leaving:
            return
        if (first := next(self._ready_in_line(), None)) and now - first.wanted_since >= _TURN_SECONDS:
            self._gave_way_at = now
            connection.close()

    def _on_close(self, connection: UserConnection) -> None:
        del self._current[connection.account.user]
        self._line.pop(connection, None)
        self._idle.pop(connection, None)
        if connection in self._open:
            self._closing.setdefault(connection.account.user, set()).add(connection)
            if not connection.calls:
                self._leaving.add(connection)

    async def _run(self, connection: UserConnection) -> None:
        user = connection.account.user
        await connection.run()
        self._open.remove(connection)
        self._leaving.discard(connection)
        self._closing[user].remove(connection)
        if not self._closing[user]:
            del self._closing[user]
        self._one_closed.set()
        self._on_change()
        self._make_room()
