"""Logging in to a server and out of it, for `toolq login` and the gateway's pages. A worker does the talking.

`user` is None for the login that the fleet shares. `browser` is a secret that only the person's browser or terminal
has, so nobody else can finish what they started. `by` is for the audit trail.

Each function raises `InvalidArguments` for a request that can't be right, `ServerUnavailable` if a worker, the server
or its issuer doesn't answer, and `ServerError` if one of the last two refuses.
"""

import msgspec

from toolq_broker.credentials.login_requests import EndLogin, FinishLogin, NoHost, StartLogin, ask_a_worker
from toolq_broker.credentials.vault import LOGIN, Vault, VaultEntry
from toolq_core.names import checked_name

ISSUER_HASH = "{issuer_hash}"


class Logout(msgspec.Struct, frozen=True):
    """A login has been deleted."""

    why_not_revoked: str | None = None  # None if the issuer has revoked its tokens


async def start(
    vault: Vault, server: str, user: str | None, redirect_uri: str, browser: str, *, is_from_terminal: bool = False
) -> str:
    """Returns the URL at which the person signs in. Its `state` and `redirect_uri` parameters describe the callback.

    Put `ISSUER_HASH` in the path of `redirect_uri`, so that one issuer can't pass off another's code as its own. For a
    terminal, a callback that the server's config names takes the place of `redirect_uri`.
    """
    return str(await ask_a_worker(vault, StartLogin(server, _checked(user), redirect_uri, browser, is_from_terminal)))


async def finish(
    vault: Vault, server: str, user: str | None, callback_url: str, browser: str, *, by: str | None = None
) -> None:
    """Stores the login, given the address that the browser was sent to. Raises `Denied` if the person declined.

    It may be called again with the same address, and then has the same outcome.
    """
    await ask_a_worker(vault, FinishLogin(server, _checked(user), callback_url, browser, by))


async def log_out(vault: Vault, server: str, user: str | None, *, by: str | None = None) -> Logout | None:
    """Deletes a login, and has its issuer revoke it if that can be done. Returns None if there is no such login."""
    entry = VaultEntry(LOGIN, server, _checked(user))
    if not await vault.has(entry):
        return None
    try:
        return msgspec.convert(await ask_a_worker(vault, EndLogin(server, user, by)), Logout)
    except NoHost:
        await vault.delete(entry, action={"type": "logged_out", "server": server, "user": user, "by": by})
        return Logout("no worker serves the server")


def _checked(user: str | None) -> str | None:
    return None if user is None else checked_name("user", user)
