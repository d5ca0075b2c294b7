"""Servers that take each user's own secret, and setting those secrets."""

import json
from contextlib import contextmanager

from tests.support.harness import puppet
from tests.support.servers.oauth_issuer import Grant
from tests.support.servers.protected import ProtectedServer
from tests.support.servers.remote import serving
from toolq_broker.credentials.vault import SECRET, Vault, VaultEntry


def own_puppet(secret="own", **settings):
    """A puppet for each user. Their secret is its script, so one user's may misbehave."""
    return puppet(env={"OWN_SCRIPT": f"${{user:{secret}}}"}, **settings)


def set_script(fleet, user, secret="own", **script):
    """Returns the secret."""
    set_secret(fleet, user, secret, value := json.dumps({"of": user} | script))
    return value


def set_secret(fleet, user, name, value):
    fleet.on_vault(Vault.put, VaultEntry(SECRET, name, user), value)


def remove_secret(fleet, user, name="own"):
    assert fleet.on_vault(Vault.delete, VaultEntry(SECRET, name, user))


def process_of(fleet, user, server="p", **options):
    """Makes a call, and returns the pid that served it and the script that this process was given."""
    reply = json.loads(fleet.client.call(f"mcp__{server}__act", {}, user=user, **options).text)
    return reply["pid"], json.loads(reply["env"]["OWN_SCRIPT"])


class KeyedServer(ProtectedServer):
    """It takes an API key in place of a login. That of the account `ann` is `key-of-ann`."""

    def __init__(self):
        super().__init__(issuer=self)
        self.has_metadata = False

    def grant_of(self, key):
        return Grant(key.removeprefix("key-of-"), "", [], self.resource) if key.startswith("key-of-") else None

    def entry(self, **settings):
        return super().entry(headers={"Authorization": "Bearer ${user:key}"}, **settings)


@contextmanager
def keyed_server():
    with serving(KeyedServer()) as server:
        try:
            yield server
        finally:
            server.released.set()
