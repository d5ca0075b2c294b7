"""The load: calls through the client, to Redis and to gateways, Celery messages, and the steps of scripts."""

import asyncio
import json
import random
import time
import traceback
from collections import Counter
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial

import toolq
from tests.chaos.accounts import LONGEST_CALL_SECONDS
from toolq_broker.calls.record import read_record
from toolq_broker.calls.records import read_records
from toolq_broker.partitions import placement
from toolq_broker.redis.link import Link
from toolq_broker.redis.replication import Needs
from toolq_core.calls import ToolSummary
from toolq_core.errors import error_class
from toolq_core.names import RUN_SCRIPT, SCRIPTS_SERVER
from toolq_core.results import text_block

# These always have a backlog. On a Cluster, one keeps the fleet at work while the other's shard is down.
BUSY = ("busy-1", "busy-2")
# Its calls come alone, so they are handed over.
QUIET = "quiet"
SERVERS = (*BUSY, QUIET)
TOKEN = "token-of-remote"
AGENTS = {"default": {"allow": ["*"], "weight": 6}, "remote": {"allow": ["*"], "actsFor": ["user-*"], "token": TOKEN}}

CLIENT = "client on Redis"
CELERY = "Celery producer"
SCRIPT = "script on Redis"
HTTP = "client over HTTP"
HASTY = "hasty client over HTTP"
HTTP_SCRIPT = "script over HTTP"
CALLERS = (CLIENT, CELERY, SCRIPT, HTTP, HASTY, HTTP_SCRIPT)

# Three chains of three steps. The order in which they go on differs from one try to the next.
CODE = """
import asyncio

async def chain(steps):
    return [await try_call(tool, {"number": number}) for tool, number in steps]

steps = %r
chains = await asyncio.gather(chain(steps[:3]), chain(steps[3:6]), chain(steps[6:]))
[reply for replies in chains for reply in replies]
"""
STEPS_ON = [server for busy in (*BUSY, BUSY[0]) for server in (QUIET, QUIET, busy)]
_SCRIPTS_FOR = (None, "user-1")
_POLL_SECONDS = 0.3
# At most. A call that comes alone, as a step does, costs ten times the CPU of one in a batch.
_QUIET_PAUSE_SECONDS, _SCRIPT_PAUSE_SECONDS = 1.0, 4.0


def as_outcome(reply):
    """What a script got for a step, as a caller would have got it."""
    if error := reply["error"]:
        return error_class(error["code"])(error["message"], may_have_run=error["may_have_run"])
    return toolq.Result({"content": [text_block(reply["text"])]}, ToolSummary())


def give_key(call):
    call.key = str(call.number) if call.number % 5 == 0 else None
    return call.key


