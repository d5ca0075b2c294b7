"""What an approver can do, for /v1 and the pages alike. To them, a call outside their `approves` doesn't exist."""

import hashlib
import heapq

import msgspec

from toolq_broker.calls import control, finding, records
from toolq_broker.calls.record import Record, decode_summary, read_payload
from toolq_broker.redis.link import Link
from toolq_core.api import Approval, ApprovalStatus, Decided, HeldCalls, NewDecision
from toolq_core.calls import TOOLS_CALL, CallInfo, State
from toolq_core.errors import Denied, Expired, InvalidArguments, UnknownCall
from toolq_core.reshaping import Reshaping
from toolq_core.tools import Tool
from toolq_gateway.approvals.approver import Approver

_OWN_CALL = "Nobody decides on a call that may be their own. Ask another approver."


class Desk:
    def __init__(self, link: Link, approver: Approver) -> None:
        self._link = link
        self._approver = approver

    async def held(self, after: str, limit: int) -> HeldCalls:
        """A page starts after a call's place, and not at a number, so deciding on some calls skips no others."""
        found: dict[str, CallInfo] = {}
        async for call_id, record in finding.held_records(self._link):
            place = f"{record.created:015}-{call_id}"
            if place > after and not self._approver.may_have_made(record) and await self._name_for(call_id, record):
                found[place] = _without_replies(record.info(call_id))
            if len(found) > 2 * limit:
                found = {place: found[place] for place in heapq.nsmallest(limit + 1, found)}
        places = sorted(found)[:limit]
        return HeldCalls([found[place] for place in places], places[-1] if len(found) > limit else None)

    async def read(self, call_id: str) -> Approval:
        record, name = await self._find(call_id)
        approval = _approval(call_id, record, name)
        if approval.status != "held":
            return approval
        if self._approver.may_have_made(record):  # hooks may have added what its maker mustn't see
            return Approval(call_id, "held", _OWN_CALL)
        payload = record.arguments_to_send
        if (arguments := await read_payload(self._link, call_id, record, payload)) is None:  # it has just ended
            return _approval(call_id, *await self._find(call_id))
        approval.info, approval.digest = _without_replies(record.info(call_id)), record.held_digest
        approval.arguments = msgspec.Raw(arguments)
        approval.script = await records.read_script(self._link, record.parent)
        return approval

    async def decide(self, call_id: str, decision: NewDecision, *, approve: bool) -> Decided:
        record, name = await self._find(call_id)
        if self._approver.may_have_made(record):
            raise Denied(_OWN_CALL)
        if approve and not decision.digest and record.state is State.HELD:
            raise InvalidArguments("An approval needs the `digest` of the arguments that were shown.")
        # It is a hash, so that nobody who repeats another's request is told that their own took effect.
        resent = decision.request_id and hashlib.sha256(f"{name} {approve} {decision.request_id}".encode()).hexdigest()
        digest, reason = decision.digest or record.held_digest, decision.reason or None
        applied = await control.decide(
            self._link, call_id, approve=approve, by=name, reason=reason, digest=digest, decision=resent
        )
        if applied:  # Redis isn't asked again, since a failure now would hide that the decision was made
            how: ApprovalStatus = "approved" if approve else "denied"
            return Decided(True, Approval(call_id, how, f"It was {how} by {name}.", name))
        approval = _approval(call_id, *await self._find(call_id))
        if approval.status == "held":
            approval.message = "It has other arguments than those that were shown. Review it again."
        return Decided(False, approval)

    async def _find(self, call_id: str) -> tuple[Record, str]:
        """A call that is or was held, and the approver's name for it."""
        record = await records.read_confirmed(self._link, call_id)
        if record and record.held_digest and (name := await self._name_for(call_id, record)):
            return record, name
        message = f"No call {call_id} waits for you: the id is wrong, it isn't yours to decide, or it ended long ago."
        raise UnknownCall(message, call_id=call_id, may_have_run=True)

    async def _name_for(self, call_id: str, record: Record) -> str | None:
        """`approves` is matched against the same names as `requireApproval`, also for a resource or a prompt."""
        if record.method == TOOLS_CALL:
            return self._approver.name_for(_tool_of(record))
        params = msgspec.json.decode(await read_payload(self._link, call_id, record, "arguments") or b"{}")
        if record.method == "prompts/get" and "name" not in params:  # a completed call's arguments aren't kept
            return None
        tool = Tool.for_permission(record.server, record.method, params)
        return self._approver.name_for(tool) if tool else None


def _tool_of(record: Record) -> Tool:
    """A stand-in with the names that the call's tool had."""
    summary = decode_summary(record.summary)
    original = {"name": summary.remote_tool_name or ""}
    definition = {"name": summary.renamed_to or summary.remote_tool_name}
    reshaping = Reshaping(original) if summary.renamed_to else None
    return Tool(record.tool, record.server, "", "execute", "guess", False, definition, reshaping=reshaping)


def _approval(call_id: str, record: Record, name: str) -> Approval:
    if record.state is State.HELD:
        return Approval(call_id, "held", "It waits for a decision.")
    if by := record.decided_by:
        how: ApprovalStatus = "denied" if control.was_denied(record) else "approved"
        info = _without_replies(record.info(call_id)) if by == name else None
        return Approval(call_id, how, f"It was {how} by {by}.", by, info)
    if record.code == Expired.code:
        return Approval(call_id, "expired", "It expired before anyone decided, and didn't run.")
    return Approval(call_id, "withdrawn", "It was withdrawn before anyone decided, and didn't run.")


def _without_replies(info: CallInfo) -> CallInfo:
    """An error's message may quote the server, and so counts as a result."""
    return msgspec.structs.replace(info, message=None, upstream=None, worker=None)
