"""JSON-RPC with one server, over any transport. Arguments and results pass through as bytes, undecoded."""

import asyncio
import itertools
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import msgspec

from toolq_core.errors import ServerError
from toolq_core.limits import Limits
from toolq_worker.mcp.conversation import Answer, Conversation
from toolq_worker.mcp.decoding import Message, TooManyValues, decode_message
from toolq_worker.mcp.interface import Lost, Unsent
from toolq_worker.mcp.loop_share import LoopShare

METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
ENVELOPE_BYTES = 4096

_HANDSHAKES = ("initialize", "server/discover")
_DEFAULT_ANSWERS: dict[str, Answer] = {"ping": {"result": {}}, "elicitation/create": {"result": {"action": "decline"}}}
# A cancelled call may keep running on the server. For this long, its logs and questions could pass for another's.
_AMBIGUOUS_SECONDS = 60.0
_VERSION = rb'"jsonrpc"\s*:\s*"2\.0"'
_ID_FIRST = re.compile(rb'\s*\{\s*(?:%b\s*,\s*)?"id"\s*:\s*(\d{1,18})\s*,\s*(?!"method")' % _VERSION)
_ID_LAST = re.compile(rb'"id"\s*:\s*(\d{1,18})\s*(?:,\s*%b\s*)?\}\s*$' % _VERSION)


class Transport(Protocol):
    pid: int | None

    def send(self, message: bytes, request_id: int | None, headers: Mapping[str, str]) -> None:
        """Sends a message without blocking. The transport passes the reply, or a failure, to the `Peer`."""


class ErrorReply(ServerError):
    def __init__(self, error: object) -> None:
        fields = error if isinstance(error, dict) else {"message": error}
        self.number = fields.get("code")
        text = fields.get("message")  # not cut here: a secret that is cut in half can't be masked
        super().__init__(f"The server answered with error {self.number}: {text}", may_have_run=True)
        self.upstream = fields


_encode = msgspec.json.Encoder().encode


