"""What a process knows of where things lie on a Cluster. partitions/placement.py fills it in."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

_CALLS_KEPT = 50_000


@dataclass
class Directory:
    count: int = 0  # of partitions; 0 until the first server is placed
    servers: dict[str, int] = field(default_factory=dict)
    calls: OrderedDict[str, int] = field(default_factory=OrderedDict)  # the latest that were made or looked up here
    down: set[int | None] = field(default_factory=set)  # the partitions that didn't answer the last probe
    # For each partition that was too slow to count an agent's calls, the request that will show when it is back.
    overdue: dict[int | None, asyncio.Future[Any]] = field(default_factory=dict)

    def note_call(self, call_id: str, partition: int) -> None:
        self.calls[call_id] = partition
        if len(self.calls) > _CALLS_KEPT:
            self.calls.popitem(last=False)
