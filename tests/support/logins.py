"""Logging a fleet in to a protected server."""

import subprocess
from contextlib import contextmanager

from tests.support.harness import SCRIPTS
from tests.support.servers.oauth_issuer import sign_in
from toolq_broker.credentials import logins

REDIRECT_URI = f"http://127.0.0.1:1/{logins.ISSUER_HASH}/callback"


def log_in(fleet, server, account, user=None):
    """`toolq login`, without starting a process. The person signs in to `account`."""
    url = fleet.on_vault(logins.start, server, user, REDIRECT_URI, "a browser")
    fleet.on_vault(logins.finish, server, user, sign_in(url, account), "a browser")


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
