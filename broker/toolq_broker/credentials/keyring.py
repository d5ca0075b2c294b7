"""Encryption under TOOLQ_SECRET_KEY. The keys stay in the process, and never enter Redis."""

import os
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from toolq_broker.credentials import SECRET_KEY_VARIABLE
from toolq_core.errors import UsageError

_FORMAT = b"\x01"
_SHORTEST_KEY = 16
_NONCE_BYTES = 12
_KEY_ID_BYTES = 4
_HEAD_BYTES = len(_FORMAT) + _KEY_ID_BYTES


class Undecryptable(Exception):
    """A value was encrypted under another key or for another purpose, or has been altered."""


class Keyring:
    """The first key encrypts, and each of them decrypts. So a fleet can change its key while it runs.

    An encrypted value is URL-safe text. It holds the format's number, the key's id, a nonce and the AES-GCM ciphertext.
    """

    def __init__(self, keys: Sequence[str]) -> None:
        if not keys or min(map(len, keys)) < _SHORTEST_KEY:
            raise UsageError(
                f"Each key in {SECRET_KEY_VARIABLE} must have at least {_SHORTEST_KEY} characters. "
                "Make one with `openssl rand -hex 32`."
            )
        self._ciphers = dict(map(_derive, keys))
        self._first = next(iter(self._ciphers))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads one key, or several with commas between them."""
        return cls([key for part in text.split(",") if (key := part.strip())])

    def encrypt(self, plain: bytes, purpose: str) -> str:
        """The result decrypts only for the same `purpose`, so it is of no use in another value's place."""
        nonce = os.urandom(_NONCE_BYTES)
        ciphertext = self._ciphers[self._first].encrypt(nonce, plain, purpose.encode())
        return urlsafe_b64encode(self._first + nonce + ciphertext).decode()

    def decrypt(self, encrypted: str | bytes, purpose: str) -> bytes:
        head, rest = _split(encrypted)
        if cipher := self._ciphers.get(head):
            with suppress(InvalidTag, ValueError):
                return cipher.decrypt(rest[:_NONCE_BYTES], rest[_NONCE_BYTES:], purpose.encode())
        elif head.startswith(_FORMAT):
            raise Undecryptable(f"it is encrypted under a key that this {SECRET_KEY_VARIABLE} lacks")
        raise Undecryptable("it has been altered, or a newer toolq wrote it")

    def is_under_first_key(self, encrypted: str | bytes) -> bool:
        return _split(encrypted)[0] == self._first


def _derive(key: str) -> tuple[bytes, AESGCM]:
    derived = HKDF(SHA256(), _KEY_ID_BYTES + 32, salt=None, info=b"toolq credentials").derive(os.fsencode(key))
    return _FORMAT + derived[:_KEY_ID_BYTES], AESGCM(derived[_KEY_ID_BYTES:])


def _split(encrypted: str | bytes) -> tuple[bytes, bytes]:
    try:
        decoded = urlsafe_b64decode(encrypted)
    except ValueError:
        decoded = b""
    return decoded[:_HEAD_BYTES], decoded[_HEAD_BYTES:]
