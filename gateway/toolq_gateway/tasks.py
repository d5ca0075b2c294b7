"""The tasks extension. A task is a call's record, so it outlives its gateway, and any gateway can answer for it."""

import time
from datetime import UTC, datetime

from mcp_types import INTERNAL_ERROR, INVALID_PARAMS, MISSING_REQUIRED_CLIENT_CAPABILITY

from toolq_broker.calls import records
from toolq_core.calls import CallInfo, State
from toolq_core.errors import ToolqError
from toolq_core.names import LONGEST_NAME
from toolq_gateway import results
from toolq_gateway.connect.elicitation import Elicitation
from toolq_gateway.exchange import TASKS, Exchange, Json, RpcError
from toolq_gateway.fleet import Fleet
from toolq_gateway.ownership import find_own

_POLL_MS = 500
_STATUS = {
    State.INPUT_REQUIRED: "input_required",
    State.COMPLETED: "completed",
    State.CANCELLED: "cancelled",
    State.FAILED: "failed",
    State.INTERRUPTED: "failed",
}
_MESSAGES = {State.HELD: "It waits for a person's approval.", State.WAITING: "The script waits for its steps."}


class TaskMethods:
    def __init__(self, fleet: Fleet, elicitation: Elicitation) -> None:
        self._fleet = fleet
        self._elicitation = elicitation

    async def created(self, call_id: str) -> Json:
        return {"resultType": "task", **await self._describe(await self._fleet.info(call_id))}

    async def get(self, exchange: Exchange) -> Json:
        info = await self._own(exchange)
        task = await self._describe(info)
        if info.state is State.INPUT_REQUIRED:
            task["inputRequests"] = await self._fleet.questions(info.id)
        elif task["status"] in ("completed", "failed"):
            limit = self._fleet.manifest.policy.of(info.agent).max_output_bytes
            try:
                outcome = await self._fleet.wait(info.id)
                task["result"] = results.tool_result(outcome, exchange.revision, max_output_bytes=limit)
            except ToolqError as stored:
                error = await self._elicitation.explain(stored, exchange)
                data = {"toolq/error": results.error_fields(error)}
                task |= {"status": "failed", "error": {"code": INTERNAL_ERROR, "message": error.message, "data": data}}
        return task

    async def update(self, exchange: Exchange) -> Json:
        await self.answer(await self._own(exchange), exchange)
        return {}

    async def cancel(self, exchange: Exchange) -> Json:
        await self._fleet.cancel((await self._own(exchange)).id)
        return {}

    async def answer(self, info: CallInfo, exchange: Exchange) -> None:
        responses = exchange.params.get("inputResponses", {})
        if not isinstance(responses, dict) or not all(isinstance(response, dict) for response in responses.values()):
            raise RpcError(INVALID_PARAMS, "`inputResponses` must map each request's key to its result.")
        answers = {name: {"result": response} for name, response in responses.items()}
        await self._fleet.answer(info.id, answers, info.agent, user=info.user)

    async def find(self, call_id: object, exchange: Exchange) -> CallInfo | None:
        """Returns the call if this caller may see it: it must be its own, and belong to no MCP session."""
        if not isinstance(call_id, str) or len(call_id) > LONGEST_NAME:
            return None
        record = await find_own(self._fleet, exchange.caller, call_id)
        return record.info(call_id) if record and not record.owner else None

    async def _own(self, exchange: Exchange) -> CallInfo:
        if not exchange.takes_tasks:
            needed: Json = {"requiredCapabilities": {"extensions": {TASKS: {}}}}
            raise RpcError(MISSING_REQUIRED_CLIENT_CAPABILITY, f"Declare the extension {TASKS}.", needed, status=400)
        if info := await self.find(exchange.params.get("taskId"), exchange):
            return info
        raise RpcError(INVALID_PARAMS, "There is no such task: its id is wrong, or it is past retention.")

    async def _describe(self, info: CallInfo) -> Json:
        life_ms = await records.read_life_ms(self._fleet.link, info)
        return {
            "taskId": info.id,
            "status": _STATUS.get(info.state, "working"),
            **({"statusMessage": _MESSAGES[info.state]} if info.state in _MESSAGES else {}),
            "createdAt": _timestamp(info.created),
            "lastUpdatedAt": _timestamp(info.finished or info.started or info.created),
            "ttlMs": max(0, (info.finished or int(time.time() * 1000)) - info.created) + life_ms,
            "pollIntervalMs": _POLL_MS,
        }


def _timestamp(milliseconds: int) -> str:
    return datetime.fromtimestamp(milliseconds / 1000, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