class Callers(AsyncExitStack):
    """Entering it connects the clients, since one that has never reached its fleet doesn't wait for it."""

    def __init__(self, fleet, address, gateway_urls, accounts, in_flight):
        super().__init__()
        self.handed_over = 0
        self.scripts = 0
        self.unanswered = Counter()  # submits of unknown outcome, by how they were settled
        self.has_endangered_script = False  # it was cut short, and has had no checkpoint since
        self.stopping = False
        self._fleet, self._address, self._gateway_urls = fleet, address, gateway_urls
        self._accounts, self._in_flight = accounts, in_flight
        self._attempts = {}  # of each open script, since its last checkpoint
        self._loops = [self._follow_attempts]

    async def __aenter__(self):
        self.link = await self.enter_async_context(aclosing(Link(self._address)))
        await self.link.confirm()
        await self.link.celery.command("PING")
        quiet, for_celery, *busy = [await self._connect() for _ in range(4)]
        self._add(CLIENT, partial(self._submit_and_wait, quiet), on_quiet=6)
        for client in busy:  # one alone would hold the backlog itself, since it has one batch under way at a time
            self._add(CLIENT, partial(self._call_or_submit, client), share=0.79 / len(busy))
        self._add(CELERY, partial(self._send_message, for_celery), share=0.1, on_quiet=1)
        self._loops += [partial(self._keep_running_scripts, SCRIPT, quiet, user) for user in _SCRIPTS_FOR * 2]
        for url in self._gateway_urls:
            patient, hasty = await self._connect(url), await self._connect(url, outage_timeout=0)
            part = 1 / len(self._gateway_urls)
            self._add(HTTP, partial(self._call_or_submit, patient), share=0.08 * part, on_quiet=1)
            self._add(HASTY, partial(self._submit_hastily, hasty), share=0.03 * part)
            self._loops += [partial(self._keep_running_scripts, HTTP_SCRIPT, patient, user) for user in _SCRIPTS_FOR]
        return self

    async def run(self):
        await asyncio.gather(*(loop() for loop in self._loops))

    async def _connect(self, gateway_url=None, outage_timeout=LONGEST_CALL_SECONDS):
        make = partial(toolq.AsyncClient, gateway_url, token=TOKEN) if gateway_url else self._fleet.async_client
        client = await self.enter_async_context(make(outage_timeout=outage_timeout))
        await client.tools()
        return client

    def _add(self, caller, make, share=0, on_quiet=0):
        """`share` is the caller's part of the calls that are in flight to each busy server."""
        servers = BUSY * round(share * self._in_flight) + (QUIET,) * on_quiet
        self._loops += [partial(self._keep_calling, caller, server, make) for server in servers]

    async def _keep_calling(self, caller, server, make):
        while not self.stopping:
            if server == QUIET:
                await asyncio.sleep(random.uniform(0, _QUIET_PAUSE_SECONDS))
            call = self._accounts.begin(caller, server)
            try:
                outcome = await make(call)
            except toolq.ToolqError as error:
                outcome = error
            except Exception:
                outcome = RuntimeError(traceback.format_exc())
            if outcome is not None:
                self._accounts.end(call, outcome)
            if not isinstance(outcome, toolq.Result):
                await asyncio.sleep(_POLL_SECONDS)  # an error may come at once, again and again

    async def _call_or_submit(self, client, call):
        if call.number % 7 == 0:
            return await self._submit_and_wait(client, call)
        return await client.call(call.tool, call.arguments, key=give_key(call), user=call.user)

    async def _submit_and_wait(self, client, call):
        handle = await client.submit(call.tool, call.arguments, key=give_key(call), user=call.user)
        call.id = handle.id
        if call.server == QUIET:  # only an open call's record says that it was handed over
            own = await placement.of_server(self.link, QUIET)
            record = await own.command("GET", own.keys.record + call.id)
            self.handed_over += b"standby" in (record or b"")
        return await handle.result()

    async def _submit_hastily(self, client, call):
        """This client gives up at the first failure, and its caller does what the error advises.

        It returns None for a call that turns out not to have been accepted.
        """
        submit = partial(client.submit, call.tool, call.arguments, key=give_key(call), user=call.user)
        try:
            call.id = (await submit()).id
        except toolq.BrokerUnavailable as error:
            if not error.may_have_run:
                return self._accounts.end_unaccepted(call, error)
            if call.key:
                call.id = (await _insist(submit)).id
                self.unanswered["sent again with their keys"] += 1
            elif not await self._was_accepted(client, call, error):
                return self._accounts.end_unaccepted(call, error)
        handle = client.get(call.id)
        with suppress(toolq.BrokerUnavailable):
            return await handle.result()
        return await _insist(handle.result)

    async def _was_accepted(self, client, call, error):
        call.id = error.call_id
        try:
            await _insist(client.get(call.id).info)
        except toolq.UnknownCall:
            self.unanswered["not found"] += 1
            return False
        self.unanswered["found"] += 1
        return True

    async def _send_message(self, client, call):
        link, call.id = self.link, f"task-{call.number}"
        body = json.dumps([[call.tool, call.arguments], {"user": call.user}, {}])
        message = {"body": body, "content-type": "application/json", "headers": {"task": "toolq.call", "id": call.id}}
        await link.celery.command("LPUSH", link.keys.inlet + call.server, json.dumps(message), needs=Needs.HEALTHY)
        while True:
            await asyncio.sleep(_POLL_SECONDS - time.monotonic() % _POLL_SECONDS)  # so all the polls share a batch
            # A failover may undo an adoption that the replicas lack, and leave the message to be adopted again.
            if await read_record(await placement.of_server(link, call.server), call.id, Needs.HEALTHY):
                return await client.get(call.id).result()

    async def _keep_running_scripts(self, caller, client, user):
        while not self.stopping:
            steps = [self._accounts.begin(caller, server) for server in STEPS_ON]
            for step in steps:
                step.user = user
            try:
                result = await self._run_script(client, steps, user)
                failure = result.is_error and result.text
            except toolq.ToolqError as error:
                failure = f"{error.code}: {error.message}"
            self.scripts += not failure
            for place, step in enumerate(steps):
                if failure:
                    self._accounts.end_with_script(step, failure)
                else:
                    self._accounts.end(step, as_outcome(result.structured["result"][place]))
            await asyncio.sleep(random.uniform(0, _SCRIPT_PAUSE_SECONDS))

    async def _run_script(self, client, steps, user):
        code = CODE % [(step.tool, step.number) for step in steps]
        script = await client.submit(RUN_SCRIPT, {"code": code}, user=user)
        for step in steps:
            step.id = script.id
        self._attempts[script.id] = 0
        try:
            return await script.result()
        finally:
            del self._attempts[script.id]

    async def _follow_attempts(self):
        while not self.stopping:
            link = await placement.of_server(self.link, SCRIPTS_SERVER)
            for script_id, record in (await read_records(link, list(self._attempts))).items():
                if script_id in self._attempts:
                    self._attempts[script_id] = record.attempt
            self.has_endangered_script = any(attempt > 1 for attempt in self._attempts.values())
            await asyncio.sleep(_POLL_SECONDS)


async def _insist(ask):
    """Asks until the gateway and Redis are back."""
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        with suppress(toolq.BrokerUnavailable):
            return await ask()
