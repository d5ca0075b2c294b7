"""Where a worker enters this folder. It imports the sandbox only once it is known to be installed."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec

from toolq_broker.credentials import SECRET_KEY_VARIABLE
from toolq_broker.credentials.keyring import Keyring
from toolq_broker.redis.link import Link
from toolq_config.launch import Launch, LaunchError
from toolq_config.script_settings import ScriptServerSettings, ScriptSettings
from toolq_worker.mcp.interface import Connection
from toolq_worker.mcp.python_tools import OwnConnection
from toolq_worker.scripts.definition import definition


def _settings_of(launch: Launch) -> ScriptSettings:
    if not isinstance(launch.settings, ScriptServerSettings):
        raise LaunchError("to run scripts, write `scripts: {}` at the top of the config")
    return launch.settings.scripts


@asynccontextmanager
async def _open(launch: Launch, link: Link) -> AsyncIterator[Connection]:
    settings = _settings_of(launch)
    if not find_spec("pydantic_monty"):
        raise LaunchError("scripts need their sandbox: run `pip install 'toolq[scripts]'`, and restart the worker")
    if not link.address.secret_keys:
        raise LaunchError(
            f"scripts need {SECRET_KEY_VARIABLE}, which protects their saved state. "
            "Give every worker the same one, such as the output of `openssl rand -hex 32`"
        )
    from toolq_worker.scripts.connection import open_connection

    async with open_connection(settings, link, Keyring.parse(link.address.secret_keys)) as connection:
        yield connection


server = OwnConnection(_open, lambda launch: [definition(_settings_of(launch))])
