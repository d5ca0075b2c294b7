"""The client, and its handle on one call."""

import asyncio
import time
from collections.abc import AsyncGenerator, Collection, Mapping
from contextlib import aclosing, suppress
from typing import Any, Self

import anyio
import msgspec

from toolq._library import Library
from toolq._listener import RECHECK_SECONDS, Listener, OnNews, Waiter, lost_sight_of
from toolq._skills import AsyncSkills
from toolq_broker import calls, streams
from toolq_broker.calls import Submission
from toolq_broker.catalog import CatalogCache
from toolq_broker.link import Link
from toolq_broker.local import locate
from toolq_broker.skills import SkillCache
from toolq_core.arguments import encode_arguments
from toolq_core.calls import CallContext, CallInfo, State, ToolFacts
from toolq_core.errors import BrokerUnavailable, Expired, InvalidArguments, ServerUnavailable, ToolqError, UnknownCall
from toolq_core.events import Event
from toolq_core.results import Result
from toolq_core.skill_catalog import SKILL_TOOL
from toolq_core.tools import Catalog, Tool, server_unavailable

Arguments = Mapping[str, Any] | str | None


class AsyncClient:
    """Submits calls to a fleet and waits for them, any number at once, over two Redis connections.

    With no `redis_url` it uses TOOLQ_REDIS_URL, or else the stack that `toolq up` runs for this user. It
    rides out a Redis outage of up to `outage_timeout` seconds, and then raises `BrokerUnavailable`.
    """

    def __init__(
        self,
        redis_url: str | None = None,
        *,
        agent: str | None = None,
        namespace: str | None = None,
        data_dir: str | None = None,
        outage_timeout: float = 30,
    ) -> None:
        self.agent = None if agent is None else calls.checked_name("agent", agent)
        self._link = Link(locate(redis_url, namespace, data_dir), patience=outage_timeout)
        self._cache = CatalogCache(self._link)
        self._skill_cache = SkillCache(self._link)
        self.skills = AsyncSkills(self, self._skill_cache, self.agent)
        self._library = Library(self._cache, lambda *request: self._send_method(self.agent, *request))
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
        """The current catalog. If it hasn't changed, nothing is transferred and the same object comes back."""
        if self._refreshing:
            await asyncio.wait([self._refreshing])
        _, skills = await asyncio.gather(self._refresh(), self.skills.snapshot())
        return self._cache.catalog.with_tool(skills.tool)

    async def watch(self) -> AsyncGenerator[Catalog, None]:
        """Yields the current catalog, and then each new generation."""
        seen = None
        with self._listener.watching() as changed:
            while not self._closed:
                catalog = await self.tools()
                if seen != (current := (catalog.generation, self._cache.manifest.digests)):
                    seen = current
                    yield catalog
                await changed.wait(RECHECK_SECONDS)

    async def call(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        key: str | None = None,
        timeout: float | None = None,
        queue_timeout: float | None = None,
        priority: int = 0,
    ) -> Result:
        """Submits a call and waits for it. Cancelling the wait cancels the call, unless it has a `key`."""
        if name == SKILL_TOOL:  # it only reads from Redis, so it needs no queue
            given = msgspec.json.decode(encode_arguments(arguments, self._cache.manifest.limits).json)
            return Result(await self.skills._run_tool(given), ToolFacts(SKILL_TOOL))
        submission = await self._prepare(
            name, arguments, self.agent, key=key, timeout=timeout, queue_timeout=queue_timeout, priority=priority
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
        answers: Collection[str] = (),
    ) -> "AsyncCall":
        """Once this returns, the call is accepted and will reach a final state.

        The same agent's calls with one `key` are one call. `timeout` is seconds of running, `queue_timeout`
        seconds of waiting, and `priority` goes from 0, the first, to 9. `answers` names the kinds of question
        that the caller will take from the server: `elicitation`, `sampling` and `roots`.
        """
        submission = await self._prepare(
            name, arguments, self.agent, key=key, timeout=timeout, queue_timeout=queue_timeout, priority=priority
        )
        if answers:
            submission = submission._replace(context=CallContext({kind: {} for kind in answers}, log_level="info"))
        call_id, _ = await calls.submit(self._link, submission, None)
        return AsyncCall(self, call_id, submission.tool.facts)

    def get(self, call_id: str) -> "AsyncCall":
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
        return list(filter(None, await asyncio.gather(*(calls.read_info(self._link, found) for found in ids))))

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
        return await self._library.list_all(method, server)

    async def _request(self, method: str, params: dict[str, Any], server: str | None) -> dict[str, Any]:
        await self._freshen()
        if server is None:
            server, params = await self._library.route(method, params)
        return await self._send_method(self.agent, server, method, params, None)

    async def _send_method(
        self, agent: str | None, server: str, method: str, params: Mapping[str, Any], seconds: float | None
    ) -> dict[str, Any]:
        submission = self._prepare_method(agent, server, method, params)
        return (await self._run(submission._replace(timeout=seconds, queue_timeout=seconds), None)).raw

    def _prepare_method(self, agent: str | None, server: str, method: str, params: Mapping[str, Any]) -> Submission:
        manifest = self._cache.manifest
        if server not in manifest.listed:
            raise server_unavailable(server, manifest.unavailable.get(server, "the fleet has no such server"))
        encoded, terms = encode_arguments(params, manifest.limits), manifest.listed[server].terms
        return Submission(calls.new_id(), Tool.for_method(server, method), encoded, terms, agent, method=method)

    async def _prepare(self, name: str, arguments: object, agent: str | None, **options: Any) -> Submission:
        cache = self._cache
        await self._freshen()
        if name not in cache.catalog:
            await self.tools()
        tool = None
        try:
            if name == SKILL_TOOL:
                raise InvalidArguments("The skill tool answers at once, and has no call to wait for. Use `call`.")
            if not cache.stamp and not cache.catalog:
                raise ServerUnavailable(
                    "No catalog has been published. Start `toolq registry` and a worker, or check the namespace."
                )
            tool = cache.catalog[str(name)]
            encoded = encode_arguments(arguments, cache.manifest.limits)
        except ToolqError as refusal:
            with suppress(BrokerUnavailable):
                await calls.audit_refusal(self._link, refusal, str(name), tool, agent)
            raise
        terms = cache.manifest.listed[tool.server].terms
        return Submission(calls.new_id(), tool, encoded, terms, agent, **options)


