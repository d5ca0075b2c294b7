"""The secrets that users set, for a server's `${user:NAME}`. Each change is audited, without the value."""

from toolq_broker.credentials.vault import SECRET, Vault, VaultEntry
from toolq_core.errors import InvalidArguments
from toolq_core.names import checked_name


async def set_secret(vault: Vault, name: str, user: str, value: str, *, by: str) -> None:
    """White space around the value is dropped, since a shell or a paste adds it unseen."""
    if not (value := value.strip()):
        raise InvalidArguments("The secret is empty.")
    if "\0" in value:
        raise InvalidArguments("The secret has a zero byte, which no header or variable can hold. Is it UTF-16?")
    await vault.put(_entry(name, user), value, action={"type": "secret_set", "secret": name, "user": user, "by": by})


async def remove_secret(vault: Vault, name: str, user: str, *, by: str) -> bool:
    """Returns whether the user had it."""
    action = {"type": "secret_removed", "secret": name, "user": user, "by": by}
    return await vault.delete(_entry(name, user), action=action)


def _entry(name: str, user: str) -> VaultEntry:
    return VaultEntry(SECRET, checked_name("secret's name", name), checked_name("user", user))
