"""Skills on Redis. They are published as tools are: content by digest, under a manifest that is replaced whole."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from toolq_broker.catalog.content import Content, stage, stage_all
from toolq_broker.catalog.manifests import Published
from toolq_broker.redis import pacing
from toolq_broker.redis.link import Link
from toolq_core.errors import BrokerUnavailable, Overloaded, UnknownSkill
from toolq_core.fleet_skills import FleetSkills
from toolq_core.limits import Limits
from toolq_core.skill_catalog import RUNTIME_RANK, SkillInfo, SkillManifest
from toolq_core.skills import Skill

PUSHED = "pushed"

# One step of a push writes a page, which must be less than a piece of content.
_PAGE_SKILLS, _PAGE_BYTES = 250, 200_000
_decode_infos = msgspec.json.Decoder(list[SkillInfo]).decode


class Package(msgspec.Struct, rename="camel"):
    front_matter: dict[str, Any]
    files: dict[str, tuple[str, int]]  # each path's SHA-256 and size


class _Packed(NamedTuple):
    info: SkillInfo
    package: Content
    files: list[Content]


def _pack(skill: Skill, limits: Limits, source: str, rank: int, scope: str | None) -> _Packed:
    files = {path: Content.of(data) for path, data in sorted(skill.to_files(limits).items())}
    listed = {path: (file.digest, len(file.data)) for path, file in files.items()}
    document = msgspec.json.encode(Package(skill.valid_front_matter, listed))
    package = Content.of(document, [file.digest for file in files.values()])
    invocable = skill.model_invocable, skill.user_invocable
    info = SkillInfo(skill.name, skill.description, package.digest, source, rank, scope, *invocable, skill.warnings)
    return _Packed(info, package, list(files.values()))


async def stage_skill(link: Link, skill: Skill, limits: Limits, source: str, rank: int, scope: str | None) -> SkillInfo:
    info, package, files = _pack(skill, limits, source, rank, scope)
    await stage_all(link, [files, [package]])
    return info


async def stage_index_part(link: Link, infos: list[SkillInfo]) -> str:
    """Returns its digest. It is stored even if the budget is full, or a removal could never be published."""
    part = Content.of(msgspec.json.encode(infos), [info.digest for info in infos])
    await stage(link, part, needs_room=False)
    return part.digest


async def push(link: Link, skills: Iterable[Skill], limits: Limits, scope: str | None) -> list[SkillInfo]:
    async def pack(skill: Skill) -> _Packed:
        return _pack(skill, limits, PUSHED, RUNTIME_RANK, scope)

    packed = await pacing.for_each(skills, pack)
    infos = [each.info for each in packed]
    entries = _entries(infos)
    old_lengths = await pacing.for_each(entries, lambda place: link.command("HSTRLEN", link.keys.pushed, place))
    # An entry is stored twice: among the pushed skills, and in the registry's index.
    growth = 3 * (sum(map(len, entries.values())) - sum(old_lengths))
    layers = [file for each in packed for file in each.files], [each.package for each in packed]
    await stage_all(link, layers, other_bytes=max(0, growth))
    await push_staged(link, infos, added=old_lengths.count(0))
    return infos


async def push_staged(link: Link, infos: list[SkillInfo], *, added: int) -> None:
    """Pushes skills whose content is stored already. `added` is how many of them replace none."""
    pages = list(_pages(_entries(infos)))
    given: dict[str, object] = {"lines": b"".join(page.data for page in pages[:1])}
    if len(pages) > 1:
        await pacing.for_each(pages, lambda page: stage(link, page, needs_room=False))
        given = {"pages": [page.digest for page in pages]}
    match await pacing.run(link, "catalog/push", added=added, **given):
        case b"full":
            raise Overloaded("The fleet has as many pushed skills as it can hold. Remove some.")
        case b"missing":
            raise BrokerUnavailable("Redis lost a part of the push, so none of it counts. Push again.")


def _entries(infos: list[SkillInfo]) -> dict[str, bytes]:
    return {
        _place(info.name, info.scope): b"%b %b" % (info.digest.encode(), msgspec.json.encode(info)) for info in infos
    }


def _pages(entries: dict[str, bytes]) -> Iterator[Content]:
    lines = ((b"%b\t%b\n" % (place.encode(), entry), entry.partition(b" ")[0]) for place, entry in entries.items())
    for page in pacing.in_pages(lines, lambda line: len(line[0]), _PAGE_BYTES, _PAGE_SKILLS):
        yield Content.of(b"".join(line for line, _ in page), [digest.decode() for _, digest in page])


async def remove(link: Link, name: str, scope: str | None) -> None:
    if await pacing.run(link, "catalog/push", remove=_place(name, scope)) == b"unknown":
        for_scope = f" for {scope}" if scope else ""
        raise UnknownSkill(f"No skill named {name[:200]!r} was pushed{for_scope}. See `toolq skills list`.")


async def read_pushed(link: Link) -> list[SkillInfo]:
    """Reads a page at a time, and starts again if a push comes between two, so that it never returns half of one."""
    entries: dict[bytes, bytes] = {}
    cursor, first_mark = b"0", None
    while True:
        mark, following, words = await pacing.run(link, "catalog/read_pushed", cursor=cursor)
        if cursor != b"0" and mark != first_mark:
            entries, cursor = {}, b"0"
            continue
        entries.update(zip(words[::2], words[1::2], strict=True))
        cursor, first_mark = following, mark
        if cursor == b"0":
            return [msgspec.json.decode(entry.partition(b" ")[2], type=SkillInfo) for entry in entries.values()]


async def read_last_push(link: Link) -> object:
    """A value that changes with every push and every removal."""
    return await link.command("GET", link.keys.pushes)


def _place(name: str, scope: str | None) -> str:
    return f"{scope or ''}/{name}"


class SkillCache(Published[SkillManifest, SkillInfo]):
    def __init__(self, link: Link) -> None:
        super().__init__(link, "skills", SkillManifest, _decode_infos)
        self.current = FleetSkills(self.manifest, ())

    @property
    def published(self) -> Iterable[SkillInfo]:
        return (info for part in self.lists.values() for info in part)

    async def refresh(self) -> bool:
        if changed := await super().refresh():
            self.current = FleetSkills(self.manifest, self.published)
        return changed
