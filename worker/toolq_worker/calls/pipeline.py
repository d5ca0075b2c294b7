"""A call's steps: permit → validate → before-hooks → rules → claim → execute → normalize → after-hooks → finish.

A reshaped tool's defaults and fixed values are added before each validation. A secret among them is a placeholder
until the request is written.

A call that needs approval is held before its claim. The approved arguments already include the before-hooks' changes,
so those hooks don't run again when it comes back. Finishing writes the audit entry and the final state in one step.
"""

import asyncio
import inspect
import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio
import msgspec

from toolq_broker import tracing
from toolq_broker.delivery.deliveries import Delivery
from toolq_broker.delivery.lease import Lease
from toolq_core.arguments import encode_arguments, read_object
from toolq_core.calls import TOOLS_CALL
from toolq_core.computing import compute
from toolq_core.errors import (
    BrokerUnavailable,
    Denied,
    InvalidArguments,
    ServerError,
    Timeout,
    ToolqError,
    describe,
    error_class,
)
from toolq_core.limits import Limits
from toolq_core.plugins import RawResult, ToolCall
from toolq_core.reshaping import Reshaping, canonical
from toolq_core.results import TOOL_ERROR, is_input_required, normalize
from toolq_core.rules.judging import judge
from toolq_core.tools import Tool, session_required
from toolq_worker.calls import reshaped_calls, rollouts
from toolq_worker.calls.job import HandBack, Job, Recording
from toolq_worker.calls.policy import PolicySnapshot
from toolq_worker.mcp.conversation import Conversation
from toolq_worker.mcp.interface import Lost, ServerRequest, Suspended, Unsent
from toolq_worker.plugins import Hooks
from toolq_worker.pools.pool import ServerPool
from toolq_worker.pools.pooled_connection import PooledConnection
from toolq_worker.pools.tool_table import ToolEntry
from toolq_worker.pools.users.accounts import Account

log = logging.getLogger("toolq.calls")

_MOST_REFUSALS = 4
_LONGEST_PAUSE = 300.0
_LONGEST_ERROR_DATA = 4096
_LONGEST_SHOWN = 1024
_LONGEST_CHECKED_ON_LOOP = 4_000_000  # checking a larger result would hold up other calls
_CONTENT_METHODS = {"resources/read", "prompts/get"}
_READ_METHODS = {*_CONTENT_METHODS, "resources/list", "resources/templates/list", "prompts/list", "completion/complete"}


async def load(delivery: Delivery) -> Recording | None:
    """Reads the call's arguments and context. If they are damaged, it returns a function that sets the call aside."""
    try:
        return None if await delivery.load() else partial(delivery.set_aside, "Its arguments were missing.")
    except BrokerUnavailable as error:
        return partial(delivery.set_aside, error.message)
    except ValueError:
        return partial(delivery.set_aside, "Its context could not be read.")


