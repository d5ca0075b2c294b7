"""Tools on Redis: workers' reports go in, and the registry's manifest comes out."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple, Self

import msgspec

from toolq_broker.link import Link
from toolq_core.fleet import Manifest, Replica
from toolq_core.limits import Retention
from toolq_core.tools import Catalog, Tool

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
    document = await link.command("HGET", link.keys.tool_list + digest, "tools")
    return _decode_tools(document) if document else None


async def lead(link: Link, registry: str, life: float, retention: Retention) -> bool:
    """Whether this registry has the right to publish. If so, its retention is the fleet's."""
    settings = msgspec.structs.asdict(retention)
    return bool(await link.run("lead", registry=registry, life_ms=int(life * 1000), **settings))


async def step_down(link: Link, registry: str) -> None:
    await link.run("lead", registry=registry)


async def publish(link: Link, registry: str, manifest: Manifest, *, replaces: str) -> bool:
    published = await link.run(
        "publish",
        registry=registry,
        replaces=replaces,
        manifest=msgspec.json.encode(manifest),
        generation=manifest.generation,
        digests=" ".join(manifest.digests.values()),
    )
    return bool(published)


class CatalogCache:
    """A reader's copy of the current generation. Refreshing it transfers only the lists that changed."""

    def __init__(self, link: Link) -> None:
        self.stamp = ""  # empty while Redis has no manifest; the last one seen is kept meanwhile
        self.manifest = Manifest()
        self.catalog = Catalog(0, (), {})
        self.lists: dict[str, list[Tool]] = {}
        self._link = link

    async def refresh(self) -> None:
        known = self.lists
        stamp, *changed = await self._link.run("read_catalog", stamp=self.stamp, known=" ".join(known))
        if changed and stamp.decode() != self.stamp:
            manifest = msgspec.json.decode(changed[0], type=Manifest)
            lists = known | {digest.decode(): _decode_tools(document) for digest, document in changed[1]}
            self.manifest = manifest
            self.lists = {digest: lists[digest] for digest in manifest.digests.values()}
            tools = (tool for listed in self.lists.values() for tool in listed)
            self.catalog = Catalog(manifest.generation, tools, manifest.unavailable)
        if changed or not stamp:
            self.stamp = stamp.decode()
