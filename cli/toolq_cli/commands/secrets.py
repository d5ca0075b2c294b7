"""`toolq secret`: users' secrets, and the key that they are encrypted under."""

import getpass
import sys
from typing import Annotated

import typer

from toolq_broker.credentials import SECRET_KEY_VARIABLE
from toolq_cli import options
from toolq_cli.output import say
from toolq_cli.target import Target, with_target
from toolq_core.errors import ToolqError, UsageError
from toolq_core.names import operator_name

app = typer.Typer(name="secret", help="Set and remove users' secrets, and rotate the key.", no_args_is_help=True)

SecretName = Annotated[str, typer.Argument(metavar="NAME", help="As in the config's ${user:NAME}.")]
Owner = Annotated[str, typer.Option("--user", metavar="USER", help="Whose secret it is.")]


@app.command("set")
@with_target
async def set_secret(target: Target, name: SecretName, user: Owner, by: options.By = None) -> None:
    """Store a user's secret. The value is read from stdin, so it stays out of the shell's history."""
    from toolq_broker.credentials import rotation, user_secrets
    from toolq_broker.credentials.vault import LONGEST_VALUE, Vault

    vault = Vault(target.link)
    if await rotation.is_key_foreign(vault):  # a missing key is reported here, before anyone types a secret
        say(f"warning: This {SECRET_KEY_VARIABLE} decrypts none of the other credentials. Is it the workers' key?")
    await user_secrets.set_secret(vault, name, user, _read_value(LONGEST_VALUE), by=operator_name(by))
    say(f"The secret {name} is set for {user}.")


@app.command()
@with_target
async def remove(target: Target, name: SecretName, user: Owner, by: options.By = None) -> None:
    """Delete a user's secret. Their next call that needs it fails with login_required."""
    from toolq_broker.credentials import user_secrets
    from toolq_broker.credentials.vault import Vault

    if not await user_secrets.remove_secret(Vault(target.link), name, user, by=operator_name(by)):
        raise ToolqError(f"{user} has no secret {name}. See `toolq logins`.")
    say(f"The secret {name} of {user} is removed.")


@app.command()
@with_target
async def rotate(target: Target, by: options.By = None) -> None:
    """Encrypt every login, secret and open script under the first key in TOOLQ_SECRET_KEY, so the others can go."""
    from toolq_broker.credentials import rotation
    from toolq_broker.credentials.vault import Vault

    vault = Vault(target.link)
    changed = await rotation.rotate(vault, by=operator_name(by))
    counts = await rotation.count_by_key(vault)
    say(f"Encrypted anew: {changed:,}. Under the first key now: {counts[rotation.UnderKey.FIRST]:,}.")
    if unknown := counts[rotation.UnderKey.UNKNOWN]:
        raise ToolqError(f"Under a key that {SECRET_KEY_VARIABLE} lacks: {unknown:,}. Add it, and run this again.")
    if other := counts[rotation.UnderKey.OTHER]:
        raise ToolqError(f"Written under another key meanwhile: {other:,}. Give every process the same first key.")


def _read_value(longest: int) -> str:
    if sys.stdin.isatty():
        return getpass.getpass("The secret: ")
    if len(given := sys.stdin.buffer.read(longest + 1)) > longest:
        raise UsageError(f"A secret may have at most {longest:,} bytes.")
    try:
        return given.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError("The secret on stdin isn't UTF-8 text.") from None
