"""A script's steps in one execution: sending them as calls, and learning how they ended.

A step is sent only once a checkpoint names it, under an id that follows from its number. Redis keeps its record until
a later checkpoint has its outcome. So whoever goes on from a checkpoint finds each of its open steps, or sends it.
"""

import asyncio
import math
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace
from pydantic_monty import ExternalSettledResult

from toolq_broker import tracing
from toolq_broker.backend.redis_backend import RedisBackend
from toolq_broker.backend.requests import audit_refusal, prepare
from toolq_broker.calls import control, records
from toolq_broker.calls.record import decode_summary
from toolq_broker.calls.submit import AsStep, submit
from toolq_broker.delivery.deliveries import Delivery
from toolq_core.calls import CallOptions, CallRequest, ToolSummary, step_id
from toolq_core.errors import BrokerUnavailable, Denied, Interrupted, Overloaded, RateLimited, ToolqError
from toolq_core.loops import silence
from toolq_core.names import SCRIPTS_SERVER
from toolq_core.results import TOOL_ERROR, Result
from toolq_core.skill_catalog import SKILL_TOOL
from toolq_core.wakeup import Wakeup
from toolq_worker.scripts.state import COMPLETED, OPEN, UNKNOWN, ScriptState, StepNote

# Scripts whose steps are on a shard that is down must leave most of the slots' time to others.
_LOOKUP_SECONDS = 1.0
_RETRY_SECONDS = 10.0
_LONGEST_BACKOFF_SECONDS = 60.0


class Steps:
    def __init__(self, fleet: RedisBackend, script: Delivery, state: ScriptState) -> None:
        self.changed = Wakeup()
        self._fleet = fleet
        self._script = script
        self._state = state
        self._unseen = set(state.open)  # an earlier execution's, which may have ended since
        self._ended: dict[int, Result | ToolqError] = {}
        self._refused_until = 0.0
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def unsent(self) -> list[int]:
        numbers = (number for number, step in self._state.open.items() if step.arguments is not None)
        return [number for number in numbers if number not in self._ended and number not in self._unseen]

    @property
    def has_outcomes(self) -> bool:
        return bool(self._ended)

    @property
    def due_at(self) -> float:
        """When the script needs another execution, even if no step ends."""
        if self._unseen:
            return time.time() + _RETRY_SECONDS
        return self._refused_until if self.unsent else math.inf

    async def look(self) -> None:
        """Finds out what has become of the steps that an earlier execution left open."""
        if self._unseen:
            async with asyncio.TaskGroup() as lookups:
                for number in self._unseen:
                    lookups.create_task(self._look_at(number))

    async def send(self, saved_at: int) -> None:
        """Sends the unsent steps in their order, and stops at one that has to wait for a limit or for Redis."""
        for number in self.unsent:
            try:
                if (seconds := await self._send(number, saved_at)) is None:
                    self._state.refused_since = None
                    continue
            except BrokerUnavailable:
                self._unseen.add(number)  # it may have been accepted
                return
            except ToolqError as error:
                self._end(number, error)
                continue
            now = time.time()
            since = self._state.refused_since = self._state.refused_since or now
            self._refused_until = now + max(seconds, min((now - since) / 4, _LONGEST_BACKOFF_SECONDS))
            return

    def take_outcomes(self) -> dict[int, ExternalSettledResult]:
        """What the script is to get for each step that has ended, by its future."""
        outcomes = {}
        for number, outcome in sorted(self._ended.items()):
            step = self._state.open.pop(number)
            outcomes[step.future] = _for_the_script(outcome, raises=step.raises)
            self._state.spent.append(number)
        if self._ended:
            self._ended, self._refused_until, self._state.refused_since = {}, 0, None
        return outcomes

    def let_go(self) -> asyncio.Task[None]:
        """Call it when a checkpoint has just been saved. It lets go of the steps whose outcomes are in there."""
        spent = set(self._state.spent)

        async def let_go() -> None:
            with suppress(BrokerUnavailable):
                await control.let_go_of_steps(self._fleet.link, self._script.id, self._script.record.created, spent)
                self._state.spent = [number for number in self._state.spent if number not in spent]

        return self._start(let_go())

    def close(self) -> None:
        for number in self._unseen - self._ended.keys():
            self._state.steps[number - 1].may_have_run = True
        for task in self._tasks:
            task.cancel()

    async def _look_at(self, number: int) -> None:
        link, call_id, step = self._fleet.link, id_of(self._script, number), self._state.open[number]
        try:
            if record := await asyncio.wait_for(records.read_confirmed(link, call_id), _LOOKUP_SECONDS):
                info, summary = record.info(call_id), decode_summary(record.summary)
                if info.state.final:
                    outcome = info.error or await records.read_result(link, call_id, summary=summary)
                    self._end(number, outcome or _lost(call_id))
                else:
                    self._note_acceptance(number, summary)
            elif step.arguments is None:
                self._end(number, _lost(call_id))
        except (BrokerUnavailable, TimeoutError):
            return
        except ToolqError as damage:
            self._end(number, damage)
        self._unseen.remove(number)

    async def _send(self, number: int, saved_at: int) -> float | None:
        """Returns the seconds to wait if a limit refuses it for now."""
        script, state, fleet = self._script.record, self._state, self._fleet
        step, tool = state.open[number], state.steps[number - 1].tool
        options = CallOptions(None, step.timeout, None, script.priority, script.session_name, script.user)
        request = CallRequest(
            script.agent, tool, step.arguments, options, id=id_of(self._script, number), parent=self._script.id
        )
        if tool == SKILL_TOOL:  # it only reads, and makes no call
            self._end(number, await fleet.call(request))
            return None
        submission = await prepare(fleet.catalog, request)
        if submission.tool.server == SCRIPTS_SERVER:
            refusal = Denied("A script can't start a script. Put the code in a function.")
            await audit_refusal(fleet.catalog, script.agent, tool, step.arguments, refusal, script.user, None, request)
            raise refusal
        is_only_one = all(other.arguments is not None or each in self._ended for each, other in state.open.items())
        # While it has steps open, it may be only those that keep this one out.
        waited = time.time() - state.refused_since if is_only_one and state.refused_since else 0
        patience_ms = submission.queue_limits.queue_timeout_ms - round(waited * 1000)
        submission = replace(submission, as_step=AsStep(saved_at, is_only_one, patience_ms))
        self._unseen.add(number)  # in case this is cancelled before Redis has answered
        try:
            with tracing.calling(submission):
                await submit(fleet.link, submission, None)
        except ToolqError as error:
            self._unseen.remove(number)
            seconds = error.retry_after if isinstance(error, RateLimited | Overloaded) else None
            if seconds is None or seconds * 1000 > patience_ms:
                raise
            return seconds
        self._unseen.remove(number)
        self._note_acceptance(number, submission.summary)
        return None

    def _note_acceptance(self, number: int, summary: ToolSummary | None) -> None:
        async def watch() -> None:
            try:
                self._end(number, await self._fleet.listener.wait(id_of(self._script, number), None, summary))
            except BrokerUnavailable:
                self._unseen.add(number)
            except ToolqError as error:
                self._end(number, error)

        self._state.open[number].arguments, self._state.steps[number - 1].may_have_run = None, True
        self._start(watch())

    def _end(self, number: int, outcome: Result | ToolqError) -> None:
        step = self._state.steps[number - 1]
        if isinstance(outcome, Result):
            step.status, step.may_have_run = TOOL_ERROR if outcome.is_error else COMPLETED, True
        else:
            step.status, step.may_have_run = outcome.code, outcome.may_have_run
        self._ended[number] = outcome
        self.changed.set()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.remove)
        task.add_done_callback(silence)
        return task


