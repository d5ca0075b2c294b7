"""Tells the story of a call that broke a promise, while Redis still has its record and its audit entries."""

import asyncio
import itertools
import time

from toolq_broker.calls.record import read_record
from toolq_broker.calls.records import read_records
from toolq_broker.operate import audit
from toolq_broker.partitions import placement
from toolq_core.arguments import WIDEST_LIMITS, encode_arguments

_CASES_OF_A_PROMISE = 2
_REDIS_SECONDS = 30
_FAULTS_BEFORE_SECONDS = 20


def clock(seconds):
    """The time of day in UTC, as in the logs."""
    return f"{time.strftime('%H:%M:%S', time.gmtime(float(seconds)))}.{int(float(seconds) * 1000) % 1000:03}"


class Evidence:
    def __init__(self, folder, accounts, faults):
        self._folder, self._accounts, self._faults = folder, accounts, faults
        self._told = set()

    async def print_new(self, link):
        """The link should have reached Redis before, so that it waits out a fault. After the run there is none."""
        for promise, numbers in self._accounts.broken.items():
            for number in list(itertools.islice(numbers, _CASES_OF_A_PROMISE)):
                if (promise, number) not in self._told:
                    self._told.add((promise, number))
                    story = await self._story(link, number)
                    print(f"Call {number} is among the {promise}:", *story, sep="\n  ", flush=True)

    async def _story(self, link, number):
        if call := self._accounts.open.get(number):
            began, call_id, story = call.began, call.id, [f"It is open: {call}"]
        else:
            self._accounts.check()  # it flushes the file
            [line] = await asyncio.to_thread(self._lines_about, number, "calls")
            _, began, ended, call_id, server, user, key, outcome = line.split(" ", 7)
            story = [f"Its id or its script's is {call_id}, on {server}, for the user {user}, with the key {key}"]
            story += [f"{clock(ended)} it ended {outcome}"]
        story += [f"{clock(began)} it began"]
        for _, ran, pid in map(str.split, await asyncio.to_thread(self._lines_about, number, "ledger")):
            story += [f"{clock(ran)} it ran under the worker with pid {pid}"]
        since = float(began) - _FAULTS_BEFORE_SECONDS
        story += [f"{clock(at)} {words}" for at, words in self._faults.timeline if at > since]
        return [story[0], *sorted(story[1:]), *await _in_redis(link, number, call_id, float(began))]

    def _lines_about(self, number, name):
        start = f"{number} "
        with (self._folder / name).open() as lines:
            return [line.rstrip() for line in lines if line.startswith(start)]


async def _in_redis(link, number, call_id, began):
    """A caller may not have been told the id yet, so the call is also sought by its arguments."""
    if not link:
        return []
    digest, found = encode_arguments({"number": number}, WIDEST_LIMITS, schema={}).digest, []
    try:
        async with asyncio.timeout(_REDIS_SECONDS):
            ids = {call_id} - {None}
            for partition in await placement.in_use(link):
                records = await read_records(partition, await partition.scan("ZSCAN", link.keys.open))
                ids |= {each for each, record in records.items() if record.digest == digest}
            async for entry in audit.read(link, since=began):
                if entry.get("argumentsDigest") == digest or entry.get("id") in ids:
                    found.append(f"In the audit trail: {entry}")
                    ids.add(entry["id"])
            for each in ids:
                found.append(f"The record of {each}: {await read_record(link, each)}")
    except Exception as error:
        found.append(f"Redis tells no more: {error!r}")
    return found
