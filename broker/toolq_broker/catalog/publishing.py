"""Electing the one registry that may publish, and writing its manifests to Redis."""

import hashlib
from collections.abc import Iterator
from typing import Any

import msgspec

from toolq_broker.catalog.content import PIECE_BYTES, Content, carry
from toolq_broker.redis import pacing
from toolq_broker.redis.link import Link
from toolq_core.fleet import Manifest
from toolq_core.limits import Rate, Retention
from toolq_core.policy import Policy
from toolq_core.skill_catalog import SkillManifest

_FIELDS_AT_ONCE = 2000


async def lead(link: Link, registry: str, life: float, retention: Retention) -> bool:
    """Takes or renews the lead for `life` seconds, and sets the fleet's retention. False if another registry leads."""
    settings = msgspec.json.encode(msgspec.structs.asdict(retention))
    return bool(await link.run("catalog/lead", registry=registry, life_ms=int(life * 1000), retention=settings))


async def step_down(link: Link, registry: str) -> None:
    await link.run("catalog/lead", registry=registry)


async def publish_skills(link: Link, registry: str, manifest: SkillManifest, *, replaces: str) -> bool:
    digests = " ".join(manifest.parts)
    return await _publish(link, registry, manifest, subject="skills", digests=digests, replaces=replaces)


async def publish_tools(
    link: Link, registry: str, manifest: Manifest, *, replaces: str, policy_changes: dict[str, Any], by: str
) -> bool:
    """Stores the manifest, its policy and its servers' names in one step, and audits any change of policy."""
    policy, pages = _stamped_policy(manifest.policy), _in_pages(policy_changes)
    fields: dict[str, Any] = {"policy_stamp": policy.digest, "policy_changes": next(pages, None), "by": by}
    if await link.command("HGET", link.keys.policy, "stamp") != policy.digest.encode():
        fields |= {
            "policy": await carry(link, policy),
            "policy_fields": await stage_policy(link, manifest.policy, policy.digest),
        }
    fields["servers"] = "\n".join(manifest.servers)
    digests = " ".join(manifest.digests.values())
    if not await _publish(link, registry, manifest, subject="tools", digests=digests, replaces=replaces, **fields):
        return False
    for page in pages:
        await link.run("catalog/audit_policy", by=by, changes=page)
    return True


async def _publish(link: Link, registry: str, manifest: Manifest | SkillManifest, **fields: Any) -> bool:
    """Returns False if this registry no longer leads, the stored stamp isn't `replaces`, or content is missing."""
    document = _stamped(manifest)
    fields |= {"registry": registry, "stamp": document.digest, "generation": manifest.generation}
    return bool(await link.run("catalog/publish", manifest=await carry(link, document), **fields))


def stamp_of(policy: Policy) -> str:
    return _stamped_policy(policy).digest


def _stamped_policy(policy: Policy) -> Content:
    """Readers ignore fields that they don't know. A worker that would ignore a guard fails to read the pair instead."""
    return _stamped((guards, policy) if (guards := policy.guards) else policy)


def _stamped(value: object) -> Content:
    document = msgspec.json.encode(value)
    return Content(hashlib.sha1(document, usedforsecurity=False).hexdigest(), document)


def _in_pages(changes: dict[str, Any]) -> Iterator[bytes]:
    pages = pacing.in_pages(changes.items(), lambda change: len(msgspec.json.encode(change)), PIECE_BYTES)
    return (msgspec.json.encode(dict(page)) for page in pages)


async def stage_policy(link: Link, policy: Policy, stamp: str) -> tuple[str, int]:
    name, fields = link.keys.staged + f"policy-{stamp}", list(_fields_for_scripts(policy).items())
    for first in range(0, len(fields), _FIELDS_AT_ONCE):
        words = [word for pair in fields[first : first + _FIELDS_AT_ONCE] for word in pair]
        await link.run("catalog/stage_fields", name=name, fields=words)
    return name, len(fields)


def _fields_for_scripts(policy: Policy) -> dict[str, str]:
    switches = {"audit_arguments": policy.audit.arguments, "audit_results": policy.audit.results}
    fields = {name: "1" for name, is_on in switches.items() if is_on}
    if policy.min_replicas is not None:
        fields["min_replicas"] = str(policy.min_replicas)
    for name, agent in (policy.agents or {}).items():
        rate = agent.rate or Rate(0, 0)
        fields[f"quota {name}"] = f"{agent.max_pending or 0} {rate.count} {rate.span_ms} {agent.weight}"
        if own := agent.per_user:
            rate = own.rate or Rate(0, 0)
            fields[f"user-quota {name}"] = f"{own.max_pending or 0} {rate.count} {rate.span_ms}"
    return fields
