"""How soon many servers' tools are published, and what asking for an unchanged catalog transfers."""

import asyncio
import time

from benchmarks.contenders import durable_fleet, echo_entry

TOOLS = 200


async def measure(folder, servers):
    with durable_fleet(folder) as fleet:
        fleet.configure({f"server{number}": echo_entry(TOOLS - 1) for number in range(servers)})
        fleet.start_registry()
        fleet.start_worker()
        async with fleet.async_client() as client:
            seen = {}
            async for catalog in client.watch():
                for name in {tool.server for tool in catalog}:
                    seen.setdefault(name, time.time())
                if len(catalog) == servers * TOOLS:
                    break
            connected = {}
            async for event in client.events("0"):
                if event.state == "connected":
                    connected.setdefault(event.server, event.time)
                if len(connected) == servers:
                    break
            slowest = max(seen[name] - connected[name] for name in seen)

            def bytes_sent():
                return fleet.redis.client.info("stats")["total_net_output_bytes"]

            # The fleet's own traffic would count too.
            for process in fleet.processes:
                process.kill()
            await asyncio.sleep(0.2)
            await client.tools()
            before = bytes_sent()
            for _ in range(1000):
                await client.tools()
            unchanged, before = (bytes_sent() - before) / 1000, bytes_sent()
            async with fleet.async_client() as fresh:
                await fresh.tools()
            print(f"{servers} servers with {TOOLS} tools: a first fetch transfers {bytes_sent() - before:,} bytes.")
    return [
        (f"{servers} servers: seconds from connecting to a client's catalog, at most", slowest, "<=", 2),
        (f"{servers} servers: bytes to learn that the catalog is unchanged", unchanged, "<=", 100),
    ]


async def run(folder):
    return [*await measure(folder, 5), *await measure(folder, 50)]
