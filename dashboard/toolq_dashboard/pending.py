"""What waits for a person: held calls, interrupted ones, and changes to pinned servers."""

from contextlib import suppress

from toolq_broker.calls import records
from toolq_broker.calls.record import read_payload
from toolq_broker.catalog import pins
from toolq_broker.catalog.manifests import read_manifest
from toolq_broker.history.story import explain
from toolq_broker.operate.actions import Approve, require_held
from toolq_broker.redis.link import Link
from toolq_core.backend import Json
from toolq_core.calls import CallInfo, State
from toolq_core.diffs import mark_words
from toolq_core.errors import InvalidArguments, ServerError, ServerUnavailable
from toolq_core.fleet import Manifest
from toolq_core.policy import Disclosure
from toolq_core.recent import Recent
from toolq_core.text import one_line
from toolq_dashboard.excerpts import LONGEST_TEXT, Search, document, excerpt, script

_LONGEST_IN_A_ROW = 300
_ROWS_CACHED = 500


def describe_call(info: CallInfo) -> Json:
    """A call's record for a page. It leaves out `upstream`, where a server may have put anything."""
    return info.to_json() | {"upstream": None, "message": one_line(explain(info) or "", 1000)}


async def review_call(link: Link, call_id: str, *, may_act: bool = True) -> Json:
    """What an operator sees before they act on a call. The digest and the arguments are from one reading of it."""
    policy, record = (await read_manifest(link)).policy, await records.require_record(link, call_id)
    shown, is_to_decide = policy.flower, may_act and record.state in (State.HELD, State.INTERRUPTED)
    has_arguments = shown.arguments or (policy.flower_dialogs and is_to_decide)
    name = record.arguments_to_send if record.state is State.HELD else "arguments"
    arguments = await read_payload(link, call_id, record, name) if has_arguments else None
    info = record.info(call_id)
    late = await _late_result(link, info, shown, LONGEST_TEXT)
    code = await records.read_script(link, record.parent) if has_arguments else None
    payloads = {"arguments": arguments and document(arguments), "lateResult": late, "parentScript": script(code)}
    return describe_call(info) | payloads


async def require_reviewed(link: Link, approval: Approve) -> None:
    """Refuses an approval from a page that can't have shown all of the arguments."""
    await require_held(link, approval.id)
    arguments = (await review_call(link, approval.id))["arguments"]
    if not approval.digest or not arguments or arguments["isCut"]:
        raise InvalidArguments(f"Flower approves only arguments that it has shown. Run `toolq approve {approval.id}`.")


async def _late_result(link: Link, info: CallInfo, shown: Disclosure, limit: int) -> Json | None:
    with suppress(ServerError):  # it can't be read, and still proves that the tool ran
        if info.has_late_result and (late := await records.read_late_result(link, info.id)):
            return {"isError": late.is_error, "content": excerpt(late.text, limit) if shown.results else None}
    return None


class Pending:
    """Reads the pending items. Payloads and diffs are costly to read, so they are cached."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._payloads: Recent[Json] = Recent(_ROWS_CACHED)
        self._reviews: dict[tuple[str, str, str], Json] = {}

    async def calls(self, state: State, search: Search, shown: Disclosure) -> Json:
        """A page of the held calls, the oldest first, or of the interrupted ones, the newest first."""
        total = await records.count_waiting(self._link, state)
        infos = await records.read_waiting(self._link, state, search.size, search.start_among(total))
        return search.page([describe_call(info) | await self._payloads_of(info, shown) for info in infos], total)

    async def pins(self, manifest: Manifest, search: Search) -> Json:
        known, self._reviews = self._reviews, {}
        items: list[Json] = []
        for server, accepted in (await pins.read_pins(self._link)).items():
            if not (listing := manifest.listed.get(server)):
                continue
            if listing.digest != accepted:
                with suppress(InvalidArguments, ServerUnavailable):  # it changed again; the next refresh shows it
                    change = server, accepted, listing.digest
                    review = self._reviews[change] = known.get(change) or await self._review(server)
                    items += [review] if review["lines"] else []
            elif listing.withheld:
                items.append({"server": server, "isUnpublished": True})
        return search.page_of(items)

    async def _payloads_of(self, info: CallInfo, shown: Disclosure) -> Json:
        payloads = self._payloads.get((info.id, info.created, info.state, info.has_late_result, shown), dict)
        if not payloads:
            arguments = await records.read_arguments(self._link, info.id) if shown.arguments else None
            late = await _late_result(self._link, info, shown, _LONGEST_IN_A_ROW)
            payloads |= {"arguments": arguments and document(arguments, _LONGEST_IN_A_ROW, 0), "lateResult": late}
        return payloads

    async def _review(self, server: str) -> Json:
        review = await pins.review(self._link, server)
        lines = (line for change in review.changes for line in (f"{change.kind}: {change.name}", *change.diff))
        diff = excerpt("\n".join(lines))
        return {
            "server": server,
            "accepted": review.accepted,
            "digest": review.digest,
            "lines": mark_words(diff["text"].splitlines()),
            "isCut": diff["isCut"],
        }
