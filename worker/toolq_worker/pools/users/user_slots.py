"""How many calls a worker has taken for each user of one server, and whose further calls should stay in Redis."""

import asyncio
from collections import Counter
from itertools import chain, islice

from toolq_config.server_settings import ServerSettings

_LONGEST_HOLD_SECONDS = 1.0  # new credentials may end the cause
_MOST_NAMED = 2048  # in one take. Calls of any others are taken, and handed back


class UserSlots:
    """A user with `each` calls is full. Until then a take may bring `each` more, so nobody gets over half."""

    def __init__(self, settings: ServerSettings) -> None:
        self.total = settings.users.max_calls
        self.each = min(settings.concurrency, max(1, self.total // 4))
        self.taken = 0
        self._by_user: Counter[str | None] = Counter()
        self._full: set[str] = set()
        self._held_back: dict[str, asyncio.TimerHandle] = {}

    @property
    def free(self) -> int:
        return max(0, self.total - self.taken)

    @property
    def full_users(self) -> frozenset[str]:
        return frozenset(islice(chain(self._full, self._held_back), _MOST_NAMED))

    def take(self, user: str | None) -> None:
        self.taken += 1
        self._by_user[user] += 1
        if user and self._by_user[user] >= self.each:
            self._full.add(user)

    def give_back(self, user: str | None) -> None:
        self.taken -= 1
        self._by_user[user] -= 1
        if user and self._by_user[user] < self.each:
            self._full.discard(user)
        if not self._by_user[user]:
            del self._by_user[user]

    def hold_back(self, user: str | None, seconds: float) -> None:
        """Leaves the user's calls in Redis for a while, since each would only be handed back."""
        if user and seconds and user not in self._held_back:
            seconds = min(seconds, _LONGEST_HOLD_SECONDS)
            self._held_back[user] = asyncio.get_running_loop().call_later(seconds, self._held_back.pop, user)
