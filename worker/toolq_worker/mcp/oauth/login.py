"""The stored logins as one worker sees them: reading one, marking it, and waiting for it to change."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

import anyio
from msgspec.structs import replace

from toolq_broker.credentials import SECRET_KEY_VARIABLE, stored_login
from toolq_broker.credentials.keyring import Undecryptable
from toolq_broker.credentials.stored_login import StoredLogin
from toolq_broker.credentials.vault import LOGIN, Action, Vault, VaultEntry
from toolq_config.launch import Launch
from toolq_core.errors import UsageError
from toolq_core.logins import needs_login
from toolq_worker.mcp.interface import NeedsLogin

log = logging.getLogger("toolq.worker")

_POLL_SECONDS = 1.0
_MOST_WANTED_SCOPES = 32
_LONGEST_SCOPE = 300


class Logins:
    """What all of a worker's logins share."""

    def __init__(self, vault: Vault, inbox: str) -> None:
        self.vault = vault
        self.inbox = inbox
        self.challenges: dict[str, Mapping[str, str]] = {}  # by URL: how it last refused a request with no token
        self.known_empty: set[VaultEntry] = set()  # the shared logins that were missing when last read
        self._changes: WeakValueDictionary[VaultEntry, asyncio.Event] = WeakValueDictionary()
        self._token_requests = 0
        self._all_stored = asyncio.Event()
        self._storing: set[anyio.CancelScope] = set()
        self._has_stopped = False

    def of(self, launch: Launch, user: str | None = None) -> "Login | None":
        """The login for a connection that serves `user`, or None if the server takes none.

        Its tokens are added to `launch.mask`, which keeps only a few. So give each user a `Launch` of their own.
        """
        settings = launch.settings
        # One user's wrong secret must not be made up for by a login that all share.
        if not settings.takes_login or (launch.user_needs and not settings.login):
            return None
        if launch.transport == "websocket" and not settings.oauth:  # its worker is spared the SDK
            return None
        return Login(self, launch, user if settings.login == "user" else None)

    def next_change(self, entry: VaultEntry) -> asyncio.Event:
        """An event that is set when a change to this login is announced."""
        return self._changes.setdefault(entry, asyncio.Event())

    def notice_change(self, entry: VaultEntry) -> None:
        self.known_empty.discard(entry)
        if change := self._changes.pop(entry, None):
            change.set()

    @contextmanager
    def requesting_tokens(self) -> Iterator[None]:
        """Marks work that may spend a code or a refresh token, after which the new tokens must be stored."""
        self._token_requests += 1
        try:
            yield
        finally:
            self._token_requests -= 1
            if not self._token_requests:
                self._all_stored.set()

    @contextmanager
    def outlasting_outages(self) -> Iterator[None]:
        """Lets the storing of new tokens wait for Redis past the SDK's own time limits, until the worker stops."""
        with anyio.CancelScope(shield=not self._has_stopped) as scope:
            self._storing.add(scope)
            try:
                yield
            finally:
                self._storing.remove(scope)

    async def stop(self, timeout: float) -> None:
        """Waits for new tokens to be stored. Once this lease has ended, another worker would send a spent one."""
        with anyio.move_on_after(timeout, shield=True):
            while self._token_requests:
                self._all_stored.clear()
                await self._all_stored.wait()
        self._has_stopped = True
        for scope in self._storing:
            scope.shield = False


