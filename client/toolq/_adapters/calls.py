"""Offers a fleet's tools to a model, and makes its calls, through the public methods of either client."""

import asyncio
import threading
import weakref
from collections.abc import Awaitable, Callable, Generator
from contextlib import nullcontext, suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import anyio.to_thread

from toolq._adapters.keys import Place, Run, digest
from toolq._adapters.replies import ToolReply, from_error, from_result
from toolq._arguments import Arguments
from toolq._async_client import AsyncClient
from toolq._sync_client import Client
from toolq_core.errors import BrokerUnavailable, KeyConflict, SessionLost, ToolqError
from toolq_core.names import LONGEST_NAME
from toolq_core.results import Result
from toolq_core.schemas.vendors import anthropic_schema
from toolq_core.tools import Catalog, Tool

T = TypeVar("T")
AnyClient = AsyncClient | Client
# A user's name, or a function that finds it in a framework's context.
UserOf = str | Callable[[T], str | None] | None


class Offer(NamedTuple):
    tool: Tool
    schema: dict[str, Any]


@lru_cache(maxsize=8)
def offers(catalog: Catalog) -> list[Offer]:
    """A framework serves any vendor's model, so each schema is rewritten for both of the strict ones."""
    return [
        Offer(catalog[each["name"]], anthropic_schema(each["parameters"])) for each in catalog.for_openai("responses")
    ]


class ToolsAtHand(list[T]):
    """A sync client's tools. They may be awaited all the same, so that one line serves both clients."""

    def __await__(self) -> Generator[None, None, list[T]]:
        yield from ()
        return list(self)


def acting_for(fleet: AnyClient, user: UserOf[T], context: T) -> AnyClient:
    """The client for one run. The fleet keeps each user's keys and sessions apart, so their names needn't differ."""
    name = user(context) if callable(user) else user
    return fleet if name is None else fleet.for_user(name)


async def catalog_of(fleet: AnyClient) -> Catalog:
    return await fleet.tools() if isinstance(fleet, AsyncClient) else await on_thread(fleet.tools)


async def call(
    fleet: AnyClient,
    tool: Tool,
    arguments: Arguments,
    conversation: str | Run | None,
    locate: Callable[[], Awaitable[Place | None]],
) -> ToolReply:
    """Makes a model's call. `locate` is asked only if the call needs a key, and gives None if nothing is saved.

    A run that belongs to no conversation stands in for one.

    Raises:
        BrokerUnavailable: The fleet can't be reached, and the call has a key. A resumed run will find the call by that
            key, whereas a model that was told of the error would try again under a new one.
    """
    name = conversation.name if isinstance(conversation, Run) else conversation
    session = None if name is None else _session_name(name, tool.server)
    if session and isinstance(conversation, Run):
        _close_with(conversation, fleet, session)
    is_repeatable, place = tool.repeatable, None
    try:
        if is_repeatable:  # it was when the tools were listed, which may be long ago
            catalog = await catalog_of(fleet)
            is_repeatable = tool.name in catalog and catalog[tool.name].repeatable
        place = None if is_repeatable else await locate()
        with place.run.next_key([name, place.identity], place.answered) if place else nullcontext() as key:
            return from_result(await _call(fleet, tool.name, arguments, key=key, session=session), tool)
    except ToolqError as error:
        if place and isinstance(error, BrokerUnavailable):
            raise
        if session and isinstance(error, SessionLost):
            await _close(fleet, session)
        return from_error(error, is_repeatable=is_repeatable)


def _session_name(conversation: str, server: str) -> str:
    """Each server has its own, so that closing a lost one doesn't silently end the conversation's others."""
    name = f"{conversation}/{server}"
    return name if len(name) <= LONGEST_NAME and name.isprintable() else digest(name)


async def _call(fleet: AnyClient, name: str, arguments: Arguments, **options: Any) -> Result:
    try:
        if isinstance(fleet, AsyncClient):
            return await fleet.call(name, arguments, **options)
        return await on_thread(partial(fleet.call, name, arguments, **options))
    except KeyConflict as conflict:  # the key covers what the arguments mean, so only their form differs
        earlier = str(conflict.call_id)
    return await (
        fleet.get(earlier).result() if isinstance(fleet, AsyncClient) else on_thread(fleet.get(earlier).result)
    )


async def _close(fleet: AnyClient, session: str) -> None:
    with suppress(ToolqError, RuntimeError):  # it then ends when it has been idle; the client may be closed by now
        if isinstance(fleet, AsyncClient):
            await fleet.session(session).aclose()
        else:
            await on_thread(fleet.session(session).close)


def _close_with(run: Run, fleet: AnyClient, session: str) -> None:
    """Nobody else knows the session's name, and it would keep one of the server's few slots until it has been idle."""
    loop = asyncio.get_running_loop()

    def close() -> None:  # the garbage collector calls it, on any thread
        if isinstance(fleet, Client):
            threading.Thread(target=lambda: asyncio.run(_close(fleet, session)), daemon=True).start()
        elif loop.is_running():
            loop.call_soon_threadsafe(lambda: loop.create_task(_close(fleet, session)))

    if session not in run.sessions:
        run.sessions.add(session)
        weakref.finalize(run, close).atexit = False


async def on_thread(work: Callable[[], T]) -> T:
    """It has a limiter of its own, or calls that wait for approval would use up the program's shared threads."""
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
