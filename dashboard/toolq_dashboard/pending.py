"""What waits for a person: held calls, interrupted ones, and changes to pinned servers."""

from contextlib import suppress

from toolq_broker.calls import records
from toolq_broker.catalog import pins
from toolq_broker.redis.link import Link
from toolq_core.backend import Json
from toolq_core.calls import CallInfo, State
from toolq_core.errors import InvalidArguments, ServerUnavailable
from toolq_core.fleet import Manifest
from toolq_core.text import one_line
from toolq_dashboard.excerpts import LONGEST_TEXT, document

_CALLS_SHOWN = 25
_PINS_SHOWN = 10


def describe_call(info: CallInfo) -> Json:
    """Summarises a call for the page. It leaves out `upstream`, where a server may have put anything."""
    return {
        "id": info.id,
        "tool": info.tool,
        "agent": info.agent,
        "user": info.user,
        "time": (info.finished or info.created) / 1000,
        "code": info.code,
        "message": one_line(info.message or "", 500),
        "digest": info.held_digest,
    }


class Pending:
    """Reads the pending items. Arguments and diffs are costly to read, so they are cached while they are pending."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._arguments: dict[tuple[str, str | None], Json] = {}
        self._reviews: dict[tuple[str, str, str], Json] = {}

    async def held(self, *, with_arguments: bool) -> Json:
        """Returns the calls that wait for approval. The oldest come first, because they expire first."""
        total, infos = await records.read_waiting(self._link, State.HELD, _CALLS_SHOWN)
        shown = [(info.id, info.held_digest) for info in infos if with_arguments]
        self._arguments = {call: self._arguments.get(call) or await self._read_arguments(call[0]) for call in shown}
        items = [describe_call(one) | {"arguments": self._arguments.get((one.id, one.held_digest))} for one in infos]
        return {"items": items, "total": total}

    async def interrupted(self) -> Json:
        total, infos = await records.read_waiting(self._link, State.INTERRUPTED, _CALLS_SHOWN)
        return {"items": list(map(describe_call, infos)), "total": total}

    async def pins(self, manifest: Manifest) -> Json:
        changed = [
            (server, accepted, listing.digest)
            for server, accepted in (await pins.read_pins(self._link)).items()
            if (listing := manifest.listed.get(server)) and listing.digest != accepted
        ]
        known, self._reviews = self._reviews, {}
        items: list[Json] = []
        for change in changed:
            with suppress(InvalidArguments, ServerUnavailable):  # it changed again; the next refresh shows it
                review = self._reviews[change] = known.get(change) or await self._review(change[0])
                items += [review] if review["diff"] else []
        return {"items": items[:_PINS_SHOWN], "total": len(items)}

    async def _read_arguments(self, call_id: str) -> Json:
        return document(await records.read_arguments(self._link, call_id) or b"{}")

    async def _review(self, server: str) -> Json:
        review = await pins.review(self._link, server)
        diff = "\n".join(line for change in review.changes for line in (f"{change.kind}: {change.name}", *change.diff))
        return {
            "server": server,
            "accepted": review.accepted,
            "digest": review.digest,
            "diff": diff[:LONGEST_TEXT],
            "isCut": len(diff) > LONGEST_TEXT,
        }
