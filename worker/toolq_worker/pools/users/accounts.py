"""Each user's credentials for one server, and how that server has lately treated them."""

import asyncio
import math
import shlex
import time
from collections import OrderedDict
from collections.abc import Callable

from toolq_broker.credentials.keyring import Undecryptable
from toolq_broker.credentials.vault import LOGIN, SECRET, VaultEntry
from toolq_config.launch import Launch, LaunchError
from toolq_core.errors import LoginRequired, ServerUnavailable, describe
from toolq_core.fleet import UserNeeds
from toolq_worker.mcp.oauth.login import Login, Logins
from toolq_worker.pools.connector import Connector, Credentials
from toolq_worker.pools.supervisor import backoff_ms, is_given_up

# A call that waits out a backoff comes back this often, because new credentials end the backoff.
_LONGEST_DELAY_SECONDS = 1.0
_REFUSED_CALLS_KEPT = 256


class MustWait(Exception):
    """The call can't start now, for a reason of its user's alone. It goes back to Redis, and keeps no slot."""

    def __init__(self, cause: str, seconds: float = 0.0) -> None:
        super().__init__(cause)
        self.seconds = seconds


class Account:
    """One user's dealings with the server. It outlasts their connections, and is replaced with their credentials."""

    def __init__(self, credentials: Credentials, connector: Connector) -> None:
        self.credentials = credentials
        self.user = credentials.user
        self.connector = connector
        self.suspects = asyncio.Lock()
        self.is_refused = False  # whether the server turned its latest connection away
        self._paused_until = 0.0
        self._refusals: dict[str, int] = {}  # by call
        self._failures = 0  # in a row
        self._retry_at = 0.0
        self._is_disabled = False
        self._last_error = ""

    def pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    def count_refusal(self, call_id: str) -> int:
        """Returns how often the call was refused here. Its deliveries count its other waits too."""
        count = self._refusals[call_id] = self._refusals.pop(call_id, 0) + 1
        if len(self._refusals) > _REFUSED_CALLS_KEPT:
            del self._refusals[next(iter(self._refusals))]
        return count

    def require_unpaused(self) -> None:
        if (left := self._paused_until - time.monotonic()) > 0:
            raise MustWait("the server asked its user to wait", left)

    def require_not_backing_off(self) -> None:
        if (left := self._retry_at - time.monotonic()) <= 0:
            return
        cause = f"the connection of user {self.user!r} failed: {self._last_error}"
        if self._is_disabled:
            server = self.connector.launch.name
            message = f"Server {server!r} is unavailable, because {cause}. Check the user's credentials."
            raise ServerUnavailable(message, retry_after=left if left < math.inf else None)
        raise MustWait(cause, min(left, _LONGEST_DELAY_SECONDS))

    def note_failure(self, error: BaseException, *, lasted: float) -> str:
        """Backs off as a shared connection would after one that lasted this many seconds. Returns the cause."""
        settings = self.connector.launch.settings
        policy, self._last_error = settings.reconnect, self.connector.launch.clean(describe(error))
        self._failures = 1 if self._is_disabled or lasted * 1000 >= policy.max_delay_ms else self._failures + 1
        self._is_disabled = is_given_up(policy, self._failures, error)
        delay_ms = settings.retry_disabled_after_ms if self._is_disabled else backoff_ms(policy, self._failures)
        self._retry_at = time.monotonic() + (delay_ms or math.inf) / 1000
        return self._last_error


class Accounts:
    """Reads a user's credentials for each call, so that a change holds from the next call on, on every worker."""

    def __init__(
        self, launch: Launch, needs: UserNeeds, logins: Logins, connector_of: Callable[[Launch], Connector], most: int
    ) -> None:
        self._launch = launch
        self._needs = needs
        self._logins = logins
        self._connector_of = connector_of
        self._most = most
        self._recent: OrderedDict[str, Account] = OrderedDict()

    def is_needed(self, entry: VaultEntry) -> bool:
        if entry.kind == LOGIN:
            return self._needs.login and entry.name == self._launch.name and entry.user is not None
        return entry.kind == SECRET and entry.name in self._needs.secrets

    async def of(self, user: str | None) -> Account:
        """Raises `LoginRequired` unless the user has stored all that the server needs."""
        if user is None:
            raise LoginRequired(
                f"Server {self._launch.name!r} takes each user's own credentials, and this call names no user. "
                "Name one with `user=`, `--user` or the header Toolq-User."
            )
        try:
            credentials = await self._read(user)
            account = self._recent.get(user)
            if not account or account.credentials != credentials:
                account = self._recent[user] = self._open(credentials)
        except LoginRequired:
            self._recent.pop(user, None)
            raise
        self._recent.move_to_end(user)
        if len(self._recent) > self._most:
            self._recent.popitem(last=False)
        return account

    async def some_users(self, most: int) -> list[str]:
        """Returns users who have stored all that the server needs."""
        wanted, stored = len(self._needs.secrets) + self._needs.login, dict[str, set[VaultEntry]]()
        complete: dict[str, None] = {}
        async for entry, _ in self._logins.vault.entries():
            if entry.user and self.is_needed(entry):
                stored.setdefault(entry.user, set()).add(entry)
                if len(stored[entry.user]) == wanted:
                    complete[entry.user] = None
            if len(complete) == most:
                break
        return list(complete)

    async def _read(self, user: str) -> Credentials:
        secrets = {name: await self._get(VaultEntry(SECRET, name, user)) or "" for name in self._needs.secrets}
        missing = [VaultEntry(SECRET, name, user) for name, secret in secrets.items() if not secret]
        login = await Login(self._logins, self._launch, user).read() if self._needs.login else None
        if self._needs.login and not login:
            missing.insert(0, VaultEntry(LOGIN, self._launch.name, user))
        if missing:
            lacks = " and ".join("a login" if each.kind == LOGIN else f"the secret {each.name!r}" for each in missing)
            raise LoginRequired(f"Server {self._launch.name!r} needs {lacks} of user {user!r}. {_advice(missing)}")
        return Credentials(user, secrets, login.id if login else None)

    async def _get(self, entry: VaultEntry) -> str | None:
        try:
            return await self._logins.vault.get(entry)
        except Undecryptable as error:
            problem = f"The secret {entry.name!r} of user {entry.user!r} can't be read, because {error}."
            raise LoginRequired(f"{problem} {_advice([entry])}") from None

    def _open(self, credentials: Credentials) -> Account:
        try:
            return Account(
                credentials, self._connector_of(self._launch.for_user(credentials.user, credentials.secrets))
            )
        except LaunchError as error:
            problem = f"Server {self._launch.name!r} can't be sent what user {credentials.user!r} has set: {error}."
            raise LoginRequired(f"{problem} Set it again with `toolq secret set`.") from None


def _advice(entries: list[VaultEntry]) -> str:
    verbs = {LOGIN: ["login"], SECRET: ["secret", "set"]}
    commands = (shlex.join(["toolq", *verbs[each.kind], each.name, "--user", each.user or ""]) for each in entries)
    return f"The user can connect by a link, or an operator can run {' and '.join(f'`{each}`' for each in commands)}."
