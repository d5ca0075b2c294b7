"""What an operator does to a fleet. Each action is audited in the step that makes it, under the name `by`."""

import asyncio
import difflib
import getpass
import json
import socket
from typing import Literal, NamedTuple

from toolq_broker import calls, catalog
from toolq_broker.link import Link
from toolq_core.errors import InvalidArguments, ServerUnavailable
from toolq_core.policy import is_withheld, pinned_part
from toolq_core.text import one_line
from toolq_core.tools import Tool

Pausable = Literal["server", "agent"]


def operator(given: str | None = None) -> str:
    """Who acts. Whoever has Redis's credentials is trusted to say so, as with an agent's name."""
    if given is not None:
        return calls.checked_name("operator's name", given)
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = "unknown"
    return f"{user}@{socket.gethostname()}"


async def decide(link: Link, call_id: str, *, approve: bool, by: str, reason: str | None = None) -> bool | None:
    """Whether the call was held, and is now decided. None if it is unknown."""
    reason = reason and one_line(reason, 500)
    refusal = None if approve else f"{by} denied the call" + (f": {reason.rstrip('.')}." if reason else ".")
    reply = await link.run("decide", id=call_id, decision=calls.new_id(), by=by, reason=reason, refusal=refusal)
    return None if reply is None else bool(reply)


async def restart(link: Link, server: str, *, by: str) -> int:
    """How many workers were asked."""
    if asked := await link.run("restart", server=server, by=by):
        return int(asked)
    raise ServerUnavailable(f"No worker serves {server!r}. Start `toolq worker CONFIG`.")


async def note_shutdown(link: Link, worker: str, *, by: str) -> None:
    await link.run("note_shutdown", worker=one_line(worker, calls.LONGEST_NAME), by=by)


async def set_paused(link: Link, kind: Pausable, name: str, *, paused: bool, by: str) -> bool:
    """False if it was so already."""
    name = calls.checked_name(kind, name)
    return bool(await link.run("pause", kind=kind, name=name, resume=None if paused else 1, by=by))


async def read_paused(link: Link, kind: Pausable) -> list[str]:
    subjects = map(bytes.decode, await link.command("ZRANGE", link.keys.pauses, "+inf", "+inf", "BYSCORE"))
    return [subject.partition(" ")[2] for subject in subjects if subject.startswith(f"{kind} ")]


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
    stored = list(map(bytes.decode, await link.command("HGETALL", link.keys.pins)))
    return dict(sorted(zip(stored[::2], stored[1::2], strict=True)))


async def review(link: Link, server: str) -> PinReview:
    accepted, listing = (await read_pins(link)).get(server), (await catalog.read_manifest(link)).listed.get(server)
    if listing is None:
        raise ServerUnavailable(f"Server {server!r} has no tool list to accept. See `toolq status`.")
    if accepted is None:
        raise InvalidArguments(f"Server {server!r} isn't pinned. Give it `pin: true`.")
    before, after = [await catalog.read_tool_list(link, digest) for digest in (accepted, listing.digest)]
    if before is None or after is None:
        raise _changed_meanwhile(server)
    changes = [
        ToolChange(name, "changed" if name in before else "new", _diff(before.get(name), tool))
        for name, tool in after.items()
        if is_withheld(tool, before)
    ]
    changes += [ToolChange(name, "removed", []) for name in before if name not in after]
    return PinReview(server, accepted, listing.digest, changes)


async def accept(link: Link, seen: PinReview, *, by: str) -> None:
    """Accepts the very list that was reviewed, whatever the server lists by now."""
    summary = one_line(", ".join(f"{change.kind}: {change.name}" for change in seen.changes))
    if not await link.run(
        "pin", server=seen.server, digest=seen.digest, replaces=seen.accepted, by=by, message=summary
    ):
        raise _changed_meanwhile(seen.server)


async def pin_is_published(link: Link, accepted: PinReview) -> bool:
    """Waits a moment for that, so that the operator's next call finds the tools."""
    for _ in range(60):
        if (await catalog.read_manifest(link)).policy.pins.get(accepted.server) == accepted.digest:
            return True
        await asyncio.sleep(0.05)
    return False


def _changed_meanwhile(server: str) -> InvalidArguments:
    return InvalidArguments(f"The tools of {server!r}, or its pin, have changed meanwhile. Review them again.")


def _diff(before: Tool | None, after: Tool) -> list[str]:
    # As ASCII, so that a character which can't be seen is spelled out.
    old, new = (
        json.dumps(pinned_part(tool.definition), indent=2, sort_keys=True).splitlines() if tool else []
        for tool in (before, after)
    )
    return list(difflib.unified_diff(old, new, lineterm=""))[2:]
