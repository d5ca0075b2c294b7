"""Which keys the stored credentials and checkpoints are under, and moving them all to the first one."""

import asyncio
from collections import Counter
from contextlib import aclosing, suppress
from enum import Enum, auto

from toolq_broker.credentials import checkpoints
from toolq_broker.credentials.keyring import Keyring, Undecryptable
from toolq_broker.credentials.vault import Action, Vault, VaultEntry

_AT_ONCE = 100


class UnderKey(Enum):
    FIRST = auto()
    OTHER = auto()
    UNKNOWN = auto()  # this process can't decrypt it


async def count_by_key(vault: Vault) -> Counter[UnderKey]:
    counts, keyring = Counter((await _survey(vault)).values()), vault.keyring
    async for call_id, record, sealed in checkpoints.stored(vault.link):
        try:
            checkpoints.unseal(keyring, call_id, record, sealed)
            counts[UnderKey.FIRST if keyring.is_under_first_key(sealed) else UnderKey.OTHER] += 1
        except Undecryptable:
            counts[UnderKey.UNKNOWN] += 1
    return counts


async def is_key_foreign(vault: Vault) -> bool:
    """Whether there are credentials, and the keys decrypt none of them."""
    keyring, has_any = vault.keyring, False
    async with aclosing(vault.entries()) as entries:
        async for entry, encrypted in entries:
            if _key_of(keyring, entry, encrypted) is not UnderKey.UNKNOWN:
                return False
            has_any = True
    return has_any


async def rotate(vault: Vault, *, by: str) -> int:
    """Encrypts under the first key whatever is under another, and returns how many it changed.

    The fleet may be running: a token that is refreshed meanwhile is never replaced by its older value.
    """
    due = [entry for entry, key in (await _survey(vault)).items() if key is UnderKey.OTHER]
    changed = 0
    while due and not changed:  # the first change carries the audit entry
        changed = await _encrypt_anew(vault, due.pop(), {"type": "key_rotated", "by": by})
    for start in range(0, len(due), _AT_ONCE):
        changed += sum(await asyncio.gather(*(_encrypt_anew(vault, each) for each in due[start : start + _AT_ONCE])))
    return changed + await _rotate_checkpoints(vault)


async def _rotate_checkpoints(vault: Vault) -> int:
    keyring, changed = vault.keyring, 0
    async for call_id, record, sealed in checkpoints.stored(vault.link):
        if not keyring.is_under_first_key(sealed):
            with suppress(Undecryptable):
                anew = checkpoints.seal(keyring, call_id, record, checkpoints.unseal(keyring, call_id, record, sealed))
                changed += await checkpoints.replace(vault.link, call_id, record, anew)
    return changed


async def _survey(vault: Vault) -> dict[VaultEntry, UnderKey]:
    keyring = vault.keyring
    return {entry: _key_of(keyring, entry, encrypted) async for entry, encrypted in vault.entries()}


def _key_of(keyring: Keyring, entry: VaultEntry, encrypted: bytes) -> UnderKey:
    try:
        keyring.decrypt(encrypted, entry.field)
    except Undecryptable:
        return UnderKey.UNKNOWN
    return UnderKey.FIRST if keyring.is_under_first_key(encrypted) else UnderKey.OTHER


async def _encrypt_anew(vault: Vault, entry: VaultEntry, action: Action | None = None) -> bool:
    with suppress(Undecryptable):  # a process with another key has just replaced it
        while (value := await vault.get(entry)) is not None:
            if await vault.compare_and_set(entry, value, value, action=action):
                return True
    return False
