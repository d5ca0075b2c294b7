"""Bounds what callers may hold open at one gateway, so that no user can take all that an agent has."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager


class Allowance:
    """Counts things of one kind, such as streams. The agent's own, for no user, count like those of one more user."""

    def __init__(self, *, for_each_user: int, for_an_agent: int) -> None:
        self.for_each_user = for_each_user
        self.for_an_agent = for_an_agent
        self._held: Counter[Hashable] = Counter()  # by agent, and by agent and user

    def has_room(self, agent: str | None, user: str | None, count: int = 1) -> bool:
        """A user who holds more than would be left gets no more, so the agent's last ones go to those who have few."""
        own, left = self._held[agent, user], self.for_an_agent - self._held[agent] - count
        return own + count <= self.for_each_user and left >= (0 if user is None else own)

    def add(self, agent: str | None, user: str | None, count: int) -> None:
        """A negative count gives them back. Whoever is then at zero has no entry."""
        for holder in (agent, (agent, user)):
            self._held[holder] += count
            if not self._held[holder]:
                del self._held[holder]

    @contextmanager
    def holding(self, agent: str | None, user: str | None, count: int = 1) -> Iterator[None]:
        self.add(agent, user, count)
        try:
            yield
        finally:
            self.add(agent, user, -count)
