"""A login as the vault holds it: the SDK's tokens, and what any process may want to know without loading the SDK."""

import time
from typing import Self

import msgspec

from toolq_broker.credentials.vault import LOGIN, Vault, VaultEntry

ENDED = "it has ended, and the issuer gave no way to refresh it"


class StoredLogin(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    id: str  # a refresh keeps it, and the next login changes it
    url: str  # of the server; the tokens are sent to no other
    issuer: str
    tokens: str  # as the SDK wrote them
    since: float  # like the other times, in seconds since the epoch
    refreshed_at: float
    ends_at: float | None = None  # if it has no refresh token
    scopes: tuple[str, ...] = ()
    wanted_scopes: tuple[str, ...] = ()  # a call was refused for lack of these, so the next login asks for them
    lost: str | None = None  # why it no longer works
    rejected_method: str | None = None  # if it is lost because the server rejected this, after a good handshake
    refresher: str | None = None  # the inbox of the worker that is refreshing it
    was_cut_short: bool = False  # a worker died while refreshing it, so its refresh token may be spent

    @classmethod
    def decode(cls, text: str) -> Self:
        return msgspec.json.decode(text, type=cls)

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @property
    def has_expired(self) -> bool:
        return self.ends_at is not None and self.ends_at <= time.time()


async def read_login(vault: Vault, server: str, user: str | None) -> StoredLogin | None:
    text = await vault.get(VaultEntry(LOGIN, server, user))
    return None if text is None else StoredLogin.decode(text)
