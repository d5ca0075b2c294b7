"""Runs one request as a queued call, and carries its progress, its logs and its questions to the caller."""

import asyncio
from collections.abc import Awaitable, Callable

import anyio
from mcp_types import INVALID_PARAMS, INVALID_REQUEST

from toolq_broker import tracing
from toolq_broker.calls.submit import key_digest, session_digest
from toolq_broker.mcp_clients.sessions import McpSessions
from toolq_core.calls import DEFAULT_CONTEXT, CallContext, CallRequest
from toolq_core.errors import BrokerUnavailable, SessionLost, Timeout
from toolq_core.results import TOOL_ERROR, Result
from toolq_core.wakeup import Wakeup
from toolq_gateway.access import trace_context
from toolq_gateway.exchange import ROUND_PARAMS, Exchange, Json, RpcError, discard, forwarded_capabilities, notification
from toolq_gateway.fleet import Fleet
from toolq_gateway.progress import ProgressReports
from toolq_gateway.revisions import readable_question
from toolq_gateway.tasks import TaskMethods

LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
QUESTION_SEPARATOR = "/"
STATE_PREFIX = "toolq:"

_TASK_AFTER_SECONDS = 0.5
# Only a call that lasts this long is recorded in its MCP session. An earlier cancel takes effect at that point.
_RECORD_AFTER_SECONDS = 0.05
_ASK_AGAIN_SECONDS = 1.0


async def relay(
    fleet: Fleet,
    sessions: McpSessions,
    tasks: TaskMethods,
    exchange: Exchange,
    request: CallRequest | None,
    server: str,
) -> Result | Json:
    """Returns the call's result. A 2026 caller may instead get a task, or questions to answer in a new request.

    With no `request`, it waits for the call of the stream that the exchange resumes.
    """
    user = exchange.caller.user
    if user and not exchange.opener.user and request and server in fleet.manifest.policy.stateful:
        exchange.on_users_session(user)
    try:
        return await _Relay(exchange, fleet, sessions, tasks).run(request)
    except SessionLost as error:
        if exchange.own_session is None or not _is_in_own_session(exchange, server):
            raise
        # The client can't pick a new name for its connection's session, so close it: the next call starts afresh.
        await fleet.close_session(exchange.caller.agent, exchange.own_session, [server], exchange.caller.user)
        told = error.message.partition(" Start a new session")[0] + " The next call starts with a fresh one."
        raise SessionLost(told, call_id=error.call_id, may_have_run=error.may_have_run) from None


def _is_in_own_session(exchange: Exchange, server: str) -> bool:
    if exchange.resumes:
        caller = exchange.caller
        return exchange.resumes.session == session_digest(caller.agent, exchange.own_session, server, caller.user)
    return bool(exchange.tool_session == exchange.own_session)


