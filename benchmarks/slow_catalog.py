"""The longest that one command keeps Redis busy, with the catalog, the skills and MCP clients at their limits."""

import asyncio
import os
from contextlib import aclosing
from functools import partial
from types import SimpleNamespace

import toolq
from benchmarks.contenders import durable_fleet, echo_entry
from benchmarks.measuring import longest_command_ms
from toolq_broker.calls import linked_resources
from toolq_broker.catalog import manifests, reports
from toolq_broker.delivery.lease import Leases
from toolq_broker.mcp_clients import changes
from toolq_broker.mcp_clients.sessions import McpSessions
from toolq_broker.operate import logs
from toolq_broker.operate.counters import read_counters
from toolq_broker.operate.status import read_status
from toolq_broker.redis.address import Address
from toolq_broker.redis.link import Link
from toolq_broker.redis.pacing import for_each
from toolq_core.fleet import Replica, ServerState
from toolq_core.limits import Limits
from toolq_core.tools import Tool

LIMITS = Limits()
SKILLS, SERVERS, WORKERS, SESSIONS, URIS = 100_000, 1000, 1000, 10_000, 10_000


async def reaches(read, wanted):
    async with asyncio.timeout(600):
        while await read() != wanted:
            await asyncio.sleep(0.5)


async def count(read):
    return len(await read())


async def collected(link):
    """Waits until unused content is deleted, since that takes Redis's time too."""
    await reaches(partial(link.command, "EXISTS", link.keys.unused_content), 0)


async def start_registry(fleet, link):
    fleet.configure({})
    fleet.start_registry()
    await reaches(partial(manifests.has_catalog, link), True)


async def longest_tool_list(fleet, client, link):
    """10,000 tools in 60 MB: listed, pinned, called and removed"""
    entry = echo_entry(LIMITS.tools - 1, pin=True)
    entry["args"].append("500")
    fleet.configure({"wide": entry})
    fleet.start_worker()
    fleet.start_registry()
    await reaches(partial(count, client.tools), LIMITS.tools)
    await for_each([tool.name for tool in await client.tools()], lambda name: client.call(name, {"text": ""}))
    await reaches(lambda: count(partial(calls_counted, link)), LIMITS.tools)
    fleet.configure({})
    await reaches(partial(count, client.tools), 0)


async def calls_counted(link):
    return (await read_counters(link, "wide")).calls


async def largest_skills(fleet, client, link):
    """skills of 32 MiB, in one file and in 2,048: pushed, read and removed"""
    await start_registry(fleet, link)
    for number in (1, LIMITS.skill_files - 1):
        files = {f"file{n}": os.urandom((LIMITS.skill_bytes - 1000) // number) for n in range(number)}
        await client.skills.publish(toolq.Skill("large", "Is large.", "Read it all.", files))
        await reaches(partial(count, client.skills.list), 1)
        if (await client.skills.get("large", files=True)).files != files:
            raise AssertionError("the skill isn't whole")
        await client.skills.remove("large")
        await reaches(partial(count, client.skills.list), 0)
    await collected(link)


async def most_skills(fleet, client, link):
    """100,000 skills in one push, and then 10,000 of them replaced"""
    await start_registry(fleet, link)

    async def replaced():
        return sum(info.description != "Helps." for info in await client.skills.list())

    await client.skills.publish(toolq.Skill(f"skill-{n}", "Helps.", "Do it.") for n in range(SKILLS))
    await reaches(partial(count, client.skills.list), SKILLS)
    await client.skills.publish(toolq.Skill(f"skill-{n}", "d" * 1024, "Do it.") for n in range(SKILLS // 10))
    await reaches(replaced, SKILLS // 10)
    await collected(link)


async def largest_policy(fleet, client, link):
    """a config of 4 MiB, all agents: published and changed"""
    await start_registry(fleet, link)
    names = [f"agent-{n:06}" for n in range(LIMITS.config_bytes // 53)]
    for most in (1, 2):
        fleet.configure({}, agents={name: {"allow": ["*"], "maxPending": most} for name in names})

        async def limit():
            return (await manifests.read_policy(link, unless=""))[1].of(names[-1]).max_pending

        await reaches(limit, most)
    await collected(link)


async def most_servers_and_workers(fleet, client, link):
    """1,000 servers on one worker, and 1,000 workers: reported, logging and stopped"""
    await start_registry(fleet, link)

    # So many processes wouldn't fit on one machine, so this sends what they would.
    async def report(leases, server):
        tool = Tool(f"mcp__{server}__echo", server, "stdio", "read", "guess", False, {"name": "echo"})
        tools = reports.ToolList.of([tool])
        replica = Replica(server, leases.inbox, ServerState.CONNECTED, digest=tools.digest, instructions="i" * 2000)
        await reports.announce(link, leases.home.id, replica, tools, is_state_change=True, new_reconnects=1)

    async def start_worker(_):
        async with aclosing(Leases(link, life=600)) as leases:
            await leases.home.renew()
        await report(leases, "server0")
        return leases

    workers = await for_each(range(WORKERS), start_worker)
    servers = [f"server{n}" for n in range(SERVERS)]
    await for_each(servers, partial(report, workers[0]))
    await reaches(partial(count, client.tools), SERVERS)
    await for_each(servers[:100], lambda name: logs.write(link, name, "worker", "\n".join(["x" * 2000] * 200)))
    await for_each(servers, lambda name: logs.write(link, name, "worker", "\n".join(["x"] * 200)))
    await changes.watch(link, [(name, "file:///a") for name in servers], 60_000)
    await read_status(link)
    await for_each(workers, Leases.resign)
    await reaches(lambda: count(partial(workers_in_status, link)), 0)


async def workers_in_status(link):
    return (await read_status(link)).workers


async def most_mcp_clients(fleet, client, link):
    """20,000 MCP client sessions of one agent, 10,000 watched URIs of 2 kB, and results with 10,000 links"""
    await start_registry(fleet, link)
    sessions, uris = McpSessions(link), [f"file:///{n:02040}" for n in range(URIS)]
    opener = SimpleNamespace(agent="agent", user=None, server=None)
    await for_each(range(2 * SESSIONS), lambda _: sessions.open(opener, {"sampling": "s" * 2000}, None))
    await changes.watch(link, [("server", uri) for uri in uris], 60_000)
    await reaches(lambda: count(partial(changes.read_watched, link, "server")), URIS)
    await for_each(range(8), lambda agent: linked_resources.note(link, "server", str(agent), uris))
    await linked_resources.note(link, "server", "last", uris)
    await reaches(partial(linked_resources.find_server, link, ["server"], "last", uris[-1], only_own=True), "server")


SCENARIOS = longest_tool_list, largest_skills, most_skills, largest_policy, most_servers_and_workers, most_mcp_clients


async def measure(folder, scenario):
    with durable_fleet(folder) as fleet:
        async with fleet.async_client() as client, aclosing(Link(Address.parse(fleet.url, fleet.namespace))) as link:
            longest_command_ms(fleet)
            await scenario(fleet, client, link)
            await reaches(partial(link.command, "ZCOUNT", link.keys.unmeasured, 0, 0), 0)
            ms, command = longest_command_ms(fleet)
    return f"ms, in {command}, for {scenario.__doc__}", ms, "<=", 50


async def run(folder):
    return [await measure(folder, scenario) for scenario in SCENARIOS]
