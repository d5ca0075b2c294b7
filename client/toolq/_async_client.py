"""The client."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Mapping
from contextlib import AbstractContextManager, aclosing, asynccontextmanager, nullcontext, suppress
from typing import Any, Self

import msgspec

from toolq._call import AsyncCall
from toolq._library import Library
from toolq._listener import RECHECK_SECONDS, Listener, OnNews
from toolq._sessions import AsyncSession
from toolq._skills import AsyncSkills
from toolq_broker import calls, streams, tracing
from toolq_broker.address import Address
from toolq_broker.calls import Submission
from toolq_broker.catalog import CatalogCache
from toolq_broker.link import Link
from toolq_broker.local import locate
from toolq_broker.skills import SkillCache
from toolq_core.arguments import Arguments as Encoded
from toolq_core.arguments import encode_arguments
from toolq_core.calls import CallContext, CallInfo, State, ToolFacts
from toolq_core.errors import BrokerUnavailable, Denied, InvalidArguments, ServerUnavailable, ToolqError
from toolq_core.events import Event
from toolq_core.results import Result
from toolq_core.skill_catalog import SKILL_TOOL
from toolq_core.tools import Catalog, Tool, server_unavailable, session_required

Arguments = Mapping[str, Any] | str | None


class AsyncClient:
    """Submits calls to a fleet and waits for them, any number at once, over two Redis connections.

    With no `redis_url` it uses TOOLQ_REDIS_URL, or else the stack that `toolq up` runs for this user. It
    rides out a Redis outage of up to `outage_timeout` seconds, and then raises `BrokerUnavailable`.
    """

    def __init__(
        self,
        redis_url: str | Address | None = None,
        *,
        agent: str | None = None,
        namespace: str | None = None,
        data_dir: str | None = None,
        outage_timeout: float = 30,
    ) -> None:
        self.agent = None if agent is None else calls.checked_name("agent", agent)
        address = redis_url if isinstance(redis_url, Address) else locate(redis_url, namespace, data_dir)
        self._link = Link(address, patience=outage_timeout)
        self._cache = CatalogCache(self._link)
        self._skill_cache = SkillCache(self._link)
        self.skills = AsyncSkills(self, self._skill_cache, self.agent)
        self._library = Library(self._cache, self._send_method)
        self._refreshing: asyncio.Task[None] | None = None
        self._fresh_as_of = (-1, 0.0)
        self._listening: Listener | None = None
        self._closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Calls that were accepted go on."""
        self._closed = True
        if self._listening:
            await self._listening.aclose()
        await self._link.aclose()

    async def tools(self) -> Catalog:
        """The tools that this agent may use. If nothing has changed, nothing is transferred and the same object
        comes back."""
        _, skills = await asyncio.gather(self._recheck(), self.skills.snapshot())
        catalog = self._cache.offering.for_agent(self.agent)
        return catalog.with_tool(skills.tool) if self._cache.manifest.policy.admits(self.agent) else catalog

    async def watch(self) -> AsyncGenerator[Catalog, None]:
        """Yields the current catalog, and then again with each new generation or change of the agent's policy."""
        seen = None
        async for _ in self._rechecks():
            catalog, manifest = await self.tools(), self._cache.manifest
            if seen != (current := (catalog.generation, manifest.offered, manifest.policy.of(self.agent))):
                seen = current
                yield catalog

    def session(self, name: str | None = None) -> AsyncSession:
        """Use it with `async with`, which closes it. By default it is a new one."""
        return AsyncSession(self, name)

    async def call(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        key: str | None = None,
        timeout: float | None = None,
        queue_timeout: float | None = None,
        priority: int = 0,
        session: str | None = None,
    ) -> Result:
        """Submits a call and waits for it. Cancelling the wait cancels the call, unless it has a `key`."""
        if name == SKILL_TOOL:  # it only reads from Redis, so it needs no queue
            await self._freshen()
            self._cache.manifest.policy.require_agent(self.agent)
            given = msgspec.json.decode(encode_arguments(arguments, self._cache.manifest.limits).json)
            return Result(await self.skills._run_tool(given), ToolFacts(SKILL_TOOL))
        submission = await self._prepare(
            name,
            arguments,
            self.agent,
            session=session,
            key=key,
            timeout=timeout,
            queue_timeout=queue_timeout,
            priority=priority,
        )
        try:
            return await self._run(submission, None)
        except asyncio.CancelledError:
            if key is None and not self._closed:
                self._link.run("cancel", id=submission.id).add_done_callback(_ignore_outcome)
            raise

    async def submit(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        key: str | None = None,
        timeout: float | None = None,
        queue_timeout: float | None = None,
        priority: int = 0,
        session: str | None = None,
        answers: Collection[str] = (),
    ) -> AsyncCall:
        """Once this returns, the call is accepted and will reach a final state.

        The same agent's calls with one `key` are one call. `timeout` is seconds of running, `queue_timeout`
        seconds of waiting, and `priority` goes from 0, the first, to 9. `answers` names the kinds of question
        that the caller will take from the server: `elicitation`, `sampling` and `roots`.
        """
        submission = await self._prepare(
            name,
            arguments,
            self.agent,
            session=session,
            key=key,
            timeout=timeout,
            queue_timeout=queue_timeout,
            priority=priority,
        )
        if answers:
            submission = submission._replace(context=CallContext({kind: {} for kind in answers}, log_level="info"))
        with _traced(submission) as submission:
            call_id, _ = await calls.submit(self._link, submission, None)
        return AsyncCall(self, call_id, submission.tool.facts)

    def get(self, call_id: str) -> AsyncCall:
        """A handle on a call that any process submitted."""
        return AsyncCall(self, calls.checked_name("call's id", call_id))

    async def resources(self, server: str | None = None) -> list[dict[str, Any]]:
        """Every server's resources, or one's. In the fleet's lists, `_meta["toolq/server"]` has each item's."""
        return await self._list("resources/list", server)

    async def resource_templates(self, server: str | None = None) -> list[dict[str, Any]]:
        return await self._list("resources/templates/list", server)

    async def prompts(self, server: str | None = None) -> list[dict[str, Any]]:
        """Under public names, made like those of tools; or one server's, under its own."""
        return await self._list("prompts/list", server)

    async def read_resource(self, uri: str, *, server: str | None = None) -> dict[str, Any]:
        return await self._request("resources/read", {"uri": uri}, server)

    async def get_prompt(
        self, name: str, arguments: Mapping[str, str] | None = None, *, server: str | None = None
    ) -> dict[str, Any]:
        return await self._request("prompts/get", {"name": name, "arguments": dict(arguments or {})}, server)

    async def complete(
        self, ref: Mapping[str, str], argument: str, value: str, *, server: str | None = None
    ) -> dict[str, Any]:
        """`ref` is MCP's: `{"type": "ref/prompt", "name": …}` or `{"type": "ref/resource", "uri": …}`."""
        return await self._request(
            "completion/complete", {"ref": dict(ref), "argument": {"name": argument, "value": value}}, server
        )

    async def calls(
        self,
        *,
        state: State | str | None = None,
        server: str | None = None,
        agent: str | None = None,
        since: float | None = None,
        limit: int | None = 100,
    ) -> list[CallInfo]:
        """The stored calls that match, the newest first. `since` is in seconds since the epoch."""
        wanted = None if state is None else State(state)
        ids = await calls.find(self._link, state=wanted, server=server, agent=agent, since=since, limit=limit)
        return await calls.read_infos(self._link, ids)

    async def events(self, after: str | None = None) -> AsyncGenerator[Event, None]:
        """The fleet's events, from now or from after an event's id. `"0"` is the oldest that is kept."""
        stream = self._link.keys.events
        after = after or await streams.end_of(self._link, stream)
        async with aclosing(streams.read(self._link, stream, after, follow=True)) as entries:
            async for entry in entries:
                yield streams.as_event(entry)

    @property
    def _listener(self) -> Listener:
        if self._closed:
            raise RuntimeError("This client is closed.")
        self._listening = self._listening or Listener(self._link)
        return self._listening

    async def _rechecks(self) -> AsyncGenerator[None, None]:
        """Yields now, and then whenever the registry may have published something."""
        with self._listener.watching() as changed:
            while not self._closed:
                yield
                await changed.wait(RECHECK_SECONDS)

    async def _recheck(self) -> None:
        """A fetch that is under way may have begun too early."""
        if self._refreshing:
            await asyncio.wait([self._refreshing])
        await self._refresh()

    async def _refresh(self) -> None:
        """Callers that come together share one fetch."""
        if self._refreshing is None:
            self._refreshing = asyncio.create_task(self._fetch_catalog())
            self._refreshing.add_done_callback(_ignore_outcome)
        await asyncio.shield(self._refreshing)

    async def _fetch_catalog(self) -> None:
        try:
            changes = self._listener.catalog_changes
            await self._cache.refresh()
            self._fresh_as_of = (changes, time.monotonic() + RECHECK_SECONDS)
        finally:
            self._refreshing = None

    async def _freshen(self) -> None:
        changes, good_until = self._fresh_as_of
        if changes != self._listener.catalog_changes or time.monotonic() > good_until:
            await self._refresh()

    async def _run(self, submission: Submission, on_news: OnNews | None) -> Result:
        with _traced(submission) as submission:
            return await self._submit_and_wait(submission, on_news)

    async def _submit_and_wait(self, submission: Submission, on_news: OnNews | None) -> Result:
        listener = self._listener
        subscriptions = listener.subscriptions
        with listener.expecting(submission.id, on_news) as waiter:
            call_id, is_new = await calls.submit(self._link, submission, listener.channel)
            call = AsyncCall(self, call_id, submission.tool.facts)
            if on_news:
                on_news(call_id, {"type": "accepted"})
            if is_new:
                listener.confirm(waiter, subscriptions=subscriptions)
                return await call._outcome(waiter)
        return await call._wait(on_news)

    async def _list(self, method: str, server: str | None) -> list[dict[str, Any]]:
        await self._freshen()
        return await self._library.list_all(self.agent, method, server)

    async def _request(self, method: str, params: dict[str, Any], server: str | None) -> dict[str, Any]:
        await self._freshen()
        if server is None:
            async with self._auditing(self.agent, method, params):
                server, params = await self._library.route(self.agent, method, params)
        return await self._send_method(self.agent, server, method, params, None)

    async def _send_method(
        self,
        agent: str | None,
        server: str,
        method: str,
        params: Mapping[str, Any],
        seconds: float | None,
        is_prepaid: bool = False,
    ) -> dict[str, Any]:
        submission = self._prepare_method(agent, server, method, params, None)
        return (
            await self._run(submission._replace(timeout=seconds, queue_timeout=seconds, is_prepaid=is_prepaid), None)
        ).raw

    @asynccontextmanager
    async def _auditing(self, agent: str | None, method: str, params: object) -> AsyncIterator[None]:
        """For a request that is denied before it has a server, and so before any worker could audit it."""
        try:
            yield
        except Denied as refusal:
            await self._audit_refusal(refusal, method, params, agent)
            raise

    def _prepare_method(
        self, agent: str | None, server: str, method: str, params: Mapping[str, Any], session: object
    ) -> Submission:
        manifest = self._cache.manifest
        if server not in manifest.listed:
            unavailable = self._cache.offering.for_agent(agent).unavailable
            raise server_unavailable(server, unavailable.get(server, "the fleet has no such server"))
        encoded = encode_arguments(params, manifest.limits)
        return self._submission(Tool.for_method(server, method), encoded, agent, session, method=method)

    async def _prepare(
        self, name: str, arguments: object, agent: str | None, *, session: object = None, **options: Any
    ) -> Submission:
        """What it refuses, a worker would too. Here the caller hears of it sooner, and takes no place in a queue."""
        cache, name = self._cache, str(name)
        await self._freshen()
        if name not in cache.offering.for_agent(agent):
            await self._recheck()
        try:
            if name == SKILL_TOOL:
                raise InvalidArguments("The skill tool answers at once, and has no call to wait for. Use `call`.")
            if not cache.stamp and not cache.offering.tools:
                raise ServerUnavailable(
                    "No catalog has been published. Start `toolq registry` and a worker, or check the namespace."
                )
            if name not in (catalog := cache.offering.for_agent(agent)):
                raise cache.offering.refusal(agent, name)
            tool = catalog[name]
            if session is None and "retry_of" not in options and cache.manifest.listed[tool.server].terms.has_sessions:
                raise session_required(tool.server)
            return self._submission(tool, encode_arguments(arguments, cache.manifest.limits), agent, session, **options)
        except ToolqError as refusal:
            await self._audit_refusal(refusal, name, arguments, agent)
            raise

    def _submission(
        self, tool: Tool, arguments: Encoded, agent: str | None, session: object, **options: Any
    ) -> Submission:
        terms = self._cache.manifest.listed[tool.server].terms
        digest = (
            calls.session_digest(agent, session, tool.server) if terms.has_sessions and session is not None else None
        )
        return Submission(calls.new_id(), tool, arguments, terms, agent, session=digest, **options)

    async def _audit_refusal(self, refusal: ToolqError, name: str, arguments: object, agent: str | None) -> None:
        encoded = None
        with suppress(ToolqError):
            encoded = encode_arguments(arguments, self._cache.manifest.limits)
        with suppress(BrokerUnavailable):
            await calls.audit_refusal(self._link, refusal, name, self._cache.offering.tools.get(name), agent, encoded)

    async def _close_session(self, agent: str | None, name: str, servers: Collection[str] | None = None) -> bool:
        await self._freshen()
        manifest = self._cache.manifest
        stateful = [server for server, listing in manifest.listed.items() if listing.terms.has_sessions]
        return await calls.close_session(self._link, agent, name, servers or [*stateful, *manifest.unavailable])


def _traced(submission: Submission) -> AbstractContextManager[Submission]:
    return tracing.calling(submission) if tracing.is_on() else nullcontext(submission)


def _ignore_outcome(future: asyncio.Future[Any]) -> None:
    if not future.cancelled():
        future.exception()