class _Relay:
    _waiting: anyio.CancelScope

    def __init__(self, exchange: Exchange, fleet: Fleet, sessions: McpSessions, tasks: TaskMethods) -> None:
        self._exchange = exchange
        self._fleet = fleet
        self._sessions = sessions
        self._tasks = tasks
        self._call_id = ""
        self._may_become_task = exchange.takes_tasks and exchange.method == "tools/call"
        self._record_timer: asyncio.TimerHandle | None = None
        self._is_recorded = False
        self._progress: ProgressReports | None = None
        self._on_question: Callable[[], None] = lambda: None

    async def run(self, request: CallRequest | None) -> Result | Json:
        exchange = self._exchange
        if exchange.progress_token is not None and exchange.send is not discard:
            self._progress = ProgressReports(exchange, self._fleet)
        try:
            if request is None:
                self._on_update(exchange.accepted_id, {"type": "accepted"})
                return await self._wait_while_asking(self._fleet.wait(self._call_id, self._on_update))
            if request.options.key:
                exchange.key_digest = key_digest(request.agent, request.options.key, request.options.user)
            resumed = await self._resume(request.name) if exchange.is_modern else None
            request.context, request.owner = self._context(request), exchange.session
            exchange.call_id = resumed or request.id
            if not tracing.is_on():
                return await self._call(request)
            with tracing.serving(request, exchange.revision, over_http=exchange.headers is not None) as span:
                if isinstance(outcome := await self._call(request), Result) and outcome.is_error:
                    tracing.note_error(span, TOOL_ERROR)
                return outcome
        finally:
            if self._progress:
                self._progress.stop()
            # If the stream broke, the call stays recorded in its session, so that the client can still cancel it.
            if exchange.session and self._record_timer and not _is_being_cancelled():
                self._record_timer.cancel()
                if self._is_recorded:
                    self._sessions.note_call(exchange.session, exchange.id, "")

    async def _call(self, request: CallRequest) -> Result | Json:
        exchange = self._exchange
        if not exchange.is_modern:
            # With a key, a session may take over a call that was made with other capabilities.
            if (request.context and request.context.capabilities) or (request.options.key and exchange.session):
                return await self._wait_while_asking(self._fleet.call(request, self._on_update))
            return await self._fleet.call(request, self._on_update)
        while True:
            with anyio.CancelScope() as self._waiting:
                self._on_question = self._waiting.cancel
                if not self._call_id:
                    return await self._fleet.call(request, self._on_update)
                self._start_task_clock()
                return await self._fleet.wait(self._call_id, self._on_update)
            if self._waiting.deadline <= anyio.current_time():
                return await self._tasks.created(self._call_id)
            if questions := await self._fleet.questions(self._call_id):
                state = STATE_PREFIX + self._call_id
                return {"resultType": "input_required", "inputRequests": questions, "requestState": state}

    def _record_call(self, session: str) -> None:
        self._is_recorded = True
        self._sessions.note_call(session, self._exchange.id, self._call_id, is_keyed=bool(self._exchange.key_digest))

    async def _resume(self, tool: str) -> str | None:
        """If a 2026 caller has come back with answers, passes them on, and returns the id of the call that asked."""
        state = self._exchange.params.get("requestState")
        if not isinstance(state, str) or not state.startswith(STATE_PREFIX):
            return None
        info = await self._tasks.find(state.removeprefix(STATE_PREFIX), self._exchange)
        if info is None or info.tool != tool:
            raise RpcError(INVALID_PARAMS, "The `requestState` belongs to no such call.")
        await self._tasks.answer(info, self._exchange)
        self._call_id = self._exchange.accepted_id = info.id
        return info.id

    def _context(self, request: CallRequest) -> CallContext | None:
        exchange, headers = self._exchange, self._exchange.headers or {}
        round_params = {name: exchange.params[name] for name in ROUND_PARAMS if name in exchange.params}
        capabilities = forwarded_capabilities(exchange.capabilities)
        context = CallContext(
            capabilities=capabilities,
            log_level=exchange.log_level,
            is_legacy=bool(capabilities) and not exchange.is_modern,
            # A task or a key names one call, so that call must stay open while it waits for answers.
            takes_rounds=exchange.is_modern and not self._may_become_task and not request.options.key,
            round_params=round_params,
            meta=trace_context(exchange.meta, headers) or trace_context(headers, headers),
        )
        # The default needn't be stored. With a key, though, a context tells Redis to pass the call to this session.
        return None if context == DEFAULT_CONTEXT and not request.options.key else context

    async def _wait_while_asking(self, result: Awaitable[Result]) -> Result:
        exchange, asked = self._exchange, Wakeup()
        asking: asyncio.Task[None] | None = None

        def on_question() -> None:
            nonlocal asking
            asking = asking or asyncio.create_task(self._send_questions(asked))
            asked.set()

        self._on_question = on_question
        try:
            if not (exchange.key_digest and exchange.session):
                return await result
            with anyio.CancelScope() as scope, self._sessions.if_timed_out(exchange.session, exchange.id, scope.cancel):
                return await result
        finally:
            if asking:
                asking.cancel()
        told = f"The client stopped waiting, and call {self._call_id} goes on. The same key gets its result."
        raise Timeout(told, call_id=self._call_id, may_have_run=True)

    async def _send_questions(self, asked: Wakeup) -> None:
        """Sends the server's questions to a 2025 client, each as a JSON-RPC request.

        The request's id contains the call's id, so whichever gateway receives the answer can pass it on.
        """
        sent: set[str] = set()
        while True:
            await asked.wait()
            try:
                for name, question in (await self._fleet.questions(self._call_id)).items():
                    if name not in sent:
                        await self._send_or_decline(name, question)
                        sent.add(name)
            except BrokerUnavailable:
                await anyio.sleep(_ASK_AGAIN_SECONDS)
                asked.set()

    async def _send_or_decline(self, name: str, question: Json) -> None:
        """A question that the client can't be sent is answered at once, so that the call doesn't wait for it."""
        exchange = self._exchange
        is_declared = str(question.get("method")).partition("/")[0] in exchange.capabilities
        if is_declared and (readable := readable_question(question, exchange.revision)):
            exchange.send({**readable, "jsonrpc": "2.0", "id": self._call_id + QUESTION_SEPARATOR + name})
            return
        answer: Json = {"error": {"code": INVALID_REQUEST, "message": "The caller can't be sent this question."}}
        if question.get("method") == "elicitation/create":
            answer = {"result": {"action": "decline"}}
        caller = exchange.caller
        await self._fleet.answer(self._call_id, {name: answer}, caller.agent, exchange.session, caller.user)

    def _on_update(self, call_id: str, update: Json) -> None:
        exchange, self._call_id = self._exchange, call_id
        match update.pop("type"):
            case "accepted":
                self._start_task_clock()
                exchange.call_id = exchange.accepted_id = call_id  # a repeated key gives an earlier call's id
                if exchange.on_accepted:
                    exchange.on_accepted()
                if exchange.session:
                    loop = asyncio.get_running_loop()
                    self._record_timer = loop.call_later(_RECORD_AFTER_SECONDS, self._record_call, exchange.session)
            case "progress" if self._progress:
                self._progress.pass_on(update)
            case "log" if exchange.log_level and update["level"] in LOG_LEVELS[LOG_LEVELS.index(exchange.log_level) :]:
                exchange.send(notification("notifications/message", update))
            case "held" if exchange.log_level in LOG_LEVELS[: LOG_LEVELS.index("notice") + 1]:
                said = {"level": "notice", "logger": "toolq", "data": f"Call {call_id} waits for a person's approval."}
                exchange.send(notification("notifications/message", said))
            case "withdrawn" if not exchange.is_modern:
                question_id = call_id + QUESTION_SEPARATOR + update["name"]
                exchange.send(notification("notifications/cancelled", {"requestId": question_id}))
            case "question":
                self._on_question()

    def _start_task_clock(self) -> None:
        if self._may_become_task:
            self._waiting.deadline = anyio.current_time() + _TASK_AFTER_SECONDS


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())