@dataclass
class Login:
    """The place of one user's login to one server, or of the shared one. It may be empty."""

    logins: Logins
    launch: Launch
    user: str | None

    @property
    def entry(self) -> VaultEntry:
        return VaultEntry(LOGIN, self.launch.name, self.user)

    @property
    def url(self) -> str:
        """The server's URL as OAuth knows it. A WebSocket's starts with `http`."""
        url = self.launch.settings.url or ""
        return "http" + url[2:] if url[:2].lower() == "ws" else url

    @property
    def label(self) -> str:
        """Names it in a log."""
        return f"{self.launch.name}: the login" + (f" of {self.user}" if self.user else "")

    @property
    def is_known_empty(self) -> bool:
        """If so, a server that needs no login can reconnect while the vault's Redis is down."""
        return self.entry in self.logins.known_empty

    def action(self, kind: str, **fields: str | None) -> Action:
        """An entry for the audit trail and the events."""
        return {"type": kind, "server": self.launch.name, "user": self.user, **fields}

    async def read(self) -> StoredLogin | None:
        """Raises `NeedsLogin` if something is stored that this worker can't use."""
        stored, problem = await self._read()
        if problem:
            raise self.needed(problem, None)
        return stored

    def needed(self, why: str | None, stored: StoredLogin | None) -> NeedsLogin:
        """The error for a request that can't be made with what is stored now."""
        why = why or self._problem_with_key()
        message = needs_login(self.launch.name, self.user, why)
        return NeedsLogin(message, partial(self.until_changed, stored))

    async def until_changed(self, seen: StoredLogin | None, poll_seconds: float = _POLL_SECONDS) -> StoredLogin | None:
        """Waits until the login has been made, replaced, lost, regained or removed, and returns it as it is then."""
        while True:
            announced = self.logins.next_change(self.entry)
            stored, _ = await self._read()
            if _version(stored) != _version(seen):
                return stored
            with anyio.move_on_after(poll_seconds):
                await announced.wait()

    async def mark_lost(self, login_id: str, why: str, rejected_method: str | None) -> StoredLogin | None:
        """Reports the loss once, however many workers notice it."""

        def lose(old: StoredLogin) -> StoredLogin:
            return old if old.lost else replace(old, lost=why, rejected_method=rejected_method)

        stored, is_news = await self._amend(login_id, lose, self.action("login_lost", message=why))
        if is_news:
            log.warning("%s was lost: %s", self.label, why)
        return stored

    async def mark_working(self, login_id: str) -> None:
        """A server or an issuer may refuse good tokens for a while, so a lost login can come back."""
        regain = partial(replace, lost=None, rejected_method=None)
        await self._amend(login_id, regain, self.action("login_regained"))

    async def want_scopes(self, login_id: str, scopes: Sequence[str]) -> StoredLogin | None:
        """Has the next login ask for these scopes too."""

        def widen(old: StoredLogin) -> StoredLogin:
            wanted = dict.fromkeys(scope for scope in (*old.wanted_scopes, *scopes) if len(scope) <= _LONGEST_SCOPE)
            return replace(old, wanted_scopes=tuple(wanted)[-_MOST_WANTED_SCOPES:])

        return (await self._amend(login_id, widen))[0]

    async def _read(self) -> tuple[StoredLogin | None, str | None]:
        """Returns the login, or else what is wrong with the stored one, if there is one."""
        stored, problem = await self._read_vault()
        is_empty = not (stored or problem or self.user)
        (self.logins.known_empty.add if is_empty else self.logins.known_empty.discard)(self.entry)
        return stored, problem

    async def _read_vault(self) -> tuple[StoredLogin | None, str | None]:
        vault = self.logins.vault
        if problem := self._problem_with_key():
            return None, problem if await vault.has(self.entry) else None
        try:
            stored = await stored_login.read_login(vault, self.launch.name, self.user)
        except Undecryptable as error:
            return None, f"The stored one can't be read: {error}."
        if stored and stored.url != self.url:
            return None, "The stored one is for the `url` that the server had before."
        return stored, None

    def _problem_with_key(self) -> str | None:
        try:
            _ = self.logins.vault.keyring
        except UsageError:
            return f"Its worker has no usable {SECRET_KEY_VARIABLE}, so first start it with one."
        return None

    async def _amend(
        self, login_id: str, change: Callable[[StoredLogin], StoredLogin], action: Action | None = None
    ) -> tuple[StoredLogin | None, bool]:
        """Returns the login, and whether this changed it. A newer login is left alone, and None is returned."""
        vault = self.logins.vault
        while text := await vault.get(self.entry):
            if (old := StoredLogin.decode(text)).id != login_id:
                break
            if (new := change(old)) == old:
                return old, False
            if await vault.compare_and_set(self.entry, text, new.encode(), action=action):
                return new, True
        return None, False


def _version(stored: StoredLogin | None) -> object:
    return stored and (stored.id, stored.lost is None)
