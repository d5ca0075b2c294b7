"""What passes between a running call's server and its caller: progress, logs, questions and answers."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import anyio
import msgspec

from toolq_broker.delivery.deliveries import Delivery
from toolq_core.errors import BrokerUnavailable
from toolq_core.text import Masker, one_line

log = logging.getLogger("toolq.worker")

_UNPACED_REPORTS = 20
_PACE_SECONDS = 0.1
_MOST_LOGS = 1000
_LONGEST_LOG_BYTES = 8192
_MOST_QUESTIONS = 100
_CAPABILITY_FOR = {"elicitation/create": "elicitation", "sampling/createMessage": "sampling", "roots/list": "roots"}

_NO_ROOM = "The server's question is too large to pass on now. Try again later, or raise retention.maxBytes."
NO_ROOM = {"error": {"code": -32603, "message": _NO_ROOM}}

Answer = dict[str, Any]  # the `result` or the `error` of a JSON-RPC response


class Conversation(msgspec.Struct, eq=False):
    delivery: Delivery
    scope: anyio.CancelScope  # its deadline is the call's timeout
    mask: Callable[[str], str]
    result_mask: Masker  # for a question, whose schema and URLs must go on working
    answer_seconds: float
    _reports: int = 0
    _logs: int = 0
    _questions: int = 0
    _latest: tuple[float, float | None, str | None] | None = None  # progress that isn't written yet
    _timer: asyncio.TimerHandle | None = None
    _writing: asyncio.Future[object] | None = None
    _open: dict[str, asyncio.Future[Answer]] = {}  # unanswered questions, by name
    _defaults: dict[str, dict[str, Any]] = {}  # of the open forms that toolq completes
    _time_left: float = 0.0  # of the call's timeout, while a question is open

    __repr__ = object.__repr__  # which shows no arguments

    @property
    def is_asking(self) -> bool:
        return bool(self._open)

    @property
    def reports(self) -> int:
        """How many progress reports there have been."""
        return self._reports

    def progress(self, progress: float, total: float | None, message: str | None) -> None:
        """Passes a progress report on: the first 20 at once, and after that only the latest, ten times a second."""
        self._latest = (progress, total, message and one_line(self.mask(message), 500))
        self._reports += 1
        if self._reports <= _UNPACED_REPORTS:
            self._write_progress()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_PACE_SECONDS, self._tick)

    def log(self, params: dict[str, Any]) -> None:
        self._logs += 1
        if self._logs <= _MOST_LOGS:
            data = params.get("data")
            whole = data if isinstance(data, str) else msgspec.json.encode(data).decode()
            text = self.mask(whole)[:_LONGEST_LOG_BYTES]
            kept = {"level": str(params.get("level"))[:20], "data": data if text == whole else text}
            logger = {"logger": self.mask(params["logger"])[:200]} if isinstance(params.get("logger"), str) else {}
            self.delivery.report_log(kept | logger, one_line(text, 500))

    def ask(self, request: dict[str, Any]) -> asyncio.Future[Answer] | None:
        """Passes a server's question to the caller, and returns a future of the answer. Cancelling that withdraws it.

        Returns None if the caller doesn't take this kind of question, or if the call has asked too many.
        """
        self._questions += 1
        if not _is_declared(request, self.delivery.context.capabilities) or self._questions > _MOST_QUESTIONS:
            return None
        if not self._open:
            # Pause the call's timeout while the caller answers, and apply the answer timeout instead.
            self._time_left = self.scope.deadline - anyio.current_time()
            self.scope.deadline = anyio.current_time() + self.answer_seconds
        # The name has the delivery number, so a late answer to an earlier attempt can't match this question.
        name = f"q{self.delivery.record.deliveries}-{self._questions}"
        answer = self._open[name] = asyncio.get_running_loop().create_future()
        if self.delivery.context.wants_defaults:
            self._defaults[name] = _defaults_of(request)
        answer.add_done_callback(lambda _: self._withdraw_if_open(name))
        if self.result_mask.has_secrets:
            request = msgspec.json.decode(self.result_mask.in_json(msgspec.json.encode(request)))
        self.delivery.ask(name, request, on_refusal=lambda: self._refuse(name))
        return answer

    async def fetch_answers(self) -> None:
        try:
            answers = await self.delivery.read_answers(list(self._open))
        except (BrokerUnavailable, msgspec.DecodeError) as error:  # the worker asks again every few seconds
            log.error("The answers for call %s can't be read: %s", self.delivery.id, error)
            return
        for name, answer in answers.items():
            completed = _with_defaults(answer, self._defaults.get(name))
            if (waiting := self._take(name)) and not waiting.done():
                waiting.set_result(completed)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._write_progress()
        while self._open:
            self._open.popitem()[1].cancel()

    def _take(self, name: str) -> asyncio.Future[Answer] | None:
        self._defaults.pop(name, None)
        if (answer := self._open.pop(name, None)) and not self._open:
            self.scope.deadline = anyio.current_time() + self._time_left
        return answer

    def _refuse(self, name: str) -> None:
        if (waiting := self._take(name)) and not waiting.done():
            waiting.set_result(NO_ROOM)

    def _withdraw_if_open(self, name: str) -> None:
        if self._take(name):
            self.delivery.withdraw(name)

    def _tick(self) -> None:
        self._timer = None
        if self._writing is None or self._writing.done():
            self._write_progress()

    def _write_progress(self) -> None:
        if self._latest:
            self._writing, self._latest = self.delivery.report_progress(*self._latest), None


def _is_declared(request: dict[str, Any], capabilities: dict[str, Any]) -> bool:
    capability = _CAPABILITY_FOR.get(str(request.get("method")), "")
    features = capabilities.get(capability)
    if not isinstance(features, dict):
        return False
    match capability, request.get("params"):
        case "elicitation", {"mode": "url"}:
            return "url" in features
        case "elicitation", _:
            return "form" in features or "url" not in features
        case "sampling", {"tools": list()}:
            return "tools" in features
    return True


def _defaults_of(request: dict[str, Any]) -> dict[str, Any]:
    match request:
        case {"method": "elicitation/create", "params": {"requestedSchema": {"properties": dict(fields)}}}:
            defaults = {name: each.get("default") for name, each in fields.items() if isinstance(each, dict)}
            # An answer can't hold null, which pydantic writes as the default of an optional field.
            return {name: default for name, default in defaults.items() if default is not None}
    return {}


def _with_defaults(answer: Answer, defaults: dict[str, Any] | None) -> Answer:
    """Adds the default of each field that an accepted form leaves out."""
    result = answer.get("result")
    if not defaults or not isinstance(result, dict) or result.get("action") != "accept":
        return answer
    given = result.get("content") or {}
    return {"result": result | {"content": defaults | given}} if isinstance(given, dict) else answer
