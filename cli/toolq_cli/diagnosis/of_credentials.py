"""Checks that the stored logins and secrets can be decrypted."""

from toolq_broker.credentials import SECRET_KEY_VARIABLE
from toolq_broker.credentials.rotation import UnderKey, count_by_key
from toolq_broker.credentials.vault import Vault
from toolq_broker.redis.link import Link
from toolq_cli.diagnosis.finding import Finding
from toolq_core.errors import UsageError


async def check(link: Link) -> list[Finding]:
    """An operator's shell needn't have the key, and then there is nothing to say."""
    if not link.address.secret_keys:
        return []
    try:
        counts = await count_by_key(Vault(link))
    except UsageError as error:
        return [Finding("fail", "credentials", "The key can't be used.", str(error))]
    if unknown := counts[UnderKey.UNKNOWN]:
        problem = f"Logins and secrets that this {SECRET_KEY_VARIABLE} can't decrypt: {unknown:,}."
        return [Finding("fail", "credentials", problem, "Add their key to it. If that is lost, connect them again.")]
    if other := counts[UnderKey.OTHER]:
        problem = f"Logins and secrets that are still under an older key: {other:,}."
        return [Finding("warn", "credentials", problem, "Run `toolq secret rotate` before you drop that key.")]
    stored = counts[UnderKey.FIRST]
    return [Finding("ok", "credentials", f"Logins and secrets, all under one key: {stored:,}.")] if stored else []
