"""An approver's requests. The gateway refuses them to any other token."""

from toolq._http.gateway import Gateway, segment
from toolq_core import api
from toolq_core.calls import CallInfo, new_id
from toolq_core.errors import Denied, UnknownCall


class HttpApprovals:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def held(self) -> list[CallInfo] | None:
        """All the calls that wait for this approver, or None if the token isn't one's."""
        page, calls = api.HeldCalls([], ""), list[CallInfo]()
        while page.next is not None:
            params = {"after": page.next, "limit": api.MOST_HELD_CALLS}
            try:
                page = await self._gateway.ask("GET", "/v1/approvals", api.HeldCalls, params=params, takes=60)
            except Denied:
                return None
            calls += page.calls
        return calls

    async def find(self, call_id: str) -> api.Approval | None:
        try:
            return await self._read(call_id)
        except (Denied, UnknownCall):
            return None

    async def decide(self, call_id: str, *, approve: bool, reason: str | None, digest: str | None) -> bool | None:
        """Without a `digest`, it decides on the arguments that are held now."""
        path = f"/v1/approvals/{segment(call_id)}/{'approve' if approve else 'deny'}"
        try:
            if approve and not digest:
                digest = (await self._read(call_id)).digest
            decision = api.NewDecision(digest, reason, new_id())
            return (await self._gateway.ask("POST", path, api.Decided, body=decision)).applied
        except UnknownCall:
            return None

    async def _read(self, call_id: str) -> api.Approval:
        return await self._gateway.ask("GET", f"/v1/approvals/{segment(call_id)}", api.Approval)
