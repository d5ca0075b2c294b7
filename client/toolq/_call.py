"""A handle on one call."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import anyio
import msgspec

from toolq._listener import OnNews, Waiter, lost_sight_of
from toolq_broker import calls, controls, streams
from toolq_core.calls import CallInfo, State, ToolFacts
from toolq_core.errors import BrokerUnavailable, Expired, InvalidArguments, ToolqError, UnknownCall
from toolq_core.events import Event
from toolq_core.results import Result

if TYPE_CHECKING:
    from toolq._async_client import AsyncClient


class AsyncCall:
    def __init__(self, client: "AsyncClient", call_id: str, facts: ToolFacts | None = None) -> None:
        self.id = call_id
        self._client = client
        self._link = client._link
        self._facts = facts

    def __repr__(self) -> str:
        return f"<Call {self.id}>"

    async def info(self) -> CallInfo:
        if info := await calls.read_info(self._link, self.id):
            return info
        raise self._unknown()

    async def state(self) -> State:
        return (await self.info()).state

    async def result(self) -> Result:
        """Waits for the call to end. Giving up on the wait leaves the call alone."""
        return await self._wait(None)

    async def questions(self) -> dict[str, dict[str, Any]]:
        """Waits until the server asks something, and returns each open request by name. Empty once it has ended."""

        def on_news(_: str, news: dict[str, Any]) -> None:
            if news["type"] == "question":
                waiting.cancel()

        while not (questions := await calls.read_questions(self._link, self.id)):
            with anyio.CancelScope() as waiting:
                try:
                    await self._wait(on_news)
                except ToolqError:
                    await self.info()  # raises unless the error was the call's own end
                return {}
        return questions

    async def answer(self, name: str, result: Mapping[str, Any]) -> bool:
        """Gives one question its MCP result, such as `{"action": "decline"}`. False if it isn't open."""
        return await calls.answer(self._link, self.id, {name: {"result": result}}, agent=self._client.agent)

    async def late_result(self) -> Result | None:
        """What the server answered to an interrupted call, if its worker came back with that."""
        return await calls.read_late_result(self._link, self.id)

    async def cancel(self) -> bool:
        """Whether the call is now cancelled. One that has ended otherwise stays as it is."""
        if state := await calls.cancel(self._link, self.id):
            return state is State.CANCELLED
        raise self._unknown(" If a Celery message with this id is still on a queue, it won't run.")

    async def arguments(self) -> dict[str, Any] | None:
        """Those that would run: for a held call, after hooks. A completed call's aren't kept."""
        stored = (await calls.read_order(self._link, self.id)).arguments_to_run
        return dict(msgspec.json.decode(stored)) if stored else None

    async def approve(self, *, by: str | None = None, reason: str | None = None) -> bool:
        """Lets a held call run. False if it isn't held. `by` is for the audit trail, and by default USER@HOST."""
        return await self._decide(True, by, reason)

    async def deny(self, *, by: str | None = None, reason: str | None = None) -> bool:
        """Fails a held call with `denied`. The agent is told the reason."""
        return await self._decide(False, by, reason)

    async def retry(self, *, by: str | None = None) -> "AsyncCall":
        """Runs a call that ended without a result again, as a new call. Asking twice makes only one."""
        client, info = self._client, await self.info()
        if info.retried_as:
            return client.get(info.retried_as)
        order = await calls.read_order(self._link, self.id)
        if info.error is None or order.arguments is None:
            why = f"is {info.state}" if info.error is None else "was refused before its arguments were stored"
            raise InvalidArguments(f"Call {self.id} {why}, so it can't be retried.", call_id=self.id)
        submission = await client._prepare(
            info.tool,
            order.arguments.decode(),
            info.agent,
            timeout=order.timeout,
            priority=order.priority,
            retry_of=self.id,
        )
        submission = submission._replace(session=order.session, retried_by=controls.operator(by))
        call_id, _ = await calls.submit(self._link, submission, None)
        return client.get(call_id)

    async def events(self) -> AsyncGenerator[Event, None]:
        """This call's events, from its start to its `tool_result`."""
        info = await self.info()
        stream, after = self._link.keys.events, f"{info.created - 1}-{2**64 - 1}"
        async with aclosing(
            streams.read(self._link, stream, after, follow=not info.state.final, check=self.info)
        ) as entries:
            async for entry in entries:
                if entry.fields.get("callId") == self.id:
                    yield streams.as_event(entry)
                    if entry.fields["type"] == "tool_result":
                        return

    async def _decide(self, approve: bool, by: str | None, reason: str | None) -> bool:
        decided = await controls.decide(self._link, self.id, approve=approve, by=controls.operator(by), reason=reason)
        if decided is None:
            raise self._unknown()
        return decided

    async def _wait(self, on_news: OnNews | None) -> Result:
        listener = self._client._listener
        with listener.expecting(self.id, on_news) as waiter:
            subscriptions = listener.subscriptions
            try:
                await listener.ask(self.id)
            except BrokerUnavailable as error:
                raise lost_sight_of(self.id, error.message) from None
            listener.confirm(waiter, subscriptions=subscriptions)
            return await self._outcome(waiter)

    async def _outcome(self, waiter: Waiter) -> Result:
        outcome = await waiter.ended
        try:
            if not outcome and (error := (await self.info()).error):
                raise error
            if result := await calls.read_result(self._link, self.id, outcome=outcome, facts=self._facts):
                return result
        except BrokerUnavailable as error:
            raise lost_sight_of(self.id, error.message) from None
        raise Expired(f"Call {self.id} ran, and its result is no longer kept.", call_id=self.id, may_have_run=True)

    def _unknown(self, advice: str = "") -> UnknownCall:
        return UnknownCall(
            f"Redis has no call {self.id}: the id is wrong, the call is past retention, or Redis lost its data."
            + advice,
            call_id=self.id,
            may_have_run=True,
        )
