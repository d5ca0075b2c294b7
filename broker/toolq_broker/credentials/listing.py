"""Who has connected what, and whether it still works. Nothing here holds a token or a secret's value."""

from enum import StrEnum

import msgspec
from msgspec.structs import replace

from toolq_broker.catalog.reports import read_reports
from toolq_broker.credentials.keyring import Undecryptable
from toolq_broker.credentials.stored_login import ENDED, StoredLogin
from toolq_broker.credentials.vault import LOGIN, NoSecretKey, Vault, VaultEntry
from toolq_core.fleet import ServerState


class CredentialState(StrEnum):
    ACTIVE = "active"
    NEEDS_SCOPES = "needs_scopes"  # it works, but some calls need more than it allows
    LOST = "lost"
    MISSING = "missing"  # a server needs a shared login, and its workers have none that they can use
    UNREADABLE = "unreadable"  # it is under another key
    UNKNOWN = "unknown"  # this process has no key


class LoginInfo(msgspec.Struct, frozen=True, rename="camel"):
    server: str
    user: str | None
    state: CredentialState
    reason: str | None = None
    issuer: str | None = None
    scopes: tuple[str, ...] = ()
    since: float | None = None
    refreshed_at: float | None = None


class SecretInfo(msgspec.Struct, frozen=True):
    name: str
    user: str | None
    state: CredentialState
    reason: str | None = None


class CredentialList(msgspec.Struct, frozen=True):
    logins: list[LoginInfo]
    secrets: list[SecretInfo]


async def list_credentials(vault: Vault, user: str | None = None) -> CredentialList:
    """Lists everyone's, or one user's."""
    stored = {entry: encrypted async for entry, encrypted in vault.entries() if user in (None, entry.user)}
    logins: dict[tuple[str, str], LoginInfo] = {}
    secrets: list[SecretInfo] = []
    for entry in sorted(stored, key=lambda each: (each.user or "", each.name)):
        text, state, reason = _open(vault, entry, stored[entry])
        if entry.kind != LOGIN:
            secrets.append(SecretInfo(entry.name, entry.user, state, reason))
        else:
            info = LoginInfo(entry.name, entry.user, state, reason)
            logins[entry.name, entry.user or ""] = _describe(info, StoredLogin.decode(text)) if text else info
    for server, error in ({} if user else await _waiting_for_login(vault)).items():
        known = logins.get((server, ""))
        if not known or known.state is CredentialState.ACTIVE:
            logins[server, ""] = LoginInfo(server, None, CredentialState.MISSING, error)
    return CredentialList([logins[key] for key in sorted(logins)], secrets)


def _open(vault: Vault, entry: VaultEntry, encrypted: bytes) -> tuple[str | None, CredentialState, str | None]:
    try:
        return vault.keyring.decrypt(encrypted, entry.field).decode(), CredentialState.ACTIVE, None
    except NoSecretKey:
        return None, CredentialState.UNKNOWN, None
    except Undecryptable as error:
        return None, CredentialState.UNREADABLE, str(error)


def _describe(info: LoginInfo, login: StoredLogin) -> LoginInfo:
    info = replace(info, issuer=login.issuer, scopes=login.scopes, since=login.since, refreshed_at=login.refreshed_at)
    if login.lost or login.has_expired:
        return replace(info, state=CredentialState.LOST, reason=login.lost or ENDED)
    if login.wanted_scopes:
        return replace(info, state=CredentialState.NEEDS_SCOPES, reason=f"it lacks {' '.join(login.wanted_scopes)}")
    return info


async def _waiting_for_login(vault: Vault) -> dict[str, str | None]:
    """The servers that no worker can serve for lack of a shared login, with what a worker says."""
    _, replicas = await read_reports(vault.link)
    served = {replica.server for replica in replicas if replica.state.is_ready}
    waiting = (replica for replica in replicas if replica.state is ServerState.LOGIN_REQUIRED)
    return {replica.server: replica.last_error for replica in waiting if replica.server not in served}
