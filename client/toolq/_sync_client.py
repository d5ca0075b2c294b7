"""The client without `await`: an `AsyncClient` on a thread of its own."""

import asyncio
import builtins
import os
import threading
from collections.abc import AsyncGenerator, Collection, Coroutine, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from toolq._async_client import Arguments, AsyncClient
from toolq._call import AsyncCall
from toolq._sessions import AsyncSession
from toolq._skills import AsyncSkills
from toolq_core.calls import CallInfo, State
from toolq_core.events import Event
from toolq_core.results import Result
from toolq_core.skill_catalog import SkillInfo, SkillSnapshot
from toolq_core.skills import Skill
from toolq_core.tools import Catalog

T = TypeVar("T")


class _Portal:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="toolq-client", daemon=True)
        self._thread.start()
        self.closed = False

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        if self.closed or os.getpid() != self._pid:
            work.close()
            raise RuntimeError("This client is closed." if self.closed else "Make a new Client after a fork.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C

    def iterate(self, items: AsyncGenerator[T, None]) -> Iterator[T]:
        async def advance() -> T | None:
            return await anext(items, None)

        # The loop closes a generator that is dropped halfway.
        while (item := self.run(advance())) is not None:
            yield item

    def close(self, last: Coroutine[Any, Any, None]) -> None:
        async def wind_down() -> None:
            self.closed = True
            await last
            await asyncio.sleep(0)  # lets the waiters raise their own errors
            for task in (left := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*left, return_exceptions=True)
            await self._loop.shutdown_asyncgens()

        self.run(wind_down())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class Client:
    """`AsyncClient`, with the same methods, for code that isn't async. Any number of threads may share one."""

    def __init__(
        self,
        redis_url: str | None = None,
        *,
        agent: str | None = None,
        namespace: str | None = None,
        data_dir: str | None = None,
        outage_timeout: float = 30,
    ) -> None:
        self._client = AsyncClient(
            redis_url, agent=agent, namespace=namespace, data_dir=data_dir, outage_timeout=outage_timeout
        )
        self._portal = _Portal()
        self.agent = agent
        self.skills = Skills(self._client.skills, self._portal)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._portal.closed:
            self._portal.close(self._client.aclose())

    def tools(self) -> Catalog:
        return self._portal.run(self._client.tools())

    def watch(self) -> Iterator[Catalog]:
        return self._portal.iterate(self._client.watch())

    def call(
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
        return self._portal.run(
            self._client.call(
                name,
                arguments,
                key=key,
                timeout=timeout,
                queue_timeout=queue_timeout,
                priority=priority,
                session=session,
            )
        )

    def submit(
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
    ) -> "Call":
        submitted = self._client.submit(
            name,
            arguments,
            key=key,
            timeout=timeout,
            queue_timeout=queue_timeout,
            priority=priority,
            session=session,
            answers=answers,
        )
        return Call(self._portal.run(submitted), self._portal)

    def session(self, name: str | None = None) -> "Session":
        return Session(self._client.session(name), self._portal)

    def get(self, call_id: str) -> "Call":
        return Call(self._client.get(call_id), self._portal)

    def resources(self, server: str | None = None) -> list[dict[str, Any]]:
        return self._portal.run(self._client.resources(server))

    def resource_templates(self, server: str | None = None) -> list[dict[str, Any]]:
        return self._portal.run(self._client.resource_templates(server))

    def prompts(self, server: str | None = None) -> list[dict[str, Any]]:
        return self._portal.run(self._client.prompts(server))

    def read_resource(self, uri: str, *, server: str | None = None) -> dict[str, Any]:
        return self._portal.run(self._client.read_resource(uri, server=server))

    def get_prompt(
        self, name: str, arguments: Mapping[str, str] | None = None, *, server: str | None = None
    ) -> dict[str, Any]:
        return self._portal.run(self._client.get_prompt(name, arguments, server=server))

    def complete(
        self, ref: Mapping[str, str], argument: str, value: str, *, server: str | None = None
    ) -> dict[str, Any]:
        return self._portal.run(self._client.complete(ref, argument, value, server=server))

    def calls(
        self,
        *,
        state: State | str | None = None,
        server: str | None = None,
        agent: str | None = None,
        since: float | None = None,
        limit: int | None = 100,
    ) -> list[CallInfo]:
        return self._portal.run(self._client.calls(state=state, server=server, agent=agent, since=since, limit=limit))

    def events(self, after: str | None = None) -> Iterator[Event]:
        return self._portal.iterate(self._client.events(after))


class Session:
    """`AsyncSession`, without `await`."""

    def __init__(self, session: AsyncSession, portal: _Portal) -> None:
        self.name = session.name
        self._session = session
        self._portal = portal

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, name: str, arguments: "Arguments" = None, **options: Any) -> Result:
        return self._portal.run(self._session.call(name, arguments, **options))

    def submit(self, name: str, arguments: "Arguments" = None, **options: Any) -> "Call":
        return Call(self._portal.run(self._session.submit(name, arguments, **options)), self._portal)

    def close(self) -> bool:
        return self._portal.run(self._session.aclose())


class Skills:
    """`AsyncSkills`, without `await`."""

    def __init__(self, skills: AsyncSkills, portal: _Portal) -> None:
        self._skills = skills
        self._portal = portal

    def snapshot(self) -> SkillSnapshot:
        return self._portal.run(self._skills.snapshot())

    def list(self) -> list[SkillInfo]:
        return self._portal.run(self._skills.list())

    def watch(self) -> Iterator[SkillSnapshot]:
        return self._portal.iterate(self._skills.watch())

    def get(self, name: str, *, files: bool = False) -> Skill:
        return self._portal.run(self._skills.get(name, files=files))

    def read_file(self, name: str, path: str) -> bytes:
        return self._portal.run(self._skills.read_file(name, path))

    def publish(
        self, skills: Skill | Iterable[Skill] | str | Path, *, scope: str | None = None
    ) -> builtins.list[SkillInfo]:
        return self._portal.run(self._skills.publish(skills, scope=scope))

    def remove(self, name: str, *, scope: str | None = None) -> None:
        self._portal.run(self._skills.remove(name, scope=scope))


class Call:
    """`AsyncCall`, without `await`."""

    def __init__(self, call: AsyncCall, portal: _Portal) -> None:
        self.id = call.id
        self._call = call
        self._portal = portal

    def __repr__(self) -> str:
        return repr(self._call)

    def info(self) -> CallInfo:
        return self._portal.run(self._call.info())

    def state(self) -> State:
        return self._portal.run(self._call.state())

    def result(self) -> Result:
        return self._portal.run(self._call.result())

    def questions(self) -> dict[str, dict[str, Any]]:
        return self._portal.run(self._call.questions())

    def answer(self, name: str, result: Mapping[str, Any]) -> bool:
        return self._portal.run(self._call.answer(name, result))

    def late_result(self) -> Result | None:
        return self._portal.run(self._call.late_result())

    def cancel(self, *, by: str | None = None) -> bool:
        return self._portal.run(self._call.cancel(by=by))

    def arguments(self) -> dict[str, Any] | None:
        return self._portal.run(self._call.arguments())

    def approve(self, *, by: str | None = None, reason: str | None = None) -> bool:
        return self._portal.run(self._call.approve(by=by, reason=reason))

    def deny(self, *, by: str | None = None, reason: str | None = None) -> bool:
        return self._portal.run(self._call.deny(by=by, reason=reason))

    def retry(self, *, by: str | None = None) -> "Call":
        return Call(self._portal.run(self._call.retry(by=by)), self._portal)

    def events(self) -> Iterator[Event]:
        return self._portal.iterate(self._call.events())
