"""Reading what the registry has published: manifests, the policy, and the content that they name."""

import asyncio
from collections.abc import Callable
from typing import Generic, Literal, TypeVar

import msgspec

from toolq_broker.catalog.content import read_content
from toolq_broker.redis.link import Link
from toolq_core.errors import ToolqError
from toolq_core.fleet import Manifest
from toolq_core.fleet_catalog import FleetCatalog
from toolq_core.policy import KNOWN_GUARDS, Policy
from toolq_core.skill_catalog import SkillManifest
from toolq_core.tools import Tool

M = TypeVar("M", Manifest, SkillManifest)
T = TypeVar("T")
Subject = Literal["tools", "skills"]

_decode_tools = msgspec.json.Decoder(list[Tool], float_hook=float).decode


async def has_registry(link: Link) -> bool:
    return bool(await link.command("EXISTS", link.keys.registry))


async def has_catalog(link: Link) -> bool:
    return bool(await link.command("EXISTS", link.keys.catalog))


async def read_tool_list(link: Link, digest: str) -> dict[str, Tool] | None:
    """Returns the tools by their public names."""
    document = await read_content(link, digest)
    return {tool.name: tool for tool in _decode_tools(document)} if document else None


async def read_manifest(link: Link) -> Manifest:
    _, document, _ = await _read_document(link, link.keys.catalog, "manifest")
    return msgspec.json.decode(document or b"{}", type=Manifest)


async def read_policy(link: Link, *, unless: str) -> tuple[str, Policy] | None:
    """Returns the stamp and the policy, or None if the stamp is still `unless`. With no policy, the stamp is empty."""
    if (await link.command("HGET", link.keys.policy, "stamp") or b"").decode() == unless:
        return None
    stamp, document, _ = await _read_document(link, link.keys.policy, "document")
    return (stamp, _decode_policy(document)) if stamp else ("", Policy(agents={}))


def _decode_policy(document: bytes) -> Policy:
    if document.startswith(b"["):
        guards, inner = msgspec.json.decode(document, type=tuple[set[str], msgspec.Raw])
        if unknown := ", ".join(sorted(guards - KNOWN_GUARDS)):
            raise ToolqError(f"This worker can't enforce the policy's {unknown}, so it takes no calls. Upgrade it.")
        document = bytes(inner)
    return msgspec.json.decode(document, type=Policy)


async def _read_document(link: Link, name: str, field: str) -> tuple[str, bytes, bytes]:
    """Returns a hash's stamp, its document and its digests, all of one version. What is missing is empty."""
    tried = None
    while True:
        stamp, document, named = [each or b"" for each in await link.command("HMGET", name, "stamp", field, "digests")]
        if stamp and not document and stamp != tried:
            # A large document is kept as content. If that has gone, a newer one has replaced it.
            tried, document = stamp, await read_content(link, stamp.decode())
            if document is None:
                continue
        return stamp.decode(), document, named


class Published(Generic[M, T]):
    """A reader's copy of a manifest and of the lists that it names. Refreshing transfers only what has changed."""

    def __init__(self, link: Link, subject: Subject, kind: type[M], decode: Callable[[bytes], list[T]]) -> None:
        self.stamp = ""  # empty while Redis has no manifest; the last one seen is kept meanwhile
        self.manifest: M = kind()
        self.lists: dict[str, list[T]] = {}
        self.link = link
        self._name = link.keys.catalog if subject == "tools" else link.keys.skills
        self._decode = decode
        self._reading = asyncio.Lock()  # or a slow read could replace the result of a later one

    async def refresh(self) -> bool:
        """Returns whether the manifest changed."""
        if await self._read_stamp() == self.stamp:
            return False
        async with self._reading:
            return await self._read_stamp() != self.stamp and await self._read_anew()

    async def _read_stamp(self) -> str:
        stamp: bytes | None = await self.link.command("HGET", self._name, "stamp")
        return (stamp or b"").decode()

    async def _read_anew(self) -> bool:
        """Content never changes, so a manifest and its lists are of one version, whenever they are read."""
        fresh: dict[str, bytes] = {}
        while True:
            stamp, document, named = await _read_document(self.link, self._name, "manifest")
            digests = named.decode().split()
            wanted = [digest for digest in digests if digest not in self.lists and not fresh.get(digest)]
            contents = await asyncio.gather(*(read_content(self.link, digest) for digest in wanted))
            fresh |= {digest: content or b"" for digest, content in zip(wanted, contents, strict=True)}
            # A list that has gone was replaced meanwhile. If the stamp is the same it was lost, and fails to decode.
            if all(contents) or await self._read_stamp() == stamp:
                break
        self.stamp = stamp
        if stamp:
            lists = {each: self._decode(fresh[each]) if each in fresh else self.lists[each] for each in digests}
            self.manifest, self.lists = msgspec.json.decode(document, type=type(self.manifest)), lists
        return bool(stamp)


class CatalogCache(Published[Manifest, Tool]):
    def __init__(self, link: Link) -> None:
        super().__init__(link, "tools", Manifest, _decode_tools)
        self.current = FleetCatalog(self.manifest, ())

    async def refresh(self) -> bool:
        if changed := await super().refresh():
            self.current = FleetCatalog(self.manifest, (tool for listed in self.lists.values() for tool in listed))
        return changed
