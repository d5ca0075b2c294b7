"""`toolq login`, `logout` and `logins`. A worker talks to the server, so these need none of its config."""

import asyncio
import os
import secrets
import subprocess
import sys
from contextlib import suppress
from typing import Annotated

import typer

from toolq_broker.catalog.manifests import has_registry, read_manifest
from toolq_broker.catalog.reports import read_reports
from toolq_broker.credentials import SECRET_KEY_VARIABLE
from toolq_broker.operate.status import require_server
from toolq_broker.redis.link import Link
from toolq_cli import options
from toolq_cli.callback import Callback
from toolq_cli.output import clock, print_json, print_table, print_text, say
from toolq_cli.target import Target, with_target
from toolq_core.errors import Timeout, ToolqError, UsageError
from toolq_core.names import operator_name

app = typer.Typer()

Whose = Annotated[str | None, typer.Option("--user", metavar="NAME", help="For a server with `login: user`.")]

_SIGN_IN_SECONDS = 15 * 60
_CONNECT_SECONDS = 15.0


@app.command()
@with_target
async def login(
    target: Target,
    server: options.ServerName,
    user: Whose = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the URL.")] = False,
    by: options.By = None,
) -> None:
    """Log in to a server that uses OAuth. Every worker then uses the login, with no restart."""
    from toolq_broker.credentials import logins
    from toolq_broker.credentials.vault import Vault

    await require_server(target.link, server)
    vault, terminal, callback = Vault(target.link), secrets.token_urlsafe(), Callback()
    outcome = "The login has failed. See the terminal."
    try:
        redirect_uri = f"http://127.0.0.1:{callback.port}/{logins.ISSUER_HASH}/callback"
        url = await logins.start(vault, server, user, redirect_uri, terminal, is_from_terminal=True)
        address = await _sign_in(url, callback, may_open_browser=not no_browser)
        earlier_errors = {replica.last_error for replica in (await read_reports(target.link, server))[1]}
        await logins.finish(vault, server, user, address, terminal, by=operator_name(by))
        outcome = f"toolq is logged in to {_label(server, user)}. You can close this page."
    finally:
        await callback.close(outcome)
    say(f"Logged in to {_label(server, user)}.")
    if user is None:
        await _await_connection(target.link, server, earlier_errors)


@app.command()
@with_target
async def logout(target: Target, server: options.ServerName, user: Whose = None, by: options.By = None) -> None:
    """Delete a login, and have its issuer revoke it."""
    from toolq_broker.credentials import logins
    from toolq_broker.credentials.vault import Vault

    if not (done := await logins.log_out(Vault(target.link), server, user, by=operator_name(by))):
        raise ToolqError(f"There is no login to {_label(server, user)}. See `toolq logins`.")
    if done.why_not_revoked:
        say(f"Logged out of {_label(server, user)}, but the tokens were not revoked: {done.why_not_revoked}.")
        say("toolq has deleted them. To end the grant too, withdraw it in the account's settings at the issuer.")
    else:
        say(f"Logged out of {_label(server, user)}. The issuer has revoked the tokens.")


@app.command("logins")
@with_target
async def list_logins(
    target: Target,
    user: Annotated[str | None, typer.Option("--user", metavar="NAME", help="Only this user's.")] = None,
    as_json: options.Json = False,
) -> None:
    """List the logins and the names of users' secrets, each with its state."""
    from toolq_broker.credentials.listing import list_credentials
    from toolq_broker.credentials.vault import Vault

    found = await list_credentials(Vault(target.link), user)
    if as_json:
        return print_json(found)
    rows = [
        ["login", each.server, each.user or "(shared)", each.state, each.since and clock(each.since), each.reason]
        for each in found.logins
    ]
    rows += [["secret", each.name, each.user, each.state, None, each.reason] for each in found.secrets]
    if not rows:
        return say(f"{user} has no login or secret." if user else "There are no logins or secrets.")
    print_table(["KIND", "NAME", "USER", "STATE", "SINCE", "NOTE"], rows)
    if not target.address.secret_keys:
        say(f"Set {SECRET_KEY_VARIABLE} to see their states.")
    return None


def _label(server: str, user: str | None) -> str:
    return f"{server} for {user}" if user else server


async def _sign_in(url: str, callback: Callback, *, may_open_browser: bool) -> str:
    is_listening = await callback.listen(url)
    say("Sign in at this URL:")
    print_text(url)
    if may_open_browser and _has_a_screen():
        _open_browser(url)
    condition = "If the browser is on another machine, its last page won't load." if is_listening else ""
    say(f"{condition} Paste the address that the browser ends at here, and press Enter.".lstrip())
    try:
        address = await asyncio.wait_for(callback.address(), _SIGN_IN_SECONDS)
    except TimeoutError:
        raise Timeout(f"Nobody signed in within {_SIGN_IN_SECONDS // 60} minutes.") from None
    if address is None:
        raise UsageError("This login needs the browser's address on stdin, which has ended.")
    return address


def _has_a_screen() -> bool:
    """Without one, Python would start a text browser on this terminal."""
    return sys.platform == "darwin" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))


def _open_browser(url: str) -> None:
    """From another process, since a browser may block, write to stdout, or keep the key among its variables."""
    subprocess.Popen(
        [sys.executable, "-I", "-c", "import sys, webbrowser; webbrowser.open(sys.argv[1])", url],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={name: value for name, value in os.environ.items() if not name.startswith("TOOLQ_")},
        start_new_session=True,
    )


async def _await_connection(link: Link, server: str, earlier_errors: set[str | None]) -> None:
    """Waits until the server's tools are published, so that the next command can call them, or until it fails anew."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_CONNECT_SECONDS):
            while True:
                _, replicas = await read_reports(link, server)
                if any(replica.state.is_ready or replica.user_needs for replica in replicas):
                    manifest = await read_manifest(link)
                    if server in manifest.listed or server in manifest.user_needs or not await has_registry(link):
                        return
                elif errors := {replica.last_error for replica in replicas} - earlier_errors - {None}:
                    say(f"{server} hasn't connected: {errors.pop()}")
                    return
                await asyncio.sleep(0.05)
    say(f"{server} hasn't connected yet. See `toolq status`.")
