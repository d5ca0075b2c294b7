"""Each operation of `toolq_core.backend.SkillBackend`, on the gateway."""

from collections.abc import AsyncGenerator, Iterable
from pathlib import Path

import msgspec

from toolq._http.gateway import Gateway, searching, segment
from toolq._http.published import PublishedCopy
from toolq_core.api import FoundSkills, ListedSkills, LoadedSkill
from toolq_core.errors import Denied
from toolq_core.skill_catalog import SkillInfo, SkillSnapshot
from toolq_core.skills import Skill

_READ_ONLY = "An agent's token can only read skills. An operator pushes and removes them, with the Redis URL."


class HttpSkills:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._copy = PublishedCopy(gateway, "/v1/skills", ListedSkills, _as_snapshot)

    async def snapshot(self, agent: str | None) -> SkillSnapshot:
        return await self._copy.read()

    def watch(self, agent: str | None) -> AsyncGenerator[SkillSnapshot, None]:
        return self._copy.watch()

    async def search(self, agent: str | None, query: str, limit: int | None) -> list[SkillInfo]:
        return (await self._gateway.ask("GET", "/v1/search/skills", FoundSkills, params=searching(query, limit))).skills

    async def get(self, agent: str | None, name: str, *, files: bool = False) -> Skill:
        loaded = await self._gateway.ask("GET", f"/v1/skills/{segment(name)}", LoadedSkill, params={"files": files})
        return Skill(**msgspec.structs.asdict(loaded))

    async def read_file(self, agent: str | None, name: str, path: str) -> bytes:
        return (await self._gateway.send("GET", f"/v1/skills/{segment(name)}/file", params={"path": path})).content

    async def publish(self, skills: Skill | Iterable[Skill] | str | Path, scope: str | None) -> list[SkillInfo]:
        raise Denied(_READ_ONLY)

    async def remove(self, name: str, scope: str | None) -> None:
        raise Denied(_READ_ONLY)


def _as_snapshot(listed: ListedSkills) -> SkillSnapshot:
    return SkillSnapshot([*listed.skills, *listed.shadowed], listed.layers, listed.problems)
