"""Tools on Redis: workers' reports go in, and the registry's manifest comes out."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, Literal, NamedTuple, Self, TypeVar

import msgspec

from toolq_broker.link import Link
from toolq_core.fleet import Manifest, Replica
from toolq_core.limits import Retention
from toolq_core.skill_catalog import SkillManifest
from toolq_core.tools import Catalog, Tool

M = TypeVar("M", Manifest, SkillManifest)
T = TypeVar("T")
Subject = Literal["tools", "skills"]

_decode_tools = msgspec.json.Decoder(list[Tool], float_hook=float).decode
_decode_replica = msgspec.json.Decoder(Replica).decode


class ToolList(NamedTuple):
    json: bytes
    digest: str

    @classmethod
    def of(cls, tools: Sequence[Tool]) -> Self:
        # Replicas that list the same tools in another order agree.
        by_name = sorted(tools, key=lambda tool: tool.name)
        digest = hashlib.sha256(msgspec.json.encode(by_name, order="sorted")).hexdigest()[:32]
        return cls(msgspec.json.encode(tools), digest)


async def announce(link: Link, lease: str, report: Replica, tools: ToolList | None, *, is_news: bool) -> None:
    """Sends the list itself only if Redis doesn't have it from another replica."""
    for document in (None, tools and tools.json):
        reply = await link.run(
            "announce",
            lease=lease,
            server=report.server,
            worker=report.worker,
            state=report.state.value,
            message=None if report.connections else report.last_error,
            report=msgspec.json.encode(report),
            digest=report.digest,
            tools=document,
            is_news=1 if is_news else None,
        )
        if reply != b"tools":
            return


async def withdraw(link: Link, lease: str, server: str) -> None:
    await link.run("announce", lease=lease, server=server)


async def read_reports(link: Link, server: str | None = None) -> tuple[int, list[Replica]]:
    """Redis's time, and what every worker says about its servers, or about one."""
    now, reports = await link.run("read_reports", server=server)
    return now, [
        msgspec.structs.replace(_decode_replica(report), lease=lease.decode(), listed_at=listed_at)
        for lease, listed_at, report in reports
    ]


async def read_tool_list(link: Link, digest: str) -> list[Tool] | None:
    document = await link.command("HGET", link.keys.content + digest, "content")
    return _decode_tools(document) if document else None


async def lead(link: Link, registry: str, life: float, retention: Retention) -> bool:
    """Whether this registry has the right to publish. If so, its retention is the fleet's."""
    settings = msgspec.structs.asdict(retention)
    return bool(await link.run("lead", registry=registry, life_ms=int(life * 1000), **settings))


async def step_down(link: Link, registry: str) -> None:
    await link.run("lead", registry=registry)


async def publish(
    link: Link,
    registry: str,
    subject: Subject,
    manifest: Manifest | SkillManifest,
    digests: Iterable[str],
    *,
    replaces: str,
) -> bool:
    """False if this registry no longer leads, the manifest has changed since it was read, or content is missing."""
    published = await link.run(
        "publish",
        registry=registry,
        subject=subject,
        replaces=replaces,
        manifest=msgspec.json.encode(manifest),
        generation=manifest.generation,
        digests=" ".join(digests),
    )
    return bool(published)


class Published(Generic[M, T]):
    """A reader's copy of a manifest and of the lists that it names. Refreshing transfers only what has changed."""

    def __init__(self, link: Link, subject: Subject, kind: type[M], decode: Callable[[bytes], list[T]]) -> None:
        self.stamp = ""  # empty while Redis has no manifest; the last one seen is kept meanwhile
        self.manifest: M = kind()
        self.lists: dict[str, list[T]] = {}
        self._link = link
        self._subject = subject
        self._decode = decode

    async def refresh(self) -> bool:
        """Whether it changed."""
        [stamp] = await self._link.run("read_catalog", subject=self._subject)
        if stamp.decode() == self.stamp:
            return False
        known = self.lists
        stamp, *published = await self._link.run("read_catalog", subject=self._subject, known=" ".join(known))
        self.stamp = stamp.decode()
        if published:
            document, digests, fresh = published
            lists = known | {digest.decode(): self._decode(content) for digest, content in fresh}
            self.manifest = msgspec.json.decode(document, type=type(self.manifest))
            self.lists = {digest: lists[digest] for digest in digests.decode().split()}
        return bool(published)


class CatalogCache(Published[Manifest, Tool]):
    def __init__(self, link: Link) -> None:
        super().__init__(link, "tools", Manifest, _decode_tools)
        self.catalog = Catalog(0, (), {})

    async def refresh(self) -> bool:
        if changed := await super().refresh():
            tools = (tool for listed in self.lists.values() for tool in listed)
            self.catalog = Catalog(self.manifest.generation, tools, self.manifest.unavailable)
        return changed
