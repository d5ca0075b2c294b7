"""Logging a fleet in to a protected server."""

import secrets
import subprocess
from contextlib import contextmanager

from tests.support.processes import SCRIPTS
from tests.support.servers.oauth_issuer import sign_in
from tests.support.servers.protected import protected_server
from tests.support.servers.stateless import LEGACY
from tests.support.waiting import until
from toolq_broker.catalog.manifests import read_manifest
from toolq_broker.credentials import logins

REDIRECT_URI = f"http://127.0.0.1:1/{logins.ISSUER_HASH}/callback"


def log_in(fleet, server, account, user=None):
    """`toolq login`, without starting a process. The person signs in to `account`."""
    url = fleet.on_vault(logins.start, server, user, REDIRECT_URI, "a browser")
    fleet.on_vault(logins.finish, server, user, sign_in(url, account), "a browser")


@contextmanager
def hosting_protected(fleet, settings=None, *, revision=LEGACY, **attributes):
    """Makes a fresh protected server the running fleet's only one. Its `name` is new, and so it has no login."""
    with protected_server(revision) as server:
        vars(server).update(attributes, name=f"wiki{secrets.token_hex(3)}")
        server.tool = f"mcp__{server.name}__{{}}".format
        fleet.configure({server.name: server.entry(**settings(server) if callable(settings) else settings or {})})
        until(lambda: len((fleet.server(server.name) or {"replicas": ()})["replicas"]) == len(fleet.workers))
        yield server
    shown = "".join(process.log for process in fleet.processes) + repr([fleet.status(), fleet.audit()])
    assert [secret for secret in server.issuer.issued if secret in shown] == []


def await_login_required(fleet, name):
    """Waits until callers know it too, and returns what the status says."""
    until(lambda: name in fleet.on_link(read_manifest).closed)
    return fleet.wait_for_state(name, "login_required")["lastError"]


@contextmanager
def login_command(fleet, *arguments, env=None):
    """Yields a running `toolq login`, whose `url` it has printed."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [SCRIPTS / "toolq", "login", *arguments, *([] if env and "BROWSER" in env else ["--no-browser"])]
    with subprocess.Popen(command, env=fleet.env | (env or {}), text=True, **pipes) as process:
        try:
            process.url = process.stdout.readline().strip()
            assert process.url, process.stderr.read()
            yield process
        finally:
            process.kill()