class Pipeline(msgspec.Struct, eq=False):
    """Runs one job on the pooled connection where it has a slot."""

    job: Job
    pool: ServerPool
    pooled: PooledConnection
    hooks: Hooks
    snapshot: PolicySnapshot
    lease: Lease
    limits: Limits
    account: Account | None = None  # if the connection is one user's own
    _sent: bool = False  # whether the request may have reached the server
    _hooked: ToolCall | None = None  # the call, if there are hooks to run around it or after it
    _hidden: dict[str, Any] | None = None  # the values of the fixed arguments that are placeholders in the call

    __repr__ = object.__repr__  # which shows no arguments

    def work(self) -> Awaitable[Recording]:
        """Runs the call, and returns a function that records its outcome in Redis.

        Recording is left to the dispatcher, so that it can free the connection's slot first.
        """
        return self._work_traced() if tracing.is_on() else self._work()

    async def _work_traced(self) -> Recording:
        job = self.job
        if damaged := await load(job.delivery):
            return damaged
        with tracing.running(job.delivery) as span:
            step = await self._work()
            if cause := job.error.code if job.error else job.abandoned and "abandoned":
                tracing.note_error(span, cause)
            elif job.is_error:
                tracing.note_error(span, TOOL_ERROR)
            return step

    async def _work(self) -> Recording:
        job, delivery = self.job, self.job.delivery
        if not delivery.arguments and (damaged := await load(delivery)):
            return damaged
        shown, is_tool_call = self.snapshot.policy.flower, delivery.record.method == TOOLS_CALL
        if shown.arguments:
            job.shown_arguments = delivery.arguments[:_LONGEST_SHOWN].decode(errors="ignore")
        try:
            with job.scope:
                entry, arguments = await self._check_call() if is_tool_call else self._check_read()
                if is_tool_call and delivery.record.attempt > 1:
                    async with (self.account or self.pool).suspects:
                        await self._claim(entry)
                        result = await self._execute(entry, arguments)
                else:
                    await self._claim(entry)
                    result = await self._execute(entry, arguments)
                job.result_bytes = len(result)
                if shown.results:
                    job.shown_result = result[:_LONGEST_SHOWN].decode(errors="ignore")
                return partial(delivery.complete, result, is_error=job.is_error)
            if job.abandoned:
                return partial(delivery.abandon, job.abandoned) if self._sent else delivery.release
            if job.conversation and job.conversation.is_asking:
                return self._failure(Timeout("The server's question got no answer within its answerTimeoutMs."))
            return self._failure(Timeout("The call ran past its timeout, and was cancelled. Allow it more time."))
        except HandBack as hand_back:
            return hand_back.step
        except Suspended as suspended:
            return suspended.recorded
        except Unsent as unsent:
            return self._after_unsent(unsent)
        except Lost as lost:
            job.abandoned = self.pooled.clean(str(lost))
            return partial(delivery.abandon, job.abandoned)
        except ToolqError as error:
            return self._failure(error)
        except (Exception, asyncio.CancelledError) as error:
            # Unless the worker is stopping, a CancelledError came from a tool or a hook, and fails only this call.
            if isinstance(error, asyncio.CancelledError) and job.owner.cancelling():
                raise
            log.exception("The call met an unexpected error")
            return self._failure(ServerError(f"The worker met an unexpected {type(error).__name__}. See its log."))
        finally:
            if job.conversation:
                job.conversation.close()
                job.conversation = None

    async def _check_call(self) -> tuple[ToolEntry, bytes]:
        """Takes the steps before the claim. Returns the call's tool, and the arguments to send."""
        job, hooks = self.job, self.hooks
        delivery = job.delivery
        if not (entry := self.pooled.tools.by_name.get(delivery.record.tool)):
            await rollouts.find_elsewhere(delivery, self.pool, self.pooled, self.snapshot.policy, self.account)
        if delivery.record.summary != entry.summary:
            await rollouts.require_as_called(delivery, self.pooled, entry.tool)
        tool = job.tool = entry.tool
        # Check permission first: a validation error would describe the tool to an agent that may not see it.
        verdict = self.snapshot.require(delivery.record.agent, tool)
        if self.pool.sessions and not delivery.session:
            raise session_required(tool.server)
        arguments = delivery.arguments
        call = ToolCall(delivery.id, tool, delivery.record.agent, msgspec.json.decode(arguments), delivery.record.user)
        if _needs_fitting(entry, call):
            arguments = await self._fit(entry, call, was_complete=delivery.is_approved)
        if hooks.before and not delivery.is_approved and not delivery.record.checkpoints:
            self._start_clock(entry)
            for before in hooks.before:
                await self._run_hook(before, call)
            job.scope.deadline = math.inf
            arguments = encode_arguments(call.arguments, self.limits, tool.input_schema).json
            call.arguments = msgspec.json.decode(arguments)
            if _needs_fitting(entry, call):
                arguments = await self._fit(entry, call, was_complete=True)
        held_reason = None
        if rules := self.snapshot.policy.of(call.agent).rules_for(tool):
            ruling = await judge(rules, call.arguments | (self._hidden or {}))
            ruling.raise_if_denied(tool.name)
            # Send what was judged. The stored text may repeat a key, which a server could read otherwise.
            held_reason, arguments = ruling.held_reason, msgspec.json.encode(call.arguments)
        if (verdict.needs_approval or held_reason) and not delivery.is_approved:
            raise self._hold_for_approval(tool, arguments.decode(), held_reason)
        if self._hidden:
            arguments = encode_arguments(call.arguments | self._hidden, self.limits).json
        if hooks.around or hooks.after:
            self._hooked = call
        return entry, arguments

    def _fit(self, entry: ToolEntry, call: ToolCall, *, was_complete: bool) -> Awaitable[bytes]:
        if entry.reshaping:
            return self._complete(entry, entry.reshaping, call, was_complete=was_complete)
        return self._convert(entry, call)

    async def _convert(self, entry: ToolEntry, call: ToolCall) -> bytes:
        """Gives the call arguments that fit its tool, and returns them as JSON. It raises if there are none."""
        # A Celery message's arguments may be any JSON value, because its tool wasn't known when it was adopted.
        given = call.arguments = read_object(call.arguments, self.limits, entry.tool.input_schema)
        if not entry.check.passes(given):
            call.arguments = await entry.check.convert(given)
        arguments = encode_arguments(call.arguments, self.limits).json
        if self.job.delivery.is_approved and arguments != msgspec.json.encode(given):
            raise InvalidArguments(f"The approved arguments no longer fit {entry.tool.name}. Make the call again.")
        return arguments

    async def _complete(self, entry: ToolEntry, reshaping: Reshaping, call: ToolCall, *, was_complete: bool) -> bytes:
        """Like `_convert`, for a tool with fixed values or defaults. Whatever a hook did to the former is undone."""
        given = read_object(call.arguments, self.limits, entry.tool.input_schema)
        call.arguments = reshaping.without_fixed(given) if was_complete else given
        self._hidden = await reshaped_calls.complete(call, reshaping, entry.check, self.pooled.launch)
        if self.job.delivery.is_approved and canonical(call.arguments) != canonical(given):
            raise InvalidArguments(f"{entry.tool.name} would now get arguments that nobody approved. Call it again.")
        return encode_arguments(call.arguments, self.limits).json

    def _check_read(self) -> tuple[ToolEntry, bytes]:
        """The same for a request for a resource, a prompt or a list of them. These have no hooks and no schema."""
        job, delivery = self.job, self.job.delivery
        if delivery.record.method not in _READ_METHODS:
            raise InvalidArguments(f"toolq doesn't run {delivery.record.method[:80]!r}.")
        job.tool = Tool.for_method(delivery.record.server, delivery.record.method)
        policy, params = self.snapshot.policy, msgspec.json.decode(delivery.arguments)
        verdict = policy.require_method(delivery.record.agent, delivery.record.server, delivery.record.method, params)
        if verdict.needs_approval and not delivery.is_approved and delivery.record.method in _CONTENT_METHODS:
            raise self._hold_for_approval(job.tool, params)
        return ToolEntry(job.tool, self.pool.launch.settings.tool_call_timeout_ms), delivery.arguments

    def _hold_for_approval(self, tool: Tool, arguments: object, reason: str | None = None) -> HandBack:
        life_ms = self.snapshot.policy.of(self.job.delivery.record.agent).approval_timeout_ms
        held = encode_arguments(arguments, self.limits)
        return HandBack(partial(self.job.delivery.hold, tool, held, life_ms, reason))

    async def _claim(self, entry: ToolEntry) -> None:
        stamp, is_resumable = self.snapshot.stamp, self.pool.launch.settings.is_resumable
        if not self.pooled.is_open or not await self.job.delivery.claim(entry.tool, stamp, is_resumable=is_resumable):
            raise Unsent("its worker let it go")
        self.job.started_at = time.time()
        self._start_clock(entry)

    def _execute(self, entry: ToolEntry, arguments: bytes) -> Awaitable[bytes]:
        if self._hooked:
            return self._execute_in_hooks(entry, self._hooked, arguments)
        return self._send_to_server(entry, arguments)

    async def _execute_in_hooks(self, entry: ToolEntry, call: ToolCall, arguments: bytes) -> bytes:
        hooks = self.hooks

        async def execute() -> RawResult:
            if self._sent:
                raise ServerError("A hook tried to run the tool a second time.")
            return dict(msgspec.json.decode(await self._send_to_server(entry, arguments)))

        proceed: Callable[[], Awaitable[RawResult]] = execute
        for around in reversed(hooks.around):
            proceed = partial(self._run_hook, around, call, proceed)
        result = msgspec.json.decode(self._from_hook(await proceed()))
        for after in hooks.after:
            result = await self._run_hook(after, call, result) or result
        return self._from_hook(result)

    def _send_to_server(self, entry: ToolEntry, arguments: bytes) -> Awaitable[bytes]:
        return self._send_traced(entry, arguments) if tracing.is_on() else self._send(entry, arguments)

    async def _send_traced(self, entry: ToolEntry, arguments: bytes) -> bytes:
        delivery, revision = self.job.delivery, self.pooled.connection.protocol
        with tracing.requesting(delivery, entry.tool, revision, self.pool.launch.settings.url) as span:
            result = await self._send(entry, arguments)
            if self.job.is_error:
                tracing.note_error(span, TOOL_ERROR)
            return result

    async def _send(self, entry: ToolEntry, arguments: bytes) -> bytes:
        # If this worker froze after the claim, the call may have been marked interrupted and retried. Don't send it.
        if not self.lease.covers(self.job.delivery.record.lease):
            raise Unsent("its worker's lease ran out")
        job, pool = self.job, self.pool
        delivery = job.delivery
        answer_seconds = pool.launch.settings.answer_timeout_ms / 1000
        launch, method = self.pooled.launch, delivery.record.method
        job.conversation = Conversation(delivery, job.scope, launch.mask, launch.result_mask, answer_seconds)
        self._sent = True
        try:
            result = await self.pooled.connection.call(
                ServerRequest(method, entry.tool.original, arguments, delivery.context, job.conversation)
            )
        except Unsent:
            self._sent = False
            raise
        except ToolqError as error:
            self._sent = error.may_have_run
            raise
        if len(result) > _LONGEST_CHECKED_ON_LOOP:
            with anyio.CancelScope(shield=True):  # the result came in time, however long it waits behind others
                return await compute(partial(self._checked, result))
        return self._checked(result)

    def _checked(self, result: bytes) -> bytes:
        self.limits.check_result(result)
        delivery = self.job.delivery
        result = self.pooled.launch.result_mask.in_json(result)
        if delivery.record.method != TOOLS_CALL:
            return result if result.lstrip().startswith(b"{") else b"{}"
        if not (delivery.context.takes_rounds and is_input_required(result)):
            result, self.job.is_error = normalize(result)  # after hooks it comes here again, and the last time counts
        return result

    async def _run_hook(self, hook: Callable[..., Any], *arguments: object) -> Any:
        try:
            value = hook(*arguments)
            return await value if inspect.isawaitable(value) else value
        except (ToolqError, Unsent, Lost):
            raise
        except (Exception, SystemExit) as error:
            name = getattr(hook, "__qualname__", type(hook).__name__)
            message = f"The hook {name} raised {type(error).__name__}: {self.pooled.clean(describe(error))}."
            log.warning("%s", message)
            raise (ServerError if self.job.started_at else Denied)(message) from None

    def _from_hook(self, result: object) -> bytes:
        try:
            document = msgspec.json.encode(result)
        except (TypeError, ValueError, RecursionError) as error:
            raise ServerError(f"A hook made a result that isn't JSON: {error}.") from None
        return self._checked(document)

    def _start_clock(self, entry: ToolEntry) -> None:
        self.job.scope.deadline = (
            anyio.current_time() + (self.job.delivery.record.timeout_ms or entry.timeout_ms) / 1000
        )

    def _after_unsent(self, unsent: Unsent) -> Recording:
        """Requeues a call that didn't run, or fails it if the server has refused too often or asks for a long wait."""
        delivery, refusal, account = self.job.delivery, unsent.refusal, self.account
        wait = (refusal and refusal.retry_after) or 0
        if refusal:
            (account or self.pool).pause(min(wait, _LONGEST_PAUSE))
            refusals = account.count_refusal(delivery.id) if account else delivery.record.deliveries
            if refusals >= _MOST_REFUSALS or wait > _LONGEST_PAUSE:
                return self._failure(refusal)
        return partial(delivery.release, note=self.pooled.clean(str(unsent)), delay=wait if account else 0)

    def _failure(self, error: ToolqError) -> Recording:
        job = self.job
        message = self.pooled.clean(error.message)
        job.error = error_class(error.code)(message, may_have_run=self._sent, retry_after=error.retry_after)
        if error.upstream:
            data = msgspec.json.encode(error.upstream.get("data")).decode()
            may_keep = len(data) <= _LONGEST_ERROR_DATA and self.pooled.mask(data) == data
            job.error.upstream = {
                "code": code if isinstance(code := error.upstream.get("code"), int) else None,
                "message": self.pooled.clean(str(error.upstream.get("message"))),
                "data": error.upstream.get("data") if may_keep else None,
            }
        return partial(job.delivery.fail, job.error, job.tool)


def _needs_fitting(entry: ToolEntry, call: ToolCall) -> bool:
    return bool(entry.reshaping) or not isinstance(call.arguments, dict) or not entry.check.passes(call.arguments)