class AsyncCall:
    def __init__(self, client: AsyncClient, call_id: str, facts: ToolFacts | None = None) -> None:
        self.id = call_id
        self._client = client
        self._link = client._link
        self._facts = facts

    def __repr__(self) -> str:
        return f"<Call {self.id}>"

    async def info(self) -> CallInfo:
        if info := await calls.read_info(self._link, self.id):
            return info
        raise self._unknown()

    async def state(self) -> State:
        return (await self.info()).state

    async def result(self) -> Result:
        """Waits for the call to end. Giving up on the wait leaves the call alone."""
        return await self._wait(None)

    async def questions(self) -> dict[str, dict[str, Any]]:
        """Waits until the server asks something, and returns each open request by name. Empty once it has ended."""

        def on_news(_: str, news: dict[str, Any]) -> None:
            if news["type"] == "question":
                waiting.cancel()

        while not (questions := await calls.read_questions(self._link, self.id)):
            with anyio.CancelScope() as waiting:
                try:
                    await self._wait(on_news)
                except ToolqError:
                    await self.info()  # raises unless the error was the call's own end
                return {}
        return questions

    async def answer(self, name: str, result: Mapping[str, Any]) -> bool:
        """Gives one question its MCP result, such as `{"action": "decline"}`. False if it isn't open."""
        return await calls.answer(self._link, self.id, {name: {"result": result}}, agent=self._client.agent)

    async def late_result(self) -> Result | None:
        """What the server answered to an interrupted call, if its worker came back with that."""
        return await calls.read_late_result(self._link, self.id)

    async def cancel(self) -> bool:
        """Whether the call is now cancelled. One that has ended otherwise stays as it is."""
        if state := await calls.cancel(self._link, self.id):
            return state is State.CANCELLED
        raise self._unknown(" If a Celery message with this id is still on a queue, it won't run.")

    async def retry(self) -> "AsyncCall":
        """Runs a call that ended without a result again, as a new call. Asking twice makes only one."""
        client, info = self._client, await self.info()
        if info.retried_as:
            return client.get(info.retried_as)
        arguments, timeout, priority = await calls.read_arguments(self._link, self.id)
        if info.error is None or arguments is None:
            why = f"is {info.state}" if info.error is None else "was refused before its arguments were stored"
            raise InvalidArguments(f"Call {self.id} {why}, so it can't be retried.", call_id=self.id)
        submission = await client._prepare(
            info.tool, arguments.decode(), info.agent, timeout=timeout, priority=priority
        )
        call_id, _ = await calls.submit(self._link, submission._replace(retry_of=self.id), None)
        return client.get(call_id)

    async def events(self) -> AsyncGenerator[Event, None]:
        """This call's events, from its start to its `tool_result`."""
        info = await self.info()
        stream, after = self._link.keys.events, f"{info.created - 1}-{2**64 - 1}"
        async with aclosing(
            streams.read(self._link, stream, after, follow=not info.state.final, check=self.info)
        ) as entries:
            async for entry in entries:
                if entry.fields.get("callId") == self.id:
                    yield streams.as_event(entry)
                    if entry.fields["type"] == "tool_result":
                        return

    async def _wait(self, on_news: OnNews | None) -> Result:
        listener = self._client._listener
        with listener.expecting(self.id, on_news) as waiter:
            subscriptions = listener.subscriptions
            try:
                await listener.ask(self.id)
            except BrokerUnavailable as error:
                raise lost_sight_of(self.id, error.message) from None
            listener.confirm(waiter, subscriptions=subscriptions)
            return await self._outcome(waiter)

    async def _outcome(self, waiter: Waiter) -> Result:
        outcome = await waiter.ended
        try:
            if not outcome and (error := (await self.info()).error):
                raise error
            if result := await calls.read_result(self._link, self.id, outcome=outcome, facts=self._facts):
                return result
        except BrokerUnavailable as error:
            raise lost_sight_of(self.id, error.message) from None
        raise Expired(f"Call {self.id} ran, and its result is no longer kept.", call_id=self.id, may_have_run=True)

    def _unknown(self, advice: str = "") -> UnknownCall:
        return UnknownCall(
            f"Redis has no call {self.id}: the id is wrong, the call is past retention, or Redis lost its data."
            + advice,
            call_id=self.id,
            may_have_run=True,
        )


def _ignore_outcome(future: asyncio.Future[Any]) -> None:
    if not future.cancelled():
        future.exception()
