"""A bounded buffer for the workers' events. It replaces Flower's own queue, which can grow without limit."""

import logging
import time
from collections import deque
from collections.abc import Callable

from tornado.ioloop import IOLoop

from toolq_dashboard.flower_internals.state import Event

log = logging.getLogger("toolq.flower")

_MOST_WAITING = 10_000
_LONGEST_SILENCE = 10.0  # workers send a heartbeat every 2 s, and hold their events for some seconds if Redis stalls
_BATCH_SIZE = 100  # the event loop serves pages between batches


class EventBuffer:
    def __init__(self, apply: Callable[[Event], None]) -> None:
        self.left_out = 0  # successes that workers sent no event for, because of sampling
        self.dropped = 0  # events that arrived while the buffer was full
        self.has_lost_calls = False  # a gap had too many calls to read from Redis
        self.gaps: deque[float] = deque(maxlen=100)  # when each gap in the events began, on the monotonic clock
        self._heard_at = time.monotonic()
        self._was_cut_off = False
        self._apply = apply
        self._loop = IOLoop.current()
        self._waiting: deque[Event] = deque()
        self._is_scheduled = False

    def note_break(self) -> None:
        """Called on the thread that listens to Redis, as `put` is."""
        self._was_cut_off = True

    def put(self, event: Event) -> None:
        now = time.monotonic()
        if self._was_cut_off or now - self._heard_at > _LONGEST_SILENCE:
            self.gaps.append(self._heard_at)
        self._heard_at, self._was_cut_off = now, False
        if event["type"] == "toolq-sampled":
            self.left_out += event["left_out"]
        elif len(self._waiting) >= _MOST_WAITING and event["type"].startswith("task-"):
            self.dropped += 1
        else:
            self._waiting.append(event)
            self._schedule()

    def _schedule(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.add_callback(self._apply_batch)

    def _apply_batch(self) -> None:
        self._is_scheduled = False
        for _ in range(min(len(self._waiting), _BATCH_SIZE)):
            try:
                self._apply(self._waiting.popleft())
            except Exception as error:
                log.warning("Flower couldn't use an event: %r", error)
        if self._waiting:
            self._schedule()
