"""Which running processes have refused a change to their config, and so run on an earlier one."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Literal, NoReturn

import msgspec

from toolq_broker.redis.link import Link
from toolq_core.names import first_few
from toolq_core.text import one_line

Service = Literal["registry", "worker", "gateway"]

_POLL_SECONDS = 0.25
_RENEW_SECONDS = 2.0
_LIFE_MS = 10_000  # for this long, the refusal of a process that has gone is still shown
_PROCESSES_NAMED = 3


class RefusedConfig(msgspec.Struct, frozen=True):
    service: Service
    process: str
    error: str


async def keep_reporting(link: Link, service: Service, process: str, refusal: Callable[[], str | None]) -> NoReturn:
    """Tells the fleet of this process's refusal for as long as it stands. With none, it sends Redis nothing."""
    reported, renew_at = None, 0.0
    while True:
        error = refusal()
        entry = msgspec.json.encode(RefusedConfig(service, process, one_line(error, 1000))) if error else None
        if entry != reported or (entry and time.monotonic() >= renew_at):
            await link.run("operate/refused_configs", add=entry, remove=reported, life_ms=_LIFE_MS)
            reported, renew_at = entry, time.monotonic() + _RENEW_SECONDS
        await asyncio.sleep(_POLL_SECONDS)


async def read_refused_configs(link: Link) -> list[RefusedConfig]:
    refused = []
    for entry in sorted(await link.run("operate/refused_configs")):
        with suppress(msgspec.DecodeError):
            refused.append(msgspec.json.decode(entry, type=RefusedConfig))
    return refused


def describe_refusals(refused: Iterable[RefusedConfig]) -> list[str]:
    """A sentence for each error. Processes that read the same file usually have the same one."""
    by_error: dict[str, list[str]] = defaultdict(list)
    for each in refused:
        by_error[each.error].append(f"the {each.service} {each.process}")
    sentences = []
    for error, processes in by_error.items():
        who = first_few(processes, _PROCESSES_NAMED)
        sentences.append(f"A change to the config isn't in force. It was refused by {who}: {error}")
    return sentences
