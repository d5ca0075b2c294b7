"""The SDK's `OAuthStore`, on the vault. Only this module knows the fields that the SDK keeps to itself."""

import logging
import time
from contextlib import AbstractContextManager, nullcontext

import anyio
import msgspec
from mcp.client.oauth import StoredTokens, StoreKey
from msgspec.structs import replace

from toolq_broker.credentials.keyring import Undecryptable
from toolq_broker.credentials.stored_login import StoredLogin
from toolq_broker.credentials.vault import Action, VaultEntry
from toolq_broker.delivery.lease import has_lease
from toolq_worker.mcp.oauth.login import Login

log = logging.getLogger("toolq.worker")

_TOKENS = "tokens"
_LONGEST_STEP_SECONDS = 30 * 60
# After an outage of Redis, a live worker is without a lease for about a second.
_RECONNECT_SECONDS = 2.0


class _Lock(msgspec.Struct):
    expires_at: float


class _PrivateFields(msgspec.Struct):
    authorization_id: str
    lock: _Lock | None  # None unless a refresh is under way


class LoginStore:
    """Holds one login, and the steps towards it. What can't be decrypted counts as missing, so a login replaces it."""

    def __init__(self, login: Login, by: str | None = None) -> None:
        self.latest: StoredLogin | None = None  # as of the last read or write
        self._login = login
        self._vault = login.logins.vault
        self._by = by
        self._holds_lock = False

    async def get(self, key: StoreKey, /) -> str | None:
        if key.kind != _TOKENS:
            return await self._get(self._step(key))
        with self._patience():
            text, stored = await self._read()
        if text and stored and stored.refresher and not self._holds_lock:
            if await self._has_died(stored.refresher):
                await self._unlock(text, stored)
            elif _has_lock_expired(stored):  # its holder has waited out an outage, and is about to store new tokens
                await anyio.sleep(_RECONNECT_SECONDS)
            _, stored = await self._read()
        return _tokens_for(key, stored)

    async def compare_and_set(self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None, /) -> bool:
        if key.kind != _TOKENS:
            return await self._set_step(self._step(key), expected, value, ttl)
        with self._patience():
            return await self._set_tokens(key, expected, value)

    def _patience(self) -> AbstractContextManager[None]:
        """Under the lock, the issuer may have replaced a single-use token, and only this process has the new one."""
        return self._login.logins.outlasting_outages() if self._holds_lock else nullcontext()

    async def _set_tokens(self, key: StoreKey, expected: str | None, value: str | None) -> bool:
        entry, (text, old) = self._login.entry, await self._read()
        if _tokens_for(key, old) != expected:
            return False
        new = None if value is None else self._updated(old, value)
        encoded, action = new.encode() if new else None, self._action(old, new)
        if text is None and encoded and await self._is_undecryptable():
            await self._vault.put(entry, encoded, action=action)
        elif not await self._vault.compare_and_set(entry, text, encoded, action=action):
            return False
        self.latest, self._holds_lock = new, bool(new and new.refresher)
        return True

    def _step(self, key: StoreKey) -> VaultEntry:
        return VaultEntry(key.kind, f"{self._login.launch.name}/{key}", self._login.user)

    async def _set_step(self, step: VaultEntry, expected: str | None, value: str | None, ttl: int | None) -> bool:
        life_ms = 1000 * min(ttl or _LONGEST_STEP_SECONDS, _LONGEST_STEP_SECONDS)
        try:
            return await self._vault.compare_and_set(step, expected, value, life_ms=life_ms)
        except Undecryptable:
            await self._vault.delete(step)
            return False  # so the SDK tries again

    async def _get(self, entry: VaultEntry) -> str | None:
        try:
            return await self._vault.get(entry)
        except Undecryptable:
            return None

    async def _read(self) -> tuple[str | None, StoredLogin | None]:
        text = await self._get(self._login.entry)
        self.latest = None if text is None else StoredLogin.decode(text)
        self._holds_lock &= bool(self.latest and self.latest.refresher == self._login.logins.inbox)
        return text, self.latest

    async def _is_undecryptable(self) -> bool:
        try:
            await self._vault.get(self._login.entry)
        except Undecryptable:
            return True
        return False

    def _updated(self, old: StoredLogin | None, value: str) -> StoredLogin:
        state, private = StoredTokens.model_validate_json(value), msgspec.json.decode(value, type=_PrivateFields)
        if (tokens := state.tokens) is None:
            raise ValueError("A login needs tokens.")
        if old is None or old.id != private.authorization_id:
            issuer = tokens.authorization_server.issuer
            old = StoredLogin(private.authorization_id, state.context.server_url, issuer, "", time.time(), 0)
        return replace(
            old,
            # The SDK stops refreshing after three rejections in a minute, even if tokens worked in between.
            # `Bearer` has its own limit, which knows whether they did.
            tokens=_with(value, rejections=0),
            refreshed_at=tokens.issued_at,
            ends_at=None if tokens.refresh_token else tokens.expires_at,
            scopes=tokens.scopes,
            refresher=self._login.logins.inbox if private.lock else None,
            was_cut_short=old.was_cut_short and old.refreshed_at == tokens.issued_at,
        )

    def _action(self, old: StoredLogin | None, new: StoredLogin | None) -> Action | None:
        if old and new and old.id == new.id:
            return None
        return self._login.action("logged_in" if new else "logged_out", by=self._by)

    async def _has_died(self, worker: str) -> bool:
        if worker == self._login.logins.inbox or await has_lease(self._vault.link, worker):
            return False
        await anyio.sleep(_RECONNECT_SECONDS)
        return not await has_lease(self._vault.link, worker)

    async def _unlock(self, text: str, stored: StoredLogin) -> None:
        """The SDK would wait over a minute for a dead worker's lock to expire."""
        freed = replace(stored, tokens=_with(stored.tokens, lock=None), refresher=None, was_cut_short=True)
        if await self._vault.compare_and_set(self._login.entry, text, freed.encode()):
            log.warning("%s was being refreshed by a worker that has died", self._login.label)


def has_expired(access_token: str | None, stored: StoredLogin | None) -> bool:
    """False unless it is the token of `stored`. Issuers round times down, so a token may end a second early."""
    tokens = StoredTokens.model_validate_json(stored.tokens).tokens if stored else None
    if not tokens or tokens.expires_at is None or tokens.access_token != access_token:
        return False
    return time.time() >= tokens.expires_at - min(1, (tokens.expires_at - tokens.issued_at) / 4)


def _has_lock_expired(stored: StoredLogin) -> bool:
    lock = msgspec.json.decode(stored.tokens, type=_PrivateFields).lock
    return lock is not None and lock.expires_at <= time.time()


def _tokens_for(key: StoreKey, stored: StoredLogin | None) -> str | None:
    return stored.tokens if stored and key.context and stored.url == key.context.server_url else None


def _with(value: str, **fields: object) -> str:
    return msgspec.json.encode(msgspec.json.decode(value) | fields).decode()
