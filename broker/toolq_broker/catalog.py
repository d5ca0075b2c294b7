"""Tools on Redis: workers' reports go in, and the registry's manifest comes out."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar

import msgspec

from toolq_broker.link import Link
from toolq_broker.wire import Value
from toolq_core.fleet import Manifest, Replica
from toolq_core.limits import Rate, Retention
from toolq_core.offering import Offering
from toolq_core.policy import Policy
from toolq_core.skill_catalog import SkillManifest
from toolq_core.tools import Tool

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


async def announce(
    link: Link, lease: str, report: Replica, tools: ToolList | None, *, is_news: bool, new_reconnects: int
) -> None:
    """Sends the list itself only if Redis doesn't have it from another replica."""
    room = report.max_sessions - report.sessions if report.max_sessions else report.slots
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
            room=room if report.state.is_ready else None,
            reconnects=new_reconnects or None,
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


async def read_tool_list(link: Link, digest: str) -> dict[str, Tool] | None:
    """By public name."""
    document = await link.command("HGET", link.keys.content + digest, "content")
    return {tool.name: tool for tool in _decode_tools(document)} if document else None


async def read_manifest(link: Link) -> Manifest:
    return msgspec.json.decode(await link.command("HGET", link.keys.catalog, "manifest") or b"{}", type=Manifest)


async def read_policy(link: Link, *, unless: str) -> tuple[str, Policy] | None:
    """Its stamp and the policy, or None if the stamp is the given one. With no policy, the stamp is empty."""
    if (await link.command("HGET", link.keys.policy, "stamp") or b"").decode() == unless:
        return None
    stamp, document = await link.command("HMGET", link.keys.policy, "stamp", "document")
    return (stamp.decode(), msgspec.json.decode(document, type=Policy)) if stamp else ("", Policy(agents={}))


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
    **fields: Value | None,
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
        **fields,
    )
    return bool(published)


async def publish_tools(
    link: Link, registry: str, manifest: Manifest, *, replaces: str, policy_changes: dict[str, Any], by: str
) -> bool:
    """With the manifest go its policy, the audit entry for a change of that, and the names of its servers."""
    return await publish(
        link,
        registry,
        "tools",
        manifest,
        manifest.digests.values(),
        replaces=replaces,
        policy=msgspec.json.encode(manifest.policy),
        rules="\n".join(f"{name}\t{value}" for name, value in _rules_for_scripts(manifest.policy).items()),
        policy_changes=msgspec.json.encode(policy_changes) if policy_changes else None,
        by=by,
        servers="\n".join([*manifest.listed, *manifest.unavailable, *manifest.closed]),
    )


def _rules_for_scripts(policy: Policy) -> dict[str, str]:
    switches = {"audit_arguments": policy.audit.arguments, "audit_results": policy.audit.results}
    rules = {name: "1" for name, is_on in switches.items() if is_on}
    for name, agent in (policy.agents or {}).items():
        rate = agent.rate or Rate(0, 0)
        rules[f"quota {name}"] = f"{agent.max_pending or 0} {rate.count} {rate.span_ms}"
    return rules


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
        self.offering = Offering(self.manifest, ())

    async def refresh(self) -> bool:
        if changed := await super().refresh():
            self.offering = Offering(self.manifest, (tool for listed in self.lists.values() for tool in listed))
        return changed
