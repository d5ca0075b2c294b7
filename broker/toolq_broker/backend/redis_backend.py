"""Each operation of `toolq_core.backend.Backend`, on Redis."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Collection, Mapping
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from msgspec.structs import replace

from toolq_broker import tracing
from toolq_broker.backend import events
from toolq_broker.backend.live_catalog import LiveCatalog
from toolq_broker.backend.requests import prepare
from toolq_broker.backend.resources import ResourceRouter
from toolq_broker.backend.skills import RedisSkills
from toolq_broker.calls import control, finding, records
from toolq_broker.calls.listener import Listener
from toolq_broker.calls.record import decode_summary, read_payload
from toolq_broker.calls.submit import Submission, submit
from toolq_broker.catalog.similarities import SimilarityMeter
from toolq_broker.redis.link import Link
from toolq_core.backend import Json, OnUpdate
from toolq_core.calls import CallFilter, CallInfo, CallOptions, CallRequest, State, ToolSummary
from toolq_core.errors import InvalidArguments
from toolq_core.events import Event
from toolq_core.forecast import Forecast
from toolq_core.results import TOOL_ERROR, Result
from toolq_core.skill_catalog import SKILL_TOOL
from toolq_core.tools import Catalog, Tool, name_has_moved, search_index

if TYPE_CHECKING:
    from toolq_broker.backend.accounts import RedisAccounts


class RedisBackend:
    """All callers in a process share one, and with it the connections and the copy of the catalog."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.listener = Listener(link)
        self.catalog = LiveCatalog(link, self.listener)
        self.meter = SimilarityMeter(link)
        self.skills = RedisSkills(self.catalog, self.listener, self.meter)
        self.resources = ResourceRouter(self.catalog, self._run)
        self._dry_running = asyncio.Lock()  # no agent's limits apply, and converting arguments takes a thread
        self._dry_runs_of = WeakValueDictionary[str | None, asyncio.Lock]()  # so that agents take turns at that lock

    @cached_property
    def accounts(self) -> "RedisAccounts":
        """It is imported late, so that a command that only makes a call doesn't load the ciphers."""
        from toolq_broker.backend.accounts import RedisAccounts

        return RedisAccounts(self.link, self.catalog)

    async def tools(self, agent: str | None) -> Catalog:
        current, skills = await asyncio.gather(self.catalog.fresh(recheck=True), self.skills.snapshot(agent))
        return current.for_agent(agent).with_tool(skills.tool if current.manifest.policy.admits(agent) else None)

    async def watch_tools(self, agent: str | None) -> AsyncGenerator[Catalog, None]:
        seen = None
        async for _ in self.catalog.publications():
            catalog, manifest = await self.tools(agent), self.catalog.manifest
            if seen != (current := (catalog.generation, manifest.offered, manifest.policy.of(agent))):
                seen = current
                yield catalog

    async def search(self, agent: str | None, query: str, limit: int | None) -> list[Tool]:
        """Ranks as the agent's own `Catalog` would, without building one."""
        current, skills = await asyncio.gather(self.catalog.fresh(recheck=True), self.skills.snapshot(agent))
        similarities = (await self.meter.measure(current.manifest, query)).of_tools(self.catalog.lists)
        found = await current.search(agent, query, limit, similarities, for_models=False)
        if skills.tool and current.manifest.policy.admits(agent) and search_index([skills.tool]).search(query, 1):
            found.insert(0 if query.strip() == SKILL_TOOL else len(found), skills.tool)
        return found[: limit or None]

    async def list_items(
        self, agent: str | None, method: str, server: str | None, user: str | None = None
    ) -> list[Json]:
        return await self.resources.list_all(agent, method, server, user=user)

    async def read_item(
        self, agent: str | None, method: str, params: Json, server: str | None, user: str | None = None
    ) -> Json:
        async def send(server: str, params: Json) -> Result:
            return await self.call(CallRequest(agent, method, params, CallOptions(user=user), server))

        return (await self.resources.route(agent, method, params, server, send, user)).raw

    async def call(self, request: CallRequest, on_update: OnUpdate | None = None, *, owns: bool = False) -> Result:
        if request.name == SKILL_TOOL:  # it only reads from Redis, so it needs no queue
            return Result(await self.skills.run_tool(request.agent, request.arguments), ToolSummary(SKILL_TOOL))
        submission = await prepare(self.catalog, request)
        try:
            return await self._run(submission, on_update)
        except asyncio.CancelledError:
            if owns and not self.listener.is_closed:
                control.cancel_soon(self.link, request.id)
            raise

    async def submit(self, request: CallRequest) -> tuple[str, ToolSummary | None]:
        submission = await prepare(self.catalog, request)
        return await self._submit(submission), submission.summary

    async def dry_run(self, request: CallRequest, *, shows_fixed: bool = True) -> Forecast:
        from toolq_broker.backend.dry_runs import dry_run  # late, as no other call needs a validator here

        async with self._dry_runs_of.setdefault(request.agent, asyncio.Lock()), self._dry_running:
            return await dry_run(self.catalog, request, shows_fixed=shows_fixed)

    async def wait(self, call_id: str, on_update: OnUpdate | None = None, tool: ToolSummary | None = None) -> Result:
        return await self.listener.wait(call_id, on_update, tool)

    async def close_session(
        self, agent: str | None, name: str, servers: Collection[str] = (), user: str | None = None
    ) -> bool:
        manifest = (await self.catalog.fresh()).manifest
        servers = servers or [*manifest.policy.stateful, *manifest.unavailable]
        return await control.close_session(self.link, agent, name, servers, user)

    async def info(self, call_id: str) -> CallInfo:
        return await records.require_info(self.link, call_id)

    async def find(self, wanted: CallFilter, limit: int | None) -> list[CallInfo]:
        return await finding.find(self.link, wanted, limit)

    async def arguments(self, call_id: str) -> bytes | None:
        return await records.read_arguments(self.link, call_id)

    async def script(self, call_id: str) -> str | None:
        info = await records.read_info(self.link, call_id)
        return await records.read_script(self.link, info.parent) if info else None

    async def questions(self, call_id: str) -> dict[str, Json]:
        return await records.read_questions(self.link, call_id)

    async def late_result(self, call_id: str) -> Result | None:
        return await records.read_late_result(self.link, call_id)

    def events(self, after: str | None, user: str | None = None) -> AsyncGenerator[Event, None]:
        return events.of_fleet(self.link, after, user)

    def call_events(self, call_id: str) -> AsyncGenerator[Event, None]:
        return events.of_call(self.link, call_id)

    async def answer(
        self,
        call_id: str,
        answers: Mapping[str, Json],
        agent: str | None,
        owner: str | None = None,
        user: str | None = None,
    ) -> bool:
        return await control.answer(self.link, call_id, answers, agent, owner, user)

    async def cancel(self, call_id: str, by: str | None = None) -> State | None:
        return await control.cancel(self.link, call_id, by=by)

    async def decide(
        self, call_id: str, *, approve: bool, by: str, reason: str | None, digest: str | None = None
    ) -> bool | None:
        return await control.decide(self.link, call_id, approve=approve, by=by, reason=reason, digest=digest)

    async def retry(self, call_id: str, by: str) -> str:
        stored = await records.require_record(self.link, call_id)
        info = stored.info(call_id)
        if info.retried_as:
            return info.retried_as
        if info.same_as:  # a Celery message that repeated a key
            return await self.retry(info.same_as, by)
        arguments = await read_payload(self.link, call_id, stored, "arguments")
        if info.error is None or arguments is None:
            why = f"is {info.state}" if info.error is None else "has no stored arguments"
            raise InvalidArguments(f"Call {call_id} {why}, so it can't be retried.", call_id=call_id)
        if stored.steps:
            raise InvalidArguments(
                f"Call {call_id} is a script, and a retry would repeat the steps that it had begun. "
                f"See `toolq show {call_id}`, and run a script for what remains.",
                call_id=call_id,
            )
        timeout = stored.timeout_ms and stored.timeout_ms / 1000
        options = CallOptions(timeout=timeout, priority=stored.priority, session=stored.session_name, user=stored.user)
        request = CallRequest(info.agent, info.tool, arguments.decode(), options)
        again = await prepare(self.catalog, request, is_retry=True)
        called = decode_summary(stored.summary)
        if called.transport and again.tool.transport and called.remote_tool_name != again.tool.remote_name:
            raise name_has_moved(info.tool)
        again = replace(again, session=stored.session, key_mark=stored.key_mark, retry_of=call_id, retried_by=by)
        return await self._submit(again)

    async def aclose(self) -> None:
        await self.listener.aclose()
        await self.meter.aclose()
        await self.link.aclose()

    async def _submit(self, submission: Submission) -> str:
        with tracing.calling(submission):
            return (await submit(self.link, submission, None))[0]

    def _run(self, submission: Submission, on_update: OnUpdate | None = None) -> Awaitable[Result]:
        return (self._run_traced if tracing.is_on() else self.listener.submit_and_wait)(submission, on_update)

    async def _run_traced(self, submission: Submission, on_update: OnUpdate | None) -> Result:
        with tracing.calling(submission) as span:
            result = await self.listener.submit_and_wait(submission, on_update)
            if span and result.is_error:
                tracing.note_error(span, TOOL_ERROR)
            return result
