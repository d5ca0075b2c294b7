"""The load: calls through the client, some with keys or users, and plain Celery messages. Each notes how it ended."""

import asyncio
import itertools
import json
from contextlib import aclosing

import toolq
from toolq_broker.redis.address import Address
from toolq_broker.redis.link import Link
from toolq_broker.redis.replication import Needs

# By server. One always has a backlog, and the other's calls come alone, so they are handed over.
IN_FLIGHT = {"busy": 400, "quiet": 12}


def is_repeatable(number):
    return number % 3 == 0


def user_of(number):
    return f"user-{number % 82}" if number % 2 else None


class Callers:
    def __init__(self, fleet):
        self.outcomes = {}  # by number: a result, an error, or None while the call is open
        self.handed_over = 0
        self.stopping = False
        self._fleet = fleet
        self._numbers = itertools.count()

    async def run(self):
        await asyncio.gather(*itertools.starmap(self._load, IN_FLIGHT.items()))

    async def _load(self, server, in_flight):
        address = Address.parse(self._fleet.url, self._fleet.namespace)
        async with self._fleet.async_client(outage_timeout=120) as client, aclosing(Link(address)) as link:
            await asyncio.gather(*(self._keep_calling(client, link, server) for _ in range(in_flight)))

    async def _keep_calling(self, client, link, server):
        while not self.stopping:
            number = next(self._numbers)
            tool, arguments = f"mcp__{server}__{'again' if is_repeatable(number) else 'once'}", {"number": number}
            self.outcomes[number] = None
            try:
                if number % 7 == 0:
                    self.outcomes[number] = await self._through_celery(client, link, server, tool, arguments)
                else:
                    key = str(number) if number % 5 == 0 else None
                    call = await client.submit(tool, arguments, key=key, user=user_of(number))
                    if server == "quiet":  # only an open call's record says that it was handed over
                        self.handed_over += b"standby" in (await link.command("GET", link.keys.record + call.id) or b"")
                    self.outcomes[number] = await call.result()
            except toolq.ToolqError as error:
                self.outcomes[number] = error

    async def _through_celery(self, client, link, server, tool, arguments):
        task_id = f"task-{arguments['number']}"
        body = json.dumps([[tool, arguments], {"user": user_of(arguments["number"])}, {}])
        message = {"body": body, "content-type": "application/json", "headers": {"task": "toolq.call", "id": task_id}}
        await link.command("LPUSH", link.keys.inlet + server, json.dumps(message), needs=Needs.HEALTHY)
        while not await link.command("EXISTS", link.keys.record + task_id):
            await asyncio.sleep(0.1)
        return await client.get(task_id).result()
