"""`fleet.skills`: reading and publishing skills, with no files on the agent's machine."""

import asyncio
import base64
import builtins
import mimetypes
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from toolq._skill_folders import read_tree
from toolq_broker import skills as stored
from toolq_broker.calls import checked_name
from toolq_broker.skills import Package, SkillCache
from toolq_core.errors import InvalidArguments, UnknownSkill
from toolq_core.results import text_block
from toolq_core.skill_catalog import SkillInfo, SkillSnapshot
from toolq_core.skills import MANIFEST, Skill

if TYPE_CHECKING:
    from toolq._async_client import AsyncClient

_PUBLISH_SECONDS = 3.0


class AsyncSkills:
    def __init__(self, client: "AsyncClient", cache: SkillCache, agent: str | None) -> None:
        self._client = client
        self._link = client._link
        self._cache = cache
        self._agent = agent

    async def snapshot(self) -> SkillSnapshot:
        """If nothing has changed, none of the catalog is transferred and the same object comes back."""
        await self._cache.refresh()
        return self._cache.snapshot(self._agent)

    async def list(self) -> list[SkillInfo]:
        return list(await self.snapshot())

    async def watch(self) -> AsyncGenerator[SkillSnapshot, None]:
        """Yields the current snapshot, and then each one that differs."""
        seen = None
        async for _ in self._client._rechecks():
            snapshot = await self.snapshot()
            if seen != (current := (snapshot.digest, snapshot.complete)):
                seen = current
                yield snapshot

    async def get(self, name: str, *, files: bool = False) -> Skill:
        """The skill with its body, and if asked with its bundled files, all of one version."""
        _, contents = await self._load(name, lambda path: files or path == MANIFEST)
        return replace(Skill.parse(contents.pop(MANIFEST), name, contents), warnings=())

    async def read_file(self, name: str, path: str) -> bytes:
        return await self._read_file(name, path, for_model=False)

    async def publish(
        self, skills: Skill | Iterable[Skill] | str | Path, *, scope: str | None = None
    ) -> builtins.list[SkillInfo]:
        """Pushes skills, or a folder that has one or a tree of them: all or none. `scope` is an agent's layer."""
        await self._client._freshen()
        limits = self._client._cache.manifest.limits
        if isinstance(skills, str | Path):
            skills = await asyncio.to_thread(read_tree, skills, limits)
        skills = [skills] if isinstance(skills, Skill) else list(skills)
        for name, count in Counter(skill.name for skill in skills).most_common(1):
            if count > 1:
                raise InvalidArguments(f"{count} of these skills are named {name}. Rename all but one.")
        pushed = await stored.push(self._link, skills, limits, scope and checked_name("scope", scope))
        await self._wait_for_registry(lambda: set(pushed) <= set(self._cache.published))
        return pushed

    async def remove(self, name: str, *, scope: str | None = None) -> None:
        """Removes a pushed skill. One from a folder or an index has to be removed there."""
        await stored.remove(self._link, name, scope)
        place = (name, scope, stored.PUSHED)
        await self._wait_for_registry(
            lambda: all((each.name, each.scope, each.source) != place for each in self._cache.published)
        )

    async def _wait_for_registry(self, is_published: Callable[[], bool]) -> None:
        """So that a program reads what it wrote. With no registry, the change waits in Redis for one."""
        with suppress(TimeoutError), self._client._listener.watching() as changed:
            async with asyncio.timeout(_PUBLISH_SECONDS):
                while await self._link.command("EXISTS", self._link.keys.registry):
                    await self._cache.refresh()
                    if is_published():
                        return
                    await changed.wait(0.5)

    async def _package(self, info: SkillInfo) -> Package | None:
        content = await stored.read_content(self._link, info.digest)
        return msgspec.json.decode(content, type=Package) if content else None

    async def _load(
        self, name: str, wanted: Callable[[str], bool], *, for_model: bool = False
    ) -> tuple[Package, dict[str, bytes]]:
        for _ in range(3):  # a version that is replaced in mid-read is collected, and then the new one is read
            if package := await self._package((await self.snapshot()).find(name, for_model=for_model)):
                paths = list(filter(wanted, package.files))
                contents = await asyncio.gather(
                    *(stored.read_content(self._link, package.files[path][0]) for path in paths)
                )
                if len(whole := [content for content in contents if content is not None]) == len(paths):
                    return package, dict(zip(paths, whole, strict=True))
        raise UnknownSkill(f"Redis has lost the skill {name}. The registry will publish it again.")

    async def _read_file(self, name: str, path: str, *, for_model: bool) -> bytes:
        path = path.removeprefix("./")
        package, contents = await self._load(name, path.__eq__, for_model=for_model)
        if not contents:
            raise InvalidArguments(
                f"The skill {name} has no file {path[:200]!r}. It has: {', '.join(list(package.files)[:50])}."
            )
        return contents[path]

    async def _run_tool(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The `skill` tool's MCP result."""
        name, path = arguments.get("name"), arguments.get("path") or None
        if not isinstance(name, str) or not isinstance(path, str | None):
            raise InvalidArguments("The skill tool takes a skill's `name`, and optionally a file's `path`.")
        if path:
            file = as_resource(f"skill://{name}/{path}", await self._read_file(name, path, for_model=True))
            return {"content": [text_block(file["text"]) if "text" in file else {"type": "resource", "resource": file}]}
        package, contents = await self._load(name, MANIFEST.__eq__, for_model=True)
        bundled = "".join(f"\n- {each}" for each in package.files if each != MANIFEST)
        body = Skill.parse(contents[MANIFEST], name).body
        return {"content": [text_block(body + (bundled and f"\n\nBundled files, to load with `path`:{bundled}"))]}


def media_type(path: str) -> str:
    return "text/markdown" if path.endswith(".md") else mimetypes.guess_type(path)[0] or "application/octet-stream"


def as_resource(uri: str, content: bytes) -> dict[str, str]:
    try:
        return {"uri": uri, "mimeType": media_type(uri), "text": content.decode()}
    except UnicodeDecodeError:
        return {"uri": uri, "mimeType": media_type(uri), "blob": base64.b64encode(content).decode()}
