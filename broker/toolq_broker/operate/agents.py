"""What each agent is doing: its open calls, and how many have ended in the last minute.

Redis keeps no counters by agent, since anyone may be able to make up a name. The rates come from the audit trail's end.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress

import msgspec

from toolq_broker.calls.record import Record, unpack_record
from toolq_broker.partitions import placement
from toolq_broker.redis import streams
from toolq_broker.redis.link import Link
from toolq_broker.redis.server import read_time
from toolq_core.calls import State

_MINUTE_MS, _STEP_MS = 60_000, 5000
_MOST_READ_OF_A_STEP = 200


class AgentActivity(msgspec.Struct, rename="camel"):
    open: int = 0
    running: int = 0
    # These three are for a minute. Refused calls are among the first two.
    ended: float = 0
    failed: float = 0
    tool_errors: float = 0

    def count(self, record: Record, weight: float) -> None:
        self.ended += weight
        self.failed += weight * (record.state in (State.FAILED, State.INTERRUPTED))
        self.tool_errors += weight * record.is_error


async def read_activity(link: Link) -> tuple[dict[str, AgentActivity], bool]:
    """By the agent's name, which is empty for callers with none. Also returns whether the rates are exact.

    If too many calls have ended to read them all, the rates are estimated from a sample of each few seconds.
    """
    agents: dict[str, AgentActivity] = defaultdict(AgentActivity)
    links, is_exact = await placement.probe(link), True
    most = max(1, _MOST_READ_OF_A_STEP // len(links))
    for each in links:
        for field, count in (await each.read_hash(link.keys.open_counts)).items():
            match field.split("\t"):
                case ["calls", agent]:
                    agents[agent].open += int(count)
                case ["running", _, agent]:
                    agents[agent].running += int(count)
        now = (await read_time(each) + 1) * 1000  # it is rounded down
        samples = (
            streams.sample(each, stream, start, start + _STEP_MS - 1, most)
            for stream in (link.keys.audit, link.keys.refusals)
            for start in range(now - _MINUTE_MS, now, _STEP_MS)
        )
        for entries, weight in await asyncio.gather(*samples):
            is_exact &= weight == 1
            for entry in entries:
                with suppress(ValueError):  # an operator's action has no record
                    record = unpack_record(entry.record)
                    agents[record.agent or ""].count(record, weight)
    return dict(agents), is_exact
