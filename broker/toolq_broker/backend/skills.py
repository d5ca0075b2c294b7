"""Each operation of `toolq_core.backend.SkillBackend` on Redis, and the `skill` tool that models call."""

import asyncio
import base64
import mimetypes
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import replace
from pathlib import Path

import anyio
import msgspec

from toolq_broker.backend.live_catalog import LiveCatalog, refresh_or_refuse
from toolq_broker.calls.listener import Listener
from toolq_broker.catalog import skills as stored
from toolq_broker.catalog.content import read_content
from toolq_broker.catalog.manifests import has_registry
from toolq_broker.catalog.similarities import SimilarityMeter
from toolq_broker.catalog.skills import Package, SkillCache
from toolq_core.arguments import encode_arguments
from toolq_core.backend import Json
from toolq_core.computing import compute
from toolq_core.errors import InvalidArguments, UnknownSkill
from toolq_core.names import checked_name, first_few
from toolq_core.results import text_block
from toolq_core.skill_catalog import SkillInfo, SkillSnapshot
from toolq_core.skill_folders import read_tree
from toolq_core.skills import MANIFEST, Skill, refuse_shared_names

_PUBLISH_SECONDS = 3.0


class RedisSkills:
    def __init__(self, catalog: LiveCatalog, listener: Listener, meter: SimilarityMeter) -> None:
        self.cache = SkillCache(catalog.link)
        self._link = catalog.link
        self._catalog = catalog
        self._listener = listener
        self._meter = meter

    async def refresh(self) -> None:
        await refresh_or_refuse(self.cache, "skills")

    async def snapshot(self, agent: str | None) -> SkillSnapshot:
        await self.refresh()
        return self.cache.current.for_agent(agent)

    async def watch(self, agent: str | None) -> AsyncGenerator[SkillSnapshot, None]:
        seen = None
        async for _ in self._catalog.publications():
            snapshot = await self.snapshot(agent)
            if seen != (current := (snapshot.digest, snapshot.complete)):
                seen = current
                yield snapshot

    async def search(self, agent: str | None, query: str, limit: int | None) -> list[SkillInfo]:
        current, snapshot = await asyncio.gather(self._catalog.fresh(), self.snapshot(agent))
        measurement = await self._meter.measure(current.manifest, query)
        near = measurement.of_skills(self.cache.lists)
        return await compute(lambda: snapshot.search(query, limit, similarities=near))

    async def get(self, agent: str | None, name: str, *, files: bool = False) -> Skill:
        _, contents = await self._load(agent, name, lambda path: files or path == MANIFEST, for_model=False)
        return replace(Skill.parse(contents.pop(MANIFEST), name, contents), warnings=())

    async def read_file(self, agent: str | None, name: str, path: str, *, for_model: bool = False) -> bytes:
        path = path.removeprefix("./")
        package, contents = await self._load(agent, name, path.__eq__, for_model=for_model)
        if not contents:
            known = first_few(list(package.files), 50)
            raise InvalidArguments(f"The skill {name} has no file {path[:200]!r}. It has: {known}.")
        return contents[path]

    async def publish(self, skills: Skill | Iterable[Skill] | str | Path, scope: str | None) -> list[SkillInfo]:
        limits = (await self._catalog.fresh()).manifest.limits
        if isinstance(skills, str | Path):
            skills = await asyncio.to_thread(read_tree, skills, limits)
        skills = [skills] if isinstance(skills, Skill) else list(skills)
        refuse_shared_names((skill.name, f"number {number}") for number, skill in enumerate(skills, 1))
        pushed = await stored.push(self._link, skills, limits, scope and checked_name("scope", scope))
        await self._wait_for_registry(lambda: set(pushed) <= set(self.cache.published))
        return pushed

    async def remove(self, name: str, scope: str | None) -> None:
        await stored.remove(self._link, name, scope)
        gone = (name, scope, stored.PUSHED)
        await self._wait_for_registry(lambda: gone not in ((i.name, i.scope, i.source) for i in self.cache.published))

    async def read_package(self, info: SkillInfo) -> Package | None:
        content = await read_content(self._link, info.digest)
        return msgspec.json.decode(content, type=Package) if content else None

    async def run_tool(self, agent: str | None, arguments: object) -> Json:
        """Returns the `skill` tool's MCP result."""
        manifest = (await self._catalog.fresh()).manifest
        manifest.policy.require_agent(agent)
        given = msgspec.json.decode(encode_arguments(arguments, manifest.limits).json)
        name, path = given.get("name"), given.get("path") or None
        if not isinstance(name, str) or not isinstance(path, str | None):
            raise InvalidArguments("The skill tool takes a skill's `name`, and optionally a file's `path`.")
        if path:
            file = as_resource(f"skill://{name}/{path}", await self.read_file(agent, name, path, for_model=True))
            return {"content": [text_block(file["text"]) if "text" in file else {"type": "resource", "resource": file}]}
        package, contents = await self._load(agent, name, MANIFEST.__eq__, for_model=True)
        bundled = "".join(f"\n- {each}" for each in package.files if each != MANIFEST)
        body = Skill.parse(contents[MANIFEST], name).body
        return {"content": [text_block(body + (bundled and f"\n\nBundled files, to load with `path`:{bundled}"))]}

    async def _load(
        self, agent: str | None, name: str, wanted: Callable[[str], bool], *, for_model: bool
    ) -> tuple[Package, dict[str, bytes]]:
        """Reads the wanted files of one version. If that is replaced and deleted meanwhile, it reads the new one."""
        for _ in range(3):
            if package := await self.read_package((await self.snapshot(agent)).find(name, for_model=for_model)):
                paths = list(filter(wanted, package.files))
                contents = await asyncio.gather(*(read_content(self._link, package.files[path][0]) for path in paths))
                if len(whole := [content for content in contents if content is not None]) == len(paths):
                    return package, dict(zip(paths, whole, strict=True))
        raise UnknownSkill(f"Redis has lost the skill {name}. The registry will publish it again.")

    async def _wait_for_registry(self, is_published: Callable[[], bool]) -> None:
        """Waits briefly for the registry to publish a push or a removal, so that the caller can read its own write.

        If no registry runs, this returns at once, and the change stays in Redis until one starts.
        """
        with anyio.move_on_after(_PUBLISH_SECONDS), self._listener.watching() as changed:
            while await has_registry(self._link):
                await self.refresh()
                if is_published():
                    return
                await changed.wait(0.5)


def media_type(path: str) -> str:
    return "text/markdown" if path.endswith(".md") else mimetypes.guess_type(path)[0] or "application/octet-stream"


def as_resource(uri: str, content: bytes) -> dict[str, str]:
    try:
        return {"uri": uri, "mimeType": media_type(uri), "text": content.decode()}
    except UnicodeDecodeError:
        return {"uri": uri, "mimeType": media_type(uri), "blob": base64.b64encode(content).decode()}
