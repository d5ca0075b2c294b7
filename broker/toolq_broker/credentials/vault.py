"""Encrypted values in Redis. Each is bound to its entry, so one that is copied to another user's doesn't decrypt."""

import hashlib
from collections.abc import AsyncGenerator, Mapping
from functools import cached_property
from typing import NamedTuple

from toolq_broker.credentials import SECRET_KEY_VARIABLE
from toolq_broker.credentials.keyring import Keyring
from toolq_broker.redis.keys import Key
from toolq_broker.redis.link import Link
from toolq_core.errors import Overloaded, TooLarge, UsageError

LOGIN, SECRET = "login", "secret"
LONGEST_VALUE = 64 * 1024

# An entry for the audit trail and the events: its `type`, and fields such as `server`, `user` and `by`.
Action = Mapping[str, str | None]


class NoSecretKey(UsageError):
    """This process has no key, so it can neither read nor store a credential."""


class VaultEntry(NamedTuple):
    """Names a value. A login or a secret lasts until it is deleted. Any other kind is a step, which expires."""

    kind: str
    name: str  # a login's server, or a secret's name
    user: str | None = None  # None for a login that the fleet shares

    @classmethod
    def named(cls, field: str) -> "VaultEntry | None":
        match field.split("\t"):
            case [kind, name, user]:
                return cls(kind, name, user or None)
        return None

    @property
    def is_lasting(self) -> bool:
        return self.kind in (LOGIN, SECRET)

    @property
    def field(self) -> str:
        return f"{self.kind}\t{self.name}\t{self.user or ''}"


class Vault:
    """A read raises `Undecryptable` rather than take such a value for missing. A write waits for Redis's replicas."""

    def __init__(self, link: Link) -> None:
        self.link = link.home

    @cached_property
    def keyring(self) -> Keyring:
        """Raises `NoSecretKey`, or `UsageError` for a key that is too short."""
        if not (keys := self.link.address.secret_keys):
            raise NoSecretKey(
                f"Set {SECRET_KEY_VARIABLE}, the key that encrypts logins and users' secrets. "
                "Give every worker and gateway the same one, such as the output of `openssl rand -hex 32`."
            )
        return Keyring.parse(keys)

    async def get(self, entry: VaultEntry) -> str | None:
        return self._decrypt(entry, await self._read(entry))

    async def has(self, entry: VaultEntry) -> bool:
        """It needs no key."""
        return await self._read(entry) is not None

    async def put(
        self, entry: VaultEntry, value: str, *, life_ms: int | None = None, action: Action | None = None
    ) -> None:
        await self._write(entry, self._encrypt(entry, value), life_ms=life_ms, action=action)

    async def delete(self, entry: VaultEntry, *, action: Action | None = None) -> bool:
        """Returns whether there was a value. It needs no key, so it also removes one whose key is lost."""
        while stored := await self._read(entry):
            if await self._write(entry, None, expected=stored, action=action):
                return True
        return False

    async def compare_and_set(
        self,
        entry: VaultEntry,
        expected: str | None,
        value: str | None,
        *,
        life_ms: int | None = None,
        action: Action | None = None,
    ) -> bool:
        """Stores the value, or deletes for None, if `get` would return `expected`. Returns whether it did."""
        stored = await self._read(entry)
        if self._decrypt(entry, stored) != expected:
            return False
        encrypted = None if value is None else self._encrypt(entry, value)
        return await self._write(entry, encrypted, expected=stored or b"", life_ms=life_ms, action=action)

    async def entries(self) -> AsyncGenerator[tuple[VaultEntry, bytes], None]:
        """Yields each login and secret with its encrypted value, in no order, and perhaps twice. It needs no key."""
        async for pairs in self.link.pages("HSCAN", self.link.keys.credentials):
            for field, stored in pairs:
                if entry := VaultEntry.named(field.decode(errors="replace")):
                    yield entry, stored

    def _encrypt(self, entry: VaultEntry, value: str) -> str:
        if len(plain := value.encode()) > LONGEST_VALUE:
            raise TooLarge(f"A {entry.kind} may have at most {LONGEST_VALUE:,} bytes.")
        return self.keyring.encrypt(plain, entry.field)

    def _decrypt(self, entry: VaultEntry, stored: bytes | None) -> str | None:
        keyring = self.keyring  # a missing key is reported even if nothing is stored yet
        return None if stored is None else keyring.decrypt(stored, entry.field).decode()

    def _step_key(self, entry: VaultEntry) -> Key:
        return self.link.keys.login_step + _digest(entry)

    async def _read(self, entry: VaultEntry) -> bytes | None:
        command = (
            ("HGET", self.link.keys.credentials, entry.field) if entry.is_lasting else ("GET", self._step_key(entry))
        )
        stored: bytes | None = await self.link.command(*command)
        return stored

    async def _write(
        self,
        entry: VaultEntry,
        encrypted: str | None,
        *,
        expected: bytes | None = None,
        life_ms: int | None = None,
        action: Action | None = None,
    ) -> bool:
        if encrypted and entry.is_lasting == bool(life_ms):
            raise ValueError("Only a step has a lifetime, and it must have one.")
        reply = await self.link.run(
            "credentials/write",
            field=entry.field if entry.is_lasting else None,
            step=None if entry.is_lasting else _digest(entry),
            value=encrypted,
            expected=expected,
            life_ms=life_ms,
            action=action and {name: value for name, value in action.items() if value is not None},
        )
        if reply == b"full" and entry.is_lasting:
            raise Overloaded("Logins and secrets fill their share of retention.maxBytes. Raise it, or remove some.")
        if reply == b"full":
            raise Overloaded("Too many logins are under way. Try again in a few minutes.", retry_after=60)
        return bool(reply)


def _digest(entry: VaultEntry) -> str:
    return hashlib.sha256(entry.field.encode()).hexdigest()[:40]
