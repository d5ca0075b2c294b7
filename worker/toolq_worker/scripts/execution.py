"""One delivery of a script: from its start or its last checkpoint, until it ends or has to wait."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import NoReturn

import anyio
import msgspec
import pydantic_monty as monty

from toolq_broker.backend.redis_backend import RedisBackend
from toolq_broker.credentials.keyring import Undecryptable
from toolq_broker.delivery.checkpoints import Checkpoint, Checkpoints
from toolq_config.script_settings import ScriptSettings
from toolq_core.backend import Json
from toolq_core.calls import State
from toolq_core.errors import Interrupted, Overloaded, Timeout
from toolq_worker.mcp.interface import Lost, Suspended
from toolq_worker.scripts import checking, functions, source, values
from toolq_worker.scripts.reports import Report, ScriptFailure
from toolq_worker.scripts.state import ScriptState
from toolq_worker.scripts.steps import Steps, id_of, recall

# A quick step ends sooner than the script could go back to Redis and be taken again, so it lingers this long.
_LINGER_SECONDS = 0.05
# After this long it lingers no more, so that other scripts get the slot.
_SHARE_SECONDS = 1.0
# If Redis takes longer over a step, the step's shard may be down, and the script waits without its slot.
_REDIS_SECONDS = 5.0
_SOURCE = "<python-input-0>"  # what the sandbox calls the script


class Execution:
    _state: ScriptState
    _steps: Steps
    _sandbox: monty.AsyncMontySession

    def __init__(self, limits: ScriptSettings, fleet: RedisBackend, checkpoints: Checkpoints, timeout: float) -> None:
        self._limits = limits
        self._fleet = fleet
        self._checkpoints = checkpoints
        self._timeout = timeout
        self._began = time.monotonic()
        self._computing = anyio.CancelScope()
        self._printed: list[str] = []  # since the script last stopped
        self._output_left = limits.output_bytes
        self._line: int | None = None  # where it last stopped
        self._saved_steps = 0
        self._saved_at: int | None = None

    async def run(self, sandboxes: monty.AsyncMonty, code: str) -> Json:
        """Returns the script's result, or raises `Suspended`."""
        self._state = await self._load(code)
        self._saved_steps = len(self._state.steps)
        self._output_left -= len(self._state.printed.encode())
        self._steps = Steps(self._fleet, self._checkpoints.delivery, self._state)
        report = self._report(self._state)
        try:
            try:
                value = await self._in_a_sandbox(sandboxes)
            finally:
                self._steps.close()
            return report.success(value)
        except ScriptFailure as failure:
            return report.failure(failure)
        except (Interrupted, Overloaded, Timeout) as error:
            # A script acts only through its steps. But one that is interrupted may have lost its notes of them.
            may_have_run = isinstance(error, Interrupted) or any(step.may_have_run for step in self._state.steps)
            raise type(error)(report.in_a_line(error.message), may_have_run=may_have_run) from None

    def _report(self, state: ScriptState) -> Report:
        return Report(state, partial(id_of, self._checkpoints.delivery))

    async def _load(self, code: str) -> ScriptState:
        try:
            saved = await self._checkpoints.load()
            return ScriptState(code) if saved is None else msgspec.msgpack.decode(saved, type=ScriptState)
        except (Undecryptable, msgspec.DecodeError) as error:
            report = self._report(ScriptState(code, steps=await recall(self._checkpoints.delivery)))
            message = report.in_a_line(f"The script can't go on from its saved state: {error}.")
            raise Interrupted(message, may_have_run=True) from None

    async def _in_a_sandbox(self, sandboxes: monty.AsyncMonty) -> bytes:
        limits: monty.ResourceLimits = {
            "max_feed_duration_secs": self._limits.cpu_ms / 1000,
            "max_memory": self._limits.memory_bytes,
            "max_suspensions": sys.maxsize,
        }
        try:
            async with _held(sandboxes.checkout(limits=limits, os_policy={"sleep": "call_host"})) as self._sandbox:
                return self._encode(await self._drive())
        except (monty.MontySyntaxError, monty.MontyRuntimeError) as error:
            raise self._failure_of(error) from None
        except monty.MontyConversionError as error:
            raise ScriptFailure(f"The sandbox can't take a value: {error}", self._line) from None
        except monty.MontyCrashedError as error:
            if error.timed_out:
                raise self._out_of_cpu() from None
            raise Lost(f"its sandbox died ({error})") from None

    async def _drive(self) -> object:
        if is_new := not self._state.snapshot:
            checking.check_size(self._state.code)
            self._state.code = source.unwrapped(self._state.code)
        with self._clock():
            stop = await self._start()
        if is_new:  # the sandbox has compiled it, and has stopped before its first step
            await checking.check(self._state.code, self._checkpoints.delivery.record.agent, self._fleet.catalog)
        while True:
            with self._clock():
                while isinstance(stop, monty.AsyncFunctionSnapshot | monty.AsyncNameLookupSnapshot):
                    stop = await self._answer(stop)
            if isinstance(stop, monty.MontyComplete):
                return stop.output
            self._line = self._state.line_at(stop.position.start)
            outcomes = await self._wait()
            with self._clock():
                stop = await stop.resume({each: outcomes[each] for each in stop.pending_call_ids if each in outcomes})

    async def _start(self) -> monty.AsyncSnapshot:
        if not self._state.snapshot:
            return await self._sandbox.feed_start(self._state.code, print_callback=self._print)
        try:
            return await self._sandbox.load_snapshot(self._state.snapshot, print_callback=self._print)
        except monty.MontyRuntimeError as error:
            why = f"pydantic-monty {monty.__version__} refuses it ({error.display('msg')[:200]})"
            raise Interrupted(f"The script can't go on from its saved state: {why}.") from None

    async def _answer(self, asked: monty.AsyncFunctionSnapshot | monty.AsyncNameLookupSnapshot) -> monty.AsyncSnapshot:
        if isinstance(asked, monty.AsyncNameLookupSnapshot):
            function = functions.FUNCTIONS.get(asked.variable_name)
            return await (asked.resume(value=function) if function else asked.resume())
        name = asked.function_name
        try:
            if not asked.is_os_function and name in functions.FUNCTIONS:
                functions.begin_step(asked, self._state, self._limits)
            elif not asked.is_os_function:
                raise NameError(f"name {name!r} is not defined")
            elif name == "asyncio.sleep":
                functions.begin_sleep(asked, self._state, self._limits)
            elif name == "time.sleep":
                raise TypeError("a script can't block; use `await asyncio.sleep(seconds)`")
            else:
                return await asked.resume_not_handled()
        except (NameError, TypeError) as error:
            return await asked.resume({"exception": error})
        return await asked.resume({"future": ...})

    async def _wait(self) -> dict[int, monty.ExternalSettledResult]:
        """Sends the new steps, and returns the outcomes of some steps or sleeps. If none comes soon, it suspends."""
        steps, sleeps = self._steps, self._state.sleeps
        if not self._state.open and not sleeps:
            raise ScriptFailure("The script awaits something that will never happen.", self._line)
        with anyio.move_on_after(_REDIS_SECONDS):
            await steps.look()
        if steps.unsent:
            saved_at = await self._save()
            with anyio.move_on_after(_REDIS_SECONDS):
                await steps.send(saved_at)
        is_long = time.monotonic() - self._began > _SHARE_SECONDS
        with anyio.move_on_after(
            min([0 if is_long else _LINGER_SECONDS, *(at - time.time() for at in sleeps.values())])
        ):
            while not steps.has_outcomes:
                await steps.changed.wait()
        outcomes = steps.take_outcomes()
        for future in [future for future, at in sleeps.items() if at <= time.time()]:
            outcomes[future] = {"return_value": None}
            del sleeps[future]
        return outcomes or await self._suspend(min([steps.due_at, *sleeps.values()]))

    async def _save(self) -> int:
        """Makes sure that a checkpoint names every step. Returns when Redis last took one from this execution."""
        if self._saved_at is None or self._saved_steps < len(self._state.steps):
            self._saved_at = await self._checkpoints.save(await self._checkpoint())
            if self._saved_at is None:
                raise Lost("it is no longer this worker's")
            self._saved_steps = len(self._state.steps)
            self._steps.let_go()
        return self._saved_at

    async def _suspend(self, until: float) -> NoReturn:
        left_as = await self._checkpoints.suspend(await self._checkpoint(), until - time.time())
        if left_as in (State.WAITING, State.QUEUED) and self._state.spent:
            await asyncio.wait([self._steps.let_go()], timeout=_LINGER_SECONDS)
        raise Suspended(left_as)

    async def _checkpoint(self) -> Checkpoint:
        state = self._state
        state.snapshot = await self._sandbox.dump()
        if len(content := msgspec.msgpack.encode(state)) > self._limits.state_bytes:
            raise functions.state_too_large(self._limits, self._line)
        return Checkpoint(content, len(state.steps), [*state.spent, *state.open])

    @contextmanager
    def _clock(self) -> Iterator[None]:
        """Counts the time in which the script itself runs, and stops it at its timeout or its limit on output."""
        state, began = self._state, time.monotonic()
        try:
            with anyio.move_on_after(self._timeout - state.seconds) as self._computing:
                yield
        finally:
            state.seconds += time.monotonic() - began
            state.printed += "".join(self._printed)
            self._printed.clear()
        if self._output_left < 0:
            raise self._too_much_output()
        if self._computing.cancelled_caught or state.seconds > self._timeout:
            place = f", after line {self._line}" if self._line else ""
            raise Timeout(f"The script ran past its timeout{place}. Allow it more time.")

    def _print(self, stream: str, text: str) -> None:
        self._printed.append(text[: max(0, self._output_left)])
        self._output_left -= len(text.encode())
        if self._output_left < 0:
            self._computing.cancel()

    def _encode(self, value: object) -> bytes:
        if unawaited := self._state.steps[self._saved_steps :]:
            raise ScriptFailure(
                f"The call of {unawaited[0].tool} was never awaited, so it wasn't made.", unawaited[0].line
            )
        try:
            return values.encode_result(value, self._output_left)
        except values.TooBig:
            raise self._too_much_output() from None
        except TypeError as error:
            raise ScriptFailure(f"The script's last expression can't be given as JSON: {error}.") from None

    def _failure_of(self, error: monty.MontySyntaxError | monty.MontyRuntimeError) -> ScriptFailure:
        line = next((frame.line for frame in reversed(error.traceback()) if frame.filename == _SOURCE), None)
        message = error.display("type-msg")
        if message.startswith("TimeoutError: feed time limit"):
            return self._out_of_cpu(line)
        if message.startswith("MemoryError") and "memory limit" in message:
            message = f"The script took over {self._limits.memory_bytes:,} bytes of memory (scripts.memoryBytes)."
        if message.endswith("cannot suspend in this synchronous context"):
            message += ". Use a comprehension or a loop, in place of `map` or a `key` function."
        return ScriptFailure(message, line)

    def _out_of_cpu(self, line: int | None = None) -> ScriptFailure:
        return ScriptFailure(f"The script computed for over {self._limits.cpu_ms:,.0f} ms (scripts.cpuMs).", line)

    def _too_much_output(self) -> ScriptFailure:
        most = self._limits.output_bytes
        return ScriptFailure(f"The script printed and returned over {most:,} bytes (scripts.outputBytes).")


@asynccontextmanager
async def _held(checkout: monty.AsyncMontySession) -> AsyncIterator[monty.AsyncMontySession]:
    """Gives the sandbox back to its pool even if the call has been cancelled."""
    sandbox = await checkout.__aenter__()
    try:
        yield sandbox
    finally:
        with anyio.CancelScope(shield=True):
            await checkout.__aexit__(None, None, None)