def id_of(script: Delivery, number: int) -> str:
    return step_id(script.id, script.record.created, number)


async def recall(script: Delivery) -> list[StepNote]:
    """What Redis has on the steps of a script whose own notes are lost."""
    ids = [id_of(script, number) for number in range(1, script.record.steps + 1)]
    notes = dict.fromkeys(ids, StepNote("a tool", 0, UNKNOWN))
    for info in await records.read_infos(script.link.home, ids):
        status = info.code or (OPEN if not info.state.final else TOOL_ERROR if info.is_error else COMPLETED)
        notes[info.id] = StepNote(info.tool, 0, status, may_have_run=status == OPEN or info.attempt > 0)
    return list(notes.values())


def _lost(call_id: str) -> Interrupted:
    return Interrupted("Redis has lost the step, so its outcome is unknown.", call_id=call_id, may_have_run=True)


def _for_the_script(outcome: Result | ToolqError, *, raises: bool) -> ExternalSettledResult:
    if isinstance(outcome, Result):
        # A script reads the whole text. The limit on its length is for models.
        whole = Result(outcome.raw, msgspec.structs.replace(outcome.summary, max_output_bytes=None))
        reply = {"text": whole.text, "structured": whole.structured, "is_error": whole.is_error}
        return {"return_value": reply if raises else reply | {"error": None}}
    text = f"{outcome.code}: {outcome.message}"
    if raises:
        return {"exc_type": "RuntimeError", "message": text}
    error = {"code": outcome.code, "message": outcome.message, "may_have_run": outcome.may_have_run}
    return {"return_value": {"text": text, "structured": None, "is_error": True, "error": error}}