class Peer:
    transport: Transport

    def __init__(self, limits: Callable[[], Limits], log: Callable[[str], None], share: LoopShare) -> None:
        self._loop = asyncio.get_running_loop()
        self.limits = limits
        self.log = log
        self.on_notification: Callable[[str, dict[str, Any]], None] = lambda method, params: None
        self.share = share
        # A transport that queues its requests sets this. It unqueues one, and returns False if that has left already.
        self.take_back: Callable[[int], bool] = lambda request_id: False
        self.ended: asyncio.Future[Exception] = self._loop.create_future()
        self.has_responded = asyncio.Event()  # Streamable HTTP sets it when the first response begins
        # The handshake sets these, and later requests carry them.
        self.meta: dict[str, Any] = {}
        self.headers: dict[str, str] = {}
        self.tasks: dict[str, Conversation] = {}  # the calls that run as tasks of the server, by task id
        self._ids = itertools.count(1)
        self._pending: dict[int, asyncio.Future[bytes]] = {}
        self._conversations: dict[int, Conversation] = {}
        self._questions: dict[int | str, asyncio.Future[Answer]] = {}
        self._ambiguous_until = 0.0

    @property
    def longest_message(self) -> int:
        return self.limits().result_bytes + ENVELOPE_BYTES

    async def request(
        self,
        method: str,
        params: Mapping[str, Any],
        headers: Mapping[str, str] | None = None,
        conversation: Conversation | None = None,
    ) -> bytes:
        if self.ended.done():
            raise Unsent(str(self.ended.result()))
        number = next(self._ids)
        reply: asyncio.Future[bytes] = self._loop.create_future()
        self._pending[number] = reply
        if conversation:
            self._conversations[number] = conversation
        try:
            headers = self.headers | dict(headers) if headers else self.headers
            self.transport.send(self._encode_request(number, method, params), number, headers)
            return await reply
        except asyncio.CancelledError:
            if self.take_back(number):
                raise
            if conversation:
                self._ambiguous_until = time.monotonic() + _AMBIGUOUS_SECONDS
            if method not in _HANDSHAKES:
                self.notify("notifications/cancelled", {"requestId": number})
            raise
        finally:
            del self._pending[number]
            self._conversations.pop(number, None)

    @contextmanager
    def following(self, conversation: Conversation) -> Iterator[int]:
        """Passes a call its messages also between its requests, as a task needs. Yields their progress token."""
        self._conversations[token := next(self._ids)] = conversation
        try:
            yield token
        except BaseException:
            self._ambiguous_until = time.monotonic() + _AMBIGUOUS_SECONDS
            raise
        finally:
            del self._conversations[token]

    def notify(self, method: str, params: Mapping[str, Any]) -> None:
        self._send({"method": method, "params": params})

    # Transports call the methods below.

    def receive(self, data: bytes, related: int | None = None) -> None:
        """Handles one message from the server. Over HTTP, `related` is the id of the request whose response had it."""
        try:
            message = decode_message(data)
        except RecursionError:
            self._fail_by_id(data, data, self.limits().too_deep("result"))
            return
        except TooManyValues as error:
            self.log(f"toolq skipped a message. {error}")
            if error.request_id is not None:
                self._send({"id": error.request_id, "error": {"code": INVALID_PARAMS, "message": str(error)}})
            return
        if message.method:
            with suppress(OverflowError):  # a progress value too large for a float
                self._handle(message.method, message, related)
        elif message.id is None:
            self.log(data[:ENVELOPE_BYTES].decode(errors="replace"))
            return
        elif (reply := self._pending.get(_as_number(message.id))) and not reply.done():
            self.share.earn(len(data))
            if message.error is None:
                reply.set_result(bytes(message.result) or b"null")
            else:
                reply.set_exception(ErrorReply(message.error))

    def receive_oversized(self, head: bytes, tail: bytes) -> None:
        """Fails only the request whose reply is over the size limit. Its id is sought in the reply's head and tail."""
        self._fail_by_id(head, tail, self.limits().result_too_large())

    def is_waiting_for(self, request_id: int) -> bool:
        """Whether the request has been neither answered, failed nor cancelled."""
        return request_id in self._pending and not self._pending[request_id].done()

    def fail(self, request_id: int, error: Exception) -> None:
        if (reply := self._pending.get(request_id)) and not reply.done():
            reply.set_exception(error)

    def end(self, cause: Exception) -> None:
        """No more requests can be sent. Those under way may still be answered."""
        if not self.ended.done():
            self.ended.set_result(cause)

    def drop(self, cause: str) -> None:
        """The connection is gone, and with it every request under way. Those that never left are unsent."""
        self.end(Lost(cause))
        for request_id in self._pending:
            self.fail(request_id, Unsent(cause) if self.take_back(request_id) else Lost(cause))

    def _encode_request(self, number: int, method: str, params: Mapping[str, Any]) -> bytes:
        meta = self.meta | params.get("_meta", {})
        if number in self._conversations:
            meta.setdefault("progressToken", number)
        params = {**params, "_meta": meta} if meta else params
        return _encode({"jsonrpc": "2.0", "id": number, "method": method, "params": params})

    def _fail_by_id(self, head: bytes, tail: bytes, error: Any) -> None:
        error.may_have_run = True
        if found := _ID_FIRST.match(head) or _ID_LAST.search(tail[-200:]):
            self.fail(int(found[1]), error)
        else:
            self.log(f"toolq skipped a message. {error}")

    def _handle(self, method: str, message: Message, related: int | None) -> None:
        params = message.params if isinstance(message.params, dict) else {}
        if message.id is not None:
            self._answer(message.id, method, params, self._conversation_of(related, params))
            return
        match method, params:
            case "notifications/progress", {"progressToken": int() | str() as token, "progress": int() | float()}:
                if conversation := self._conversations.get(_as_number(token)):
                    total, text = params.get("total"), params.get("message")
                    conversation.progress(
                        float(params["progress"]),
                        float(total) if isinstance(total, int | float) else None,
                        text if isinstance(text, str) else None,
                    )
            case "notifications/cancelled", {"requestId": int() | str() as asked} if asked in self._questions:
                self._questions.pop(asked).cancel()
            case "notifications/message", {"data": data}:
                if conversation := self._conversation_of(related, params):
                    conversation.log(params)
                else:
                    self.log(data if isinstance(data, str) else _encode(data).decode())
            case _:
                self.on_notification(method, params)

    def _conversation_of(self, related: int | None, params: dict[str, Any]) -> Conversation | None:
        """Finds the call that a log message or a question belongs to.

        Only HTTP says which request that is. On other transports it is known only if exactly one call is in flight, and
        none was cancelled recently.
        """
        match params.get("_meta"):
            case {"io.modelcontextprotocol/related-task": {"taskId": str(task_id)}} if task_id in self.tasks:
                return self.tasks[task_id]
        if related:
            return self._conversations.get(related)
        if len(set(self._conversations.values())) != 1 or time.monotonic() < self._ambiguous_until:
            return None
        return next(iter(self._conversations.values()))

    def _answer(self, request_id: int | str, method: str, params: Any, conversation: Conversation | None) -> None:
        declined: Answer = {"error": {"code": METHOD_NOT_FOUND, "message": f"No caller takes {method} for this call"}}
        declined = _DEFAULT_ANSWERS.get(method, declined)

        def respond(done: asyncio.Future[Answer]) -> None:
            if self._questions.pop(request_id, None):  # missing if the server has withdrawn the question
                self._send({"id": request_id, **(declined if done.cancelled() else done.result())})

        if conversation and (answer := conversation.ask({"method": method, "params": params})):
            self._questions[request_id] = answer
            answer.add_done_callback(respond)
        else:
            self._send({"id": request_id, **declined})

    def _send(self, message: dict[str, Any]) -> None:
        if not self.ended.done():
            self.transport.send(_encode({"jsonrpc": "2.0", **message}), None, self.headers)


def _as_number(request_id: int | str) -> int:
    if isinstance(request_id, int):
        return request_id
    return int(request_id) if re.fullmatch(r"[0-9]{1,18}", request_id) else 0
