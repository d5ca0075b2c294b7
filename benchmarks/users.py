"""A thousand users, each with their own key, on one HTTP server. Beside them is one connection that all share."""

import asyncio
import random
import sys
from functools import partial
from statistics import median

import httpx2
import psutil

from benchmarks.contenders import durable_fleet
from benchmarks.measuring import SECONDS, checked, cpu_seconds, interleaved, load, p99_ms, resident_mb
from tests.support.harness import ROOT, is_listening
from tests.support.ports import free_port
from tests.support.processes import Process
from tests.support.waiting import until
from toolq_broker.credentials.vault import SECRET, VaultEntry

USERS, IN_FLIGHT, LONE_CALLS, ROUNDS = 1000, 64, 200, 5
IDLE_SECONDS = 60  # in which a shared connection is probed three times, and lists its tools once


async def store_keys(vault, users):
    await asyncio.gather(*(vault.put(VaultEntry(SECRET, "key", user), f"key-of-{user}") for user in users))


async def run(folder):
    users, port, choose = [f"user{number}" for number in range(USERS)], free_port(), random.Random(1).choice
    url = f"http://127.0.0.1:{port}"
    own = {"url": f"{url}/mcp", "headers": {"X-Key": "${user:key}"}}
    servers = {
        "shared": own | {"headers": {"X-Key": "everyone"}},
        "own": own,
        "bounded": own | {"users": {"max": USERS // 10}},
    }

    async def call(server, user, text):
        """A reply that has another user's key is left as it is, and so fails the check."""
        user = user or choose(users)
        reply = await client.call(f"mcp__{server}__echo", {"text": text}, user=user)
        return reply.text.removeprefix("everyone " if server == "shared" else f"key-of-{user} ")

    async def measure(server):
        before = cpu_seconds(worker.pid)
        latencies, elapsed = await load(partial(call, server, None), SECONDS, IN_FLIGHT)
        cpu_ms = (cpu_seconds(worker.pid) - before) / len(latencies) * 1000
        lone = [await checked(partial(call, server, None)) for _ in range(LONE_CALLS)]
        return {
            "calls/s": len(latencies) / elapsed,
            "loaded p99 ms": p99_ms(latencies),
            "lone median ms": median(lone) * 1000,
            "worker CPU ms": cpu_ms,
        }

    async def count_requests():
        async with httpx2.AsyncClient(trust_env=False) as http:
            return int((await http.get(f"{url}/requests")).text)

    command = [sys.executable, "-m", "benchmarks.http_echo_server", port]
    with Process(command, folder / "server.log", cwd=ROOT), durable_fleet(folder) as fleet:
        until(lambda: is_listening(port))
        fleet.on_vault(store_keys, ["first"])
        worker = psutil.Process(fleet.start(servers).workers[0].pid)
        fleet.on_vault(store_keys, users)
        async with fleet.async_client() as client:
            await checked(partial(call, "own", "first"))
            mb, descriptors = resident_mb(worker.pid, children=False), worker.num_fds()
            first_calls = [await checked(partial(call, "own", user)) for user in users]
            mb, descriptors = resident_mb(worker.pid, children=False) - mb, worker.num_fds() - descriptors
            requests, cpu = await count_requests(), cpu_seconds(worker.pid)
            await asyncio.sleep(IDLE_SECONDS)
            requests, cpu = await count_requests() - requests - 1, cpu_seconds(worker.pid) - cpu
            rested_calls = [await checked(partial(call, "own", user)) for user in users]
            figures = await interleaved({server: partial(measure, server) for server in servers}, rounds=ROUNDS)
    own, bounded, shared = (figures[server] for server in ("own", "bounded", "shared"))
    return [
        ("calls/s with a connection for each user, over one shared", own.over(shared), ">=", 0.7),
        ("the same, with room for a tenth of the users", bounded.over(shared), None, None),
        ("ms for a user's first call, median", median(first_calls) * 1000, None, None),
        (f"ms for a call after {IDLE_SECONDS} s idle, median", median(rested_calls) * 1000, None, None),
        ("kB of the worker for each user", mb * 1000 / USERS, "<=", 250),
        ("descriptors for each user", descriptors / USERS, "<=", 1.1),
        (f"requests to the server in {IDLE_SECONDS} s idle", requests, "<=", 30),
        ("% of a core that the worker takes meanwhile", cpu / IDLE_SECONDS * 100, "<=", 3),
    ]
