"""Reviewing and accepting the changes to a pinned server's tools."""

import asyncio
import difflib
import json
from typing import Literal, NamedTuple

from toolq_broker.catalog import manifests
from toolq_broker.redis.link import Link
from toolq_core.errors import InvalidArguments, ServerUnavailable
from toolq_core.policy import by_remote_name, is_withheld, pinned_part
from toolq_core.text import one_line, readable_json
from toolq_core.tools import Tool


class ToolChange(NamedTuple):
    name: str
    kind: Literal["new", "changed", "removed"]
    diff: list[str]


class PinReview(NamedTuple):
    """How a pinned server's published list differs from the accepted one."""

    server: str
    accepted: str
    digest: str
    changes: list[ToolChange]


async def read_pins(link: Link) -> dict[str, str]:
    return dict(sorted((await link.read_hash(link.keys.pins)).items()))


async def set_pin(
    link: Link, server: str, digest: str | None, *, replaces: str | None, by: str, note: str = ""
) -> bool:
    """Pins a tool list, or with no `digest` drops the pin. Returns False if the pin or the list changed meanwhile."""
    return bool(await link.run("catalog/pin", server=server, digest=digest, replaces=replaces, by=by, message=note))


async def review(link: Link, server: str) -> PinReview:
    accepted, listing = (await read_pins(link)).get(server), (await manifests.read_manifest(link)).listed.get(server)
    if listing is None:
        raise ServerUnavailable(f"Server {server!r} has no tool list to accept. See `toolq status`.")
    if accepted is None:
        raise InvalidArguments(f"Server {server!r} isn't pinned. Give it `pin: true`.")
    before, after = [await manifests.read_tool_list(link, digest) for digest in (accepted, listing.digest)]
    if before is None or after is None:
        raise changed_meanwhile(server)
    pinned, offered = by_remote_name(before), by_remote_name(after)
    changes = []
    for name, tool in after.items():
        if is_withheld(tool, pinned):
            earlier = pinned.get(tool.remote_name)
            changes.append(ToolChange(name, "changed" if earlier else "new", _diff(earlier, tool.original)))
    changes += [ToolChange(name, "removed", []) for name, tool in before.items() if tool.remote_name not in offered]
    return PinReview(server, accepted, listing.digest, changes)


async def accept(link: Link, seen: PinReview, *, by: str) -> None:
    """Pins exactly the list that was reviewed, never one that the server has listed since."""
    summary = one_line(", ".join(f"{change.kind}: {change.name}" for change in seen.changes))
    if not await set_pin(link, seen.server, seen.digest, replaces=seen.accepted, by=by, note=summary):
        raise changed_meanwhile(seen.server)


async def is_published(link: Link, reviewed: PinReview) -> bool:
    """Whether the policy in force has the reviewed list as the server's pin."""
    return (await manifests.read_manifest(link)).policy.pins.get(reviewed.server) == reviewed.digest


async def wait_until_published(link: Link, accepted: PinReview) -> bool:
    """Waits a moment for the registry to publish the new pin, so that the operator's next call finds the tools."""
    for _ in range(60):
        if await is_published(link, accepted):
            return True
        await asyncio.sleep(0.05)
    return False


def changed_meanwhile(server: str) -> InvalidArguments:
    return InvalidArguments(f"The tools of {server!r}, or its pin, have changed meanwhile. Review them again.")


def _diff(before: Tool | None, after: Tool) -> list[str]:
    old, new = (
        readable_json(json.dumps(pinned_part(tool.definition), indent=2, sort_keys=True)).splitlines() if tool else []
        for tool in (before, after)
    )
    return list(difflib.unified_diff(old, new, lineterm=""))[2:]
