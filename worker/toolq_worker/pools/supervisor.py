"""Keeps one connection up: connecting → connected → backoff → connecting …, disabled or login_required."""

import math
import random
import time
from collections.abc import Awaitable, Callable

import anyio

from toolq_config.server_settings import Reconnect
from toolq_core.errors import describe, root_cause
from toolq_core.fleet import ServerState
from toolq_core.loops import keep_running
from toolq_worker.mcp.interface import IssuerDown, NeedsLogin, NoLongerNeeded, ReconnectNow
from toolq_worker.process.warden import ProcessSurvived

# `await attempt(connected)` connects, calls `connected()`, and raises when the connection ends.
# `connected()` returns whether this was a reconnect.
Attempt = Callable[[Callable[[], bool]], Awaitable[None]]

_LOGIN_RETRY_SECONDS = 30.0


class Supervisor:
    def __init__(
        self,
        attempt: Attempt,
        policy: Reconnect,
        retry_disabled_ms: float | None,
        on_change: Callable[[], None],
        is_spare: Callable[[], bool] = lambda: False,
    ) -> None:
        self.state = ServerState.CONNECTING
        self.failures = 0
        self.last_error: str | None = None
        self.next_retry: float | None = None
        self._attempt = attempt
        self._policy = policy
        self._retry_disabled_ms = retry_disabled_ms
        self._on_change = on_change
        self._is_spare = is_spare
        self._connected_at = math.inf
        self._has_connected = False
        self._scope = anyio.CancelScope()

    def restart(self) -> None:
        """Ends the connection, or the wait for the next, and starts afresh."""
        self._scope.cancel()

    async def run(self) -> None:
        """Connects and reconnects, and returns only when the pool no longer needs this connection."""
        while True:
            self._scope = anyio.CancelScope()
            error = await self._connect()
            if isinstance(error, NoLongerNeeded):
                return
            if self._scope.cancel_called and not isinstance(error, ProcessSurvived):
                self.failures = 0
            elif isinstance(error, NeedsLogin):
                await self._await_login(error)
            elif not isinstance(error, ReconnectNow):
                await self._back_off(error)
                # The pool has enough other connections, so stop. It opens a new one if the backlog grows.
                if self._is_spare() and not isinstance(error, ProcessSurvived) and not self._scope.cancel_called:
                    return

    async def _connect(self) -> BaseException | None:
        self._connected_at = math.inf
        if self.state is not ServerState.LOGIN_REQUIRED:  # so its calls go on failing fast during a retry
            self._enter(ServerState.CONNECTING)
        try:
            with self._scope:
                await self._attempt(self._on_connected)
        except Exception as error:
            return root_cause(error)
        return None

    def _on_connected(self) -> bool:
        if self.state is ServerState.LOGIN_REQUIRED:
            self.last_error = None
        is_reconnect, self._has_connected, self._connected_at = self._has_connected, True, time.monotonic()
        self._enter(ServerState.CONNECTED)
        return is_reconnect

    async def _await_login(self, error: NeedsLogin) -> None:
        """It also tries again now and then, since a server may stop refusing the login that it has."""
        self.failures, self.last_error = 0, error.message
        with anyio.move_on_after(_LOGIN_RETRY_SECONDS) as self._scope:
            self._enter(ServerState.LOGIN_REQUIRED)
            await keep_running("Waiting for a login", error.until_changed)
            self.state, self.last_error = ServerState.CONNECTING, None

    async def _back_off(self, error: BaseException | None) -> None:
        policy = self._policy
        # A connection that stayed up for a while resets the count, so only a crash loop reaches `maxAttempts`.
        was_stable = (time.monotonic() - self._connected_at) * 1000 >= policy.max_delay_ms
        self.failures = 1 if was_stable else self.failures + 1
        self.last_error = describe(error) if error else "the connection ended"
        if isinstance(error, ProcessSurvived):
            state, delay_ms = ServerState.DISABLED, None
        elif self._is_spare():
            state, delay_ms = ServerState.BACKOFF, policy.max_delay_ms
        elif is_given_up(policy, self.failures, error):
            state, delay_ms = ServerState.DISABLED, self._retry_disabled_ms
        else:
            state, delay_ms = ServerState.BACKOFF, backoff_ms(policy, self.failures)
        delay = math.inf if delay_ms is None else delay_ms / 1000
        with anyio.CancelScope() as self._scope:
            self._enter(state, None if delay_ms is None else time.time() + delay)
            await anyio.sleep(delay)
        if state is ServerState.DISABLED or self._scope.cancel_called:
            self.failures = 0

    def _enter(self, state: ServerState, next_retry: float | None = None) -> None:
        self.state, self.next_retry = state, next_retry
        self._on_change()


def is_given_up(policy: Reconnect, failures: int, error: BaseException | None) -> bool:
    """Whether to disable a connection after this many failures in a row. Calls outwait an issuer that is down."""
    return not policy.enabled or (failures >= policy.max_attempts and not isinstance(error, IssuerDown))


def backoff_ms(policy: Reconnect, failures: int) -> float:
    doubled: float = policy.initial_delay_ms * 2 ** min(failures - 1, 64)
    return min(doubled, policy.max_delay_ms) * random.uniform(0.8, 1)
