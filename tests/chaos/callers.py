"""The load: calls through the client, some with keys or users, Celery messages, and the steps of scripts."""

import asyncio
import itertools
import json
from contextlib import aclosing

import toolq
from toolq_broker.calls.record import read_record
from toolq_broker.partitions import placement
from toolq_broker.redis.address import Address
from toolq_broker.redis.link import Link
from toolq_broker.redis.replication import Needs
from toolq_core.calls import ToolSummary
from toolq_core.errors import error_class
from toolq_core.names import RUN_SCRIPT
from toolq_core.results import text_block

# By server. One always has a backlog, and the other's calls come alone, so they are handed over.
IN_FLIGHT = {"busy": 400, "quiet": 12}
SCRIPTS_IN_FLIGHT = 6
# Three chains of three steps. The order in which they go on differs from one try to the next.
SCRIPT = """
import asyncio

async def chain(steps):
    return [await try_call(tool, {"number": number}) for tool, number in steps]

steps = %r
chains = await asyncio.gather(chain(steps[:3]), chain(steps[3:6]), chain(steps[6:]))
[reply for replies in chains for reply in replies]
"""
STEPS_ON = ("quiet", "quiet", "busy") * 3


def is_repeatable(number):
    return number % 3 == 0


def user_of(number):
    return f"user-{number % 82}" if number % 2 else None


def tool_of(server, number):
    return f"mcp__{server}__{'again' if is_repeatable(number) else 'once'}"


def as_outcome(reply):
    """What a script got for a step, as a caller would have got it."""
    if error := reply["error"]:
        return error_class(error["code"])(error["message"], may_have_run=error["may_have_run"])
    return toolq.Result({"content": [text_block(reply["text"])]}, ToolSummary())


class Callers:
    def __init__(self, fleet):
        self.outcomes = {}  # by number: a result, an error, or None while the call is open
        self.handed_over = 0
        self.scripts = 0
        self.failed_scripts = []
        self.stopping = False
        self._fleet = fleet
        self._numbers = itertools.count()

    async def run(self):
        await asyncio.gather(*itertools.starmap(self._load, IN_FLIGHT.items()), self._load_with_scripts())

    async def _load_with_scripts(self):
        async with self._fleet.async_client(outage_timeout=120) as client:
            await asyncio.gather(*(self._keep_running_scripts(client) for _ in range(SCRIPTS_IN_FLIGHT)))

    async def _keep_running_scripts(self, client):
        while not self.stopping:
            steps = [(tool_of(server, number), number) for server, number in zip(STEPS_ON, self._numbers, strict=False)]
            numbers = [number for _, number in steps]
            self.outcomes |= dict.fromkeys(numbers)
            try:
                result = await client.call(RUN_SCRIPT, {"code": SCRIPT % steps}, user=user_of(numbers[0]))
            except toolq.ToolqError as error:
                self.failed_scripts.append(f"{error.code}: {error.message}")
                continue
            if result.is_error:
                self.failed_scripts.append(result.text)
            else:
                self.outcomes.update(zip(numbers, map(as_outcome, result.structured["result"]), strict=True))
                self.scripts += 1

    async def _load(self, server, in_flight):
        address = Address.parse(self._fleet.url, self._fleet.namespace).with_celery_at(self._fleet.celery_url)
        async with self._fleet.async_client(outage_timeout=120) as client, aclosing(Link(address)) as link:
            await asyncio.gather(*(self._keep_calling(client, link, server) for _ in range(in_flight)))

    async def _keep_calling(self, client, link, server):
        while not self.stopping:
            number = next(self._numbers)
            tool, arguments = tool_of(server, number), {"number": number}
            self.outcomes[number] = None
            try:
                if number % 7 == 0:
                    self.outcomes[number] = await self._through_celery(client, link, server, tool, arguments)
                else:
                    key = str(number) if number % 5 == 0 else None
                    call = await client.submit(tool, arguments, key=key, user=user_of(number))
                    if server == "quiet":  # only an open call's record says that it was handed over
                        own = await placement.of_server(link, server)
                        self.handed_over += b"standby" in (await own.command("GET", link.keys.record + call.id) or b"")
                    self.outcomes[number] = await call.result()
            except toolq.ToolqError as error:
                self.outcomes[number] = error

    async def _through_celery(self, client, link, server, tool, arguments):
        task_id = f"task-{arguments['number']}"
        body = json.dumps([[tool, arguments], {"user": user_of(arguments["number"])}, {}])
        message = {"body": body, "content-type": "application/json", "headers": {"task": "toolq.call", "id": task_id}}
        await link.celery.command("LPUSH", link.keys.inlet + server, json.dumps(message), needs=Needs.HEALTHY)
        while not await read_record(await placement.of_server(link, server), task_id):
            await asyncio.sleep(0.1)
        return await client.get(task_id).result()
