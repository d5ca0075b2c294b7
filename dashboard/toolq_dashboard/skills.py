"""The list of skills, and a page for each. They show every layer, since an operator isn't held to one agent's view."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

import msgspec

from toolq_broker.backend.skills import RedisSkills
from toolq_broker.catalog.content import read_content
from toolq_broker.catalog.similarities import Measurement
from toolq_broker.redis.link import Link
from toolq_core.backend import Json
from toolq_core.computing import compute
from toolq_core.errors import UnknownSkill
from toolq_core.names import first_few
from toolq_core.ranking import Index, Similarities
from toolq_core.recent import Recent
from toolq_core.skill_catalog import SkillInfo, SkillManifest, SkillSnapshot, skill_index
from toolq_core.skills import MANIFEST
from toolq_core.text import one_line
from toolq_dashboard.excerpts import Search, excerpt

_PROBLEMS_SHOWN = 10
_AGENTS_NAMED = 5
_LONGEST_FILE = 200_000


class _Library:
    """One generation's skills. Several may have one name, and then they are its *versions*."""

    def __init__(self, manifest: SkillManifest, published: Iterable[SkillInfo]) -> None:
        self.all = sorted(published, key=lambda info: (info.name, info.scope or "", info.rank, info.source))
        self.versions: dict[str, list[SkillInfo]] = defaultdict(list)
        for info in self.all:
            self.versions[info.name].append(info)
        self._manifest = manifest

    def search(self, query: str, near: Similarities | None) -> list[SkillInfo]:
        return self._index.search(query, None, similarities=near)

    @cached_property
    def _index(self) -> Index[SkillInfo]:
        return skill_index(self.all)

    def describe(self, info: SkillInfo) -> Json:
        versions = self.versions[info.name]
        best_in_layer = next(each for each in versions if each.scope == info.scope)
        shadowed_by = None if best_in_layer is info else best_in_layer.source
        given_to = None if shadowed_by else self._describe_audience(info, versions)
        return {**msgspec.to_builtins(info), "shadowedBy": shadowed_by, "givenTo": given_to}

    def _describe_audience(self, info: SkillInfo, versions: list[SkillInfo]) -> str:
        scopes = {each.scope for each in versions}
        if scopes == {None}:
            return "all agents"
        by_layers: dict[tuple[str, ...], list[str | None]] = defaultdict(list)
        for agent in {None, *self._manifest.layers, *scopes}:  # None stands for every agent that isn't named
            by_layers[tuple(layer for layer in self._manifest.layers_for(agent) if layer in scopes)].append(agent)
        getting: list[str | None] = []
        others: list[str | None] = []
        for layers, agents in by_layers.items():
            (getting if info in list(SkillSnapshot(versions, layers, {})) else others).extend(agents)
        if None not in getting:
            return _first_names(getting) or "no agent"
        return f"all agents but {_first_names(others)}" if others else "all agents"


class SkillPages:
    def __init__(self, link: Link, skills: RedisSkills) -> None:
        self._link = link
        self._skills = skills
        self._libraries: Recent[_Library] = Recent(1)

    async def list(self, search: Search, measured: Measurement) -> Json:
        library = await self._library()
        near = measured.of_skills(self._skills.cache.lists)
        found = await compute(lambda: library.search(search.text, near)) if search.text.strip() else library.all
        page = search.page_of(found)
        problems = [one_line(f"{source}: {why}") for source, why in self._skills.cache.manifest.problems.items()]
        return page | {
            "items": list(map(library.describe, page["items"])),
            "all": len(library.all),
            "problems": {"items": problems[:_PROBLEMS_SHOWN], "total": len(problems)},
        }

    async def open(self, name: str, scope: str | None, source: str | None, path: str | None, search: Search) -> Json:
        """One version, with one of its files. By default they are the first version, and its SKILL.md."""
        library = await self._library()
        versions = library.versions.get(name, [])
        info = next((each for each in versions if source is None or (each.scope, each.source) == (scope, source)), None)
        if not info or not (package := await self._skills.read_package(info)):
            raise UnknownSkill(f"No such skill is published as {name[:200]!r}. It may have been removed.")
        path = path if path in package.files else MANIFEST
        page = search.page_of(versions)
        return {
            "skill": library.describe(info),
            "versions": page | {"items": list(map(library.describe, page["items"]))},
            "files": [{"path": each, "bytes": size} for each, (_, size) in package.files.items()],
            "path": path,
            "content": _as_text(await read_content(self._link, package.files[path][0]) or b""),
        }

    async def _library(self) -> _Library:
        await (cache := self._skills.cache).refresh()
        return self._libraries.get(cache.stamp, lambda: _Library(cache.manifest, cache.published))


def _as_text(content: bytes) -> Json | None:
    try:
        return excerpt(content.decode(), _LONGEST_FILE)
    except UnicodeDecodeError:
        return None


def _first_names(agents: Iterable[str | None]) -> str:
    return first_few(sorted(filter(None, agents)), _AGENTS_NAMED)
