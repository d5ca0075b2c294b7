"""Asks a worker to start, finish or revoke a login. Only workers have a server's URL, secrets, proxy and TLS files.

A request is one step in the vault, which a worker replaces with `_Taken` and then with its reply. So both are
encrypted, and nobody can forge one without the key. The workers' inboxes carry only the step's name.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec

from toolq_broker.catalog.reports import read_reports
from toolq_broker.credentials import SECRET_KEY_VARIABLE
from toolq_broker.credentials.keyring import Undecryptable
from toolq_broker.credentials.vault import Vault, VaultEntry
from toolq_broker.redis.link import Link
from toolq_core.errors import ServerUnavailable, ToolqError, error_class

REQUEST_COMMAND = "login-request"
LONGEST_WORK_SECONDS = 60.0

_TAKING_SECONDS = 10.0
_REPEAT_SECONDS = 0.5
_SHORTEST_POLL, _LONGEST_POLL = 0.01, 0.2
_LIFE_MS = 120_000


class NoHost(ServerUnavailable):
    """No worker serves the server."""


class LoginRequest(msgspec.Struct, frozen=True, tag=True):
    server: str
    user: str | None


class StartLogin(LoginRequest, frozen=True):
    redirect_uri: str
    browser: str
    is_from_terminal: bool


class FinishLogin(LoginRequest, frozen=True):
    callback_url: str
    browser: str
    by: str | None


class EndLogin(LoginRequest, frozen=True):
    by: str | None


class _Taken(msgspec.Struct, tag=True):
    pass


class _Done(msgspec.Struct, tag=True):
    value: object


class _Failed(msgspec.Struct, tag=True):
    code: str
    message: str


_decode = msgspec.json.Decoder(StartLogin | FinishLogin | EndLogin | _Taken | _Done | _Failed).decode


async def ask_a_worker(vault: Vault, request: LoginRequest) -> object:
    """Returns what the worker's handler returned, as plain JSON values, or raises what it raised."""
    entry = _entry(request.server, secrets.token_hex(16))
    await _require_host(vault.link, request.server)
    await vault.put(entry, _encode(request), life_ms=_LIFE_MS)
    try:
        reply = await _await_reply(vault, request.server, entry)
    except Undecryptable:
        advice = f"Give every process the same keys in {SECRET_KEY_VARIABLE}."
        raise ServerUnavailable(f"A worker replied under a key that this process lacks. {advice}") from None
    finally:
        await vault.delete(entry)
    if isinstance(reply, _Failed):
        raise error_class(reply.code)(reply.message)
    return reply.value


def server_of(name: str) -> str:
    """The server that the request with this name is about."""
    return name.rpartition("/")[0]


async def answer(vault: Vault, name: str, handle: Callable[[LoginRequest], Awaitable[object]]) -> None:
    """Handles a request, unless another worker has taken it. Raises if this one's key can't read it."""
    entry = _entry(*name.rpartition("/")[::2])
    text = await vault.get(entry)
    if not text or not isinstance(request := _decode(text), LoginRequest):
        return
    if not await vault.compare_and_set(entry, text, taken := _encode(_Taken()), life_ms=_LIFE_MS):
        return
    reply: _Done | _Failed = _Failed(ToolqError.code, "The worker stopped, or met an unexpected error. See its log.")
    try:
        reply = _Done(await handle(request))
    except ToolqError as error:
        reply = _Failed(error.code, error.message)
    finally:
        await vault.compare_and_set(entry, taken, _encode(reply), life_ms=_LIFE_MS)


async def _await_reply(vault: Vault, server: str, entry: VaultEntry) -> _Done | _Failed:
    tell_hosts = partial(
        vault.link.run, "credentials/tell_hosts", server=server, command=REQUEST_COMMAND, subject=entry.name
    )
    began, pause, told_at = time.monotonic(), _SHORTEST_POLL, None
    while text := await vault.get(entry):
        step, waited = _decode(text), time.monotonic() - began
        if isinstance(step, _Done | _Failed):
            return step
        if waited > _TAKING_SECONDS + LONGEST_WORK_SECONDS:
            break
        if isinstance(step, LoginRequest):
            if waited > _TAKING_SECONDS and await vault.compare_and_set(entry, text, None):
                advice = f"It needs one that is neither busy nor stopping, and has the same {SECRET_KEY_VARIABLE}."
                raise ServerUnavailable(f"No worker of {server!r} took the request. {advice}")
            if told_at is None or waited - told_at > _REPEAT_SECONDS:  # a worker may miss a message, or be busy
                told_at = waited
                await tell_hosts()
        await asyncio.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_POLL)
    raise ServerUnavailable(f"A worker of {server!r} took the request, and never replied. See `toolq logins`.")


async def _require_host(link: Link, server: str) -> None:
    _, replicas = await read_reports(link, server)
    if not any(replica.identity for replica in replicas):  # a removed server has none, nor has one with a bad config
        problem = next((f": {replica.last_error}" for replica in replicas if replica.last_error), "")
        raise NoHost(f"No worker serves {server!r}{problem}. See `toolq status`.")


def _entry(server: str, token: str) -> VaultEntry:
    return VaultEntry("request", f"{server}/{token}")


def _encode(step: msgspec.Struct) -> str:
    return msgspec.json.encode(step).decode()
