"""A handle on one call."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from typing import Any

import anyio
import msgspec

from toolq_core.backend import Backend
from toolq_core.calls import CallInfo, State, ToolSummary, unknown_call
from toolq_core.errors import ToolqError, UnknownCall
from toolq_core.events import Event
from toolq_core.names import operator_name
from toolq_core.results import Result


class AsyncCall:
    """A handle on one call, from the client's `submit` or `get`. The call goes on whether or not anyone holds one.

    Every method raises `BrokerUnavailable` if Redis or the gateway can't be reached or used.

    Attributes:
        id: The call's id, by which any process can `get` it.
    """

    def __init__(
        self,
        backend: Backend,
        agent: str | None,
        call_id: str,
        tool: ToolSummary | None = None,
        *,
        user: str | None = None,
        may_be_anothers: bool = False,
    ) -> None:
        self.id = call_id
        self._backend = backend
        self._agent = agent
        self._tool = tool
        self._user = user
        self._may_be_anothers = may_be_anothers  # until the record has shown that the call is for `user`
        self._shown_digest: str | None = None  # of the held arguments that `arguments` last gave

    def __repr__(self) -> str:
        return f"<Call {self.id}>"

    async def info(self) -> CallInfo:
        """Returns the call's record as it is now.

        Raises:
            UnknownCall: The id is wrong, or the call is past retention.
        """
        info = await self._backend.info(self.id)
        if self._may_be_anothers and info.user != self._user:
            raise unknown_call(self.id)
        self._may_be_anothers = False
        return info

    async def state(self) -> State:
        """Returns the call's state as it is now.

        Raises:
            UnknownCall: The id is wrong, or the call is past retention.
        """
        return (await self.info()).state

    async def result(self) -> Result:
        """Waits for the call to end, and returns its result. Giving up on the wait leaves the call alone.

        Raises:
            ToolqError: The call ended without a result, or is unknown. The subclass says why.
        """
        await self._require_own()
        return await self._backend.wait(self.id, None, self._tool)

    async def questions(self) -> dict[str, dict[str, Any]]:
        """Waits until the server asks something. It asks only the kinds that `submit` named in `answers`.

        Returns:
            Each open question by its name, as an MCP request with `method` and `params`. It is empty once the call
            has ended.

        Raises:
            UnknownCall: The id is wrong, or the call is past retention.
        """

        def on_update(_: str, update: dict[str, Any]) -> None:
            if update["type"] == "question":
                waiting.cancel()

        await self._require_own()
        while not (questions := await self._backend.questions(self.id)):
            with anyio.CancelScope() as waiting:
                try:
                    await self._backend.wait(self.id, on_update, self._tool)
                except ToolqError:
                    await self.info()  # raises again, unless the error was just how the call ended
                return {}
        return questions

    async def answer(self, name: str, result: Mapping[str, Any]) -> bool:
        """Answers one of the server's questions. Only the agent that made the call may, for the same user.

        Args:
            name: The question's name, as `questions` gave it.
            result: The MCP result, such as `{"action": "decline"}`.

        Returns:
            False if the question isn't open to this agent and user.
        """
        return await self._backend.answer(self.id, {name: {"result": result}}, self._agent, user=self._user)

    async def late_result(self) -> Result | None:
        """Returns what the server answered to an interrupted call, if its worker came back with that, or else None."""
        return await self._backend.late_result(self.id) if await self._is_own() else None

    async def cancel(self, *, by: str | None = None) -> bool:
        """Cancels the call. If it is running, its server is told, but may have acted already.

        Args:
            by: An operator's name. If it is given, the audit trail records who cancelled the call.

        Returns:
            Whether the call is now cancelled. One that had ended in another way stays as it is.

        Raises:
            UnknownCall: The call has no record. A Celery message with this id that is still on a queue won't run,
                unless the client has a user.
        """
        await self._require_own()
        if state := await self._backend.cancel(self.id, None if by is None else operator_name(by)):
            return state is State.CANCELLED
        raise unknown_call(self.id, " If a Celery message with this id is still on a queue, it won't run.")

    async def arguments(self) -> dict[str, Any] | None:
        """Returns the arguments that would run: for a held call, what hooks made of the caller's.

        It returns None for a completed call, whose arguments aren't kept, and for an unknown one.
        """
        try:
            self._shown_digest = (await self.info()).held_digest
        except UnknownCall:
            return None
        stored = await self._backend.arguments(self.id)
        arguments = msgspec.json.decode(stored) if stored else None
        return arguments if isinstance(arguments, dict) else None  # a Celery message may have had something else

    async def script(self) -> str | None:
        """Returns the code of the script that this call is a step of. An approver gets it while the step is held.

        It returns None if the call is no step, if its script has completed, and for an unknown call.
        """
        return await self._backend.script(self.id) if await self._is_own() else None

    async def approve(self, *, by: str | None = None, reason: str | None = None) -> bool:
        """Lets a held call run, with exactly the arguments that `arguments` shows.

        Args:
            by: Who approves it, for the audit trail. By default it is USER@HOST. A gateway takes the token's name.
            reason: Why, for the audit trail.

        Returns:
            False if the call isn't held.

        Raises:
            Denied: At a gateway, the token is no approver's, or the call may be its own.
            UnknownCall: The id is wrong, or the call is past retention.
        """
        return await self._decide(True, by, reason)

    async def deny(self, *, by: str | None = None, reason: str | None = None) -> bool:
        """Refuses a held call, which then fails with `Denied`.

        Args:
            by: Who denies it, for the audit trail. By default it is USER@HOST. A gateway takes the token's name.
            reason: Why. The agent gets it in the error's message.

        Returns:
            False if the call isn't held.

        Raises:
            Denied: At a gateway, the token is no approver's, or the call may be its own.
            UnknownCall: The id is wrong, or the call is past retention.
        """
        return await self._decide(False, by, reason)

    async def retry(self, *, by: str | None = None) -> "AsyncCall":
        """Makes a call that ended without a result again, as a new call. Check `may_have_run` in its `info` first.

        Args:
            by: Who retries it, for the audit trail. By default it is USER@HOST.

        Returns:
            A handle on the new call. A call is retried only once, so asking again gives the same one.

        Raises:
            InvalidArguments: The call is open or has completed, or its arguments were never stored.
            ToolqError: The call is unknown, or the new one was refused.
        """
        await self._require_own()
        again = await self._backend.retry(self.id, operator_name(by))
        return AsyncCall(self._backend, self._agent, again, user=self._user)

    def events(self) -> AsyncGenerator[Event, None]:
        """Yields this call's events, from its start to its `tool_result`, as far as they are still kept.

        Raises:
            UnknownCall: The id is wrong, or the call is past retention.
        """
        return self._own_events() if self._may_be_anothers else self._backend.call_events(self.id)

    async def _own_events(self) -> AsyncGenerator[Event, None]:
        await self._require_own()
        async with aclosing(self._backend.call_events(self.id)) as events:
            async for event in events:
                yield event

    async def _require_own(self) -> None:
        if self._may_be_anothers:
            await self.info()

    async def _is_own(self) -> bool:
        with suppress(UnknownCall):
            await self._require_own()
        return not self._may_be_anothers

    async def _decide(self, approve: bool, by: str | None, reason: str | None) -> bool:
        await self._require_own()
        by, digest = operator_name(by), self._shown_digest
        decided = await self._backend.decide(self.id, approve=approve, by=by, reason=reason, digest=digest)
        if decided is None:
            raise unknown_call(self.id)
        return decided
