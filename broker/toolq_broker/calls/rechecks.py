"""Asks Redis about the calls that a process waits for, since the news of a call's end can be lost.

Messages are lost when a connection breaks, and then every call is asked about. Otherwise a page of calls is asked about
every few seconds, each in its turn, so that waiting for very many costs no more than waiting for a few.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from itertools import islice
from typing import NoReturn

from toolq_broker.redis.link import Link
from toolq_broker.redis.subscriber import Subscriber
from toolq_core.errors import BrokerUnavailable
from toolq_core.wakeup import Wakeup

RECHECK_SECONDS = 3.0

_PAGE = 128

Question = Callable[[str], Awaitable[bool]]  # about the call with an id


class Rechecks:
    """Serves one partition. `ask` and `was_missed` both wake the waiters of a call that has ended."""

    def __init__(
        self,
        link: Link,
        subscriber: Subscriber,
        awaited: Callable[[], Iterator[str]],
        ask: Question,
        was_missed: Question,
        give_up: Callable[[str, str], None],
    ) -> None:
        self._link = link
        self._subscriber = subscriber
        self._awaited = awaited
        self._ask = ask
        self._was_missed = was_missed
        self._give_up = give_up
        self._wakeup = Wakeup()
        self._are_all_due = False

    def ask_about_all(self) -> None:
        self._are_all_due = True
        self._wakeup.set()

    async def run(self) -> NoReturn:
        in_turn, connects = self._awaited(), self._link.connects
        while True:
            await self._wakeup.wait(RECHECK_SECONDS)
            if self._are_all_due or not self._subscriber.is_listening:
                self._are_all_due, connects, every = False, self._link.connects, self._awaited()
                while page := list(islice(every, _PAGE)):
                    await self._put(self._ask, page)
                continue
            if len(page := list(islice(in_turn, _PAGE))) < _PAGE:
                in_turn = self._awaited()
                page += [call_id for call_id in islice(in_turn, _PAGE) if call_id not in page]
            # If one message was lost, others may have been. And a new master may not know who waits for its calls.
            if await self._put(self._was_missed, page) or connects != self._link.connects:
                self.ask_about_all()

    async def _put(self, question: Question, page: list[str]) -> bool:
        """Returns whether the answer is yes for any of these calls."""
        replies = await asyncio.gather(*map(question, page), return_exceptions=True)
        failures = {
            call_id: reply.message
            for call_id, reply in zip(page, replies, strict=True)
            if isinstance(reply, BrokerUnavailable)
        }
        if len(failures) >= _PAGE:  # it is an outage, which the other pages needn't each wait out
            failures = dict.fromkeys(self._awaited(), failures[next(iter(failures))])
        for call_id, cause in failures.items():
            self._give_up(call_id, cause)
        return True in replies
