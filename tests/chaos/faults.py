"""A seeded schedule of things that go wrong with a fleet."""

import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.chaos.evidence import clock
from toolq_broker.delivery import lease

# By the kind of part: each fault's name, and the part's method that inflicts it.
OF_WORKERS = {
    "kill worker": "kill",
    "lose machine": "lose_machine",
    "crash server": "crash_servers",
    "freeze worker": "freeze",
    "restart worker": "stop",
    "partition": "cut_off",
}
OF_GATEWAYS = {"kill gateway": "kill", "restart gateway": "stop"}
OF_REGISTRY = {"kill registry": "kill"}
RESTARTS = {"restart Redis": "restart"}
FAILOVERS = {"planned failover": "fail_over", "kill master": "kill_master"}
MOVES = {"move busy slot": "move_busy_slot", "move catalog's slot": "move_home_slot"}

# Longer than a lease's life, and shorter.
DURATIONS = (lease.LIFE + 2.5, 1.5)
_MOST_MISSES = 3


class Faults:
    """Each kind comes as often as the others, as far as it finds a part that isn't suffering another."""

    def __init__(self, targets, random, log, pauses=(1, 3.5)):
        """`targets` are pairs of some faults and the parts that they happen to. `log` is a file's path."""
        self._kinds = {name: (method, parts) for faults, parts in targets for name, method in faults.items()}
        self.done = Counter(dict.fromkeys(self._kinds, 0))
        self.missed = Counter()  # the harness failed to inflict these
        self.unmended = []  # these parts get no more faults
        self.timeline = []  # of times and words
        self._random, self._log, self._pauses = random, log, pauses
        self._begun = Counter()
        self._suffering = {}  # a part, to its latest fault's future

    @property
    def never_done(self):
        return [name for name, count in self.done.items() if not count]

    @property
    def has_tried_all(self):
        return bool(self.unmended) or all(self.missed[name] >= _MOST_MISSES for name in self.never_done)

    def run(self, is_enough, is_spared):
        """Blocks until it `is_enough` and every part is whole again. A part gets no new fault while it `is_spared`."""
        choices = [(name, part) for name, (_, parts) in self._kinds.items() for part in parts]
        with ThreadPoolExecutor(len(choices)) as threads:
            while True:
                time.sleep(self._random.uniform(*self._pauses))
                if is_enough():
                    return
                self._random.shuffle(choices)
                if free := [(name, part) for name, part in choices if self._is_free(part) and not is_spared(part)]:
                    name, part = min(free, key=lambda choice: self._begun[choice[0]])
                    self._suffering[part] = threads.submit(self._inflict, name, part, DURATIONS[self._begun[name] % 2])
                    self._begun[name] += 1

    def _is_free(self, part):
        return part not in self.unmended and (part not in self._suffering or self._suffering[part].done())

    def _inflict(self, name, part, seconds):
        self._note(f"{name} begins on {part}")
        was_inflicted = self._attempt(name, partial(getattr(part, self._kinds[name][0]), seconds))
        (self.done if was_inflicted else self.missed)[name] += 1
        if any(self._attempt(f"mending after {name}", part.mend) for _ in range(_MOST_MISSES)):
            self._note(f"{name} is over on {part}")
        else:
            self.unmended.append(part)

    def _attempt(self, what, action):
        try:
            action()
        except Exception:
            self._note(words := f"The harness failed at {what}, and goes on:\n{traceback.format_exc()}")
            print(words, flush=True)
            return False
        return True

    def _note(self, words):
        self.timeline.append((now := time.time(), words))
        with self._log.open("a") as log:
            print(clock(now), words, file=log)
