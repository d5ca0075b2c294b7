"""How often search has the right tool among its first five, and how long a query over 10,000 tools takes.

`python -m benchmarks search=FILE` adds a labelled set to this folder's model-labelled one. FILE is JSON, with `tools`,
each with a `name`, a `description` and perhaps a `server` and `params`, and `queries`: for each set, pairs of a query
and its needs. A need is a list of places in `tools`, any of which meets it. The figures in the docs are for ToolE, from
the MetaTool benchmark by Yue Huang and others (https://github.com/HowieHwong/MetaTool, MIT).
"""

import itertools
import json
import statistics
import time
from collections import defaultdict
from pathlib import Path

import yaml

from benchmarks.contenders import durable_fleet
from benchmarks.measuring import cpu_seconds, p99_ms, resident_mb
from tests.support.harness import puppet
from tests.support.programs import PATH_WITH_NODE
from tests.support.searching import MODEL, wait_for_vectors
from toolq_core.names import public_name

SERVERS, TOOLS_EACH = 50, 200
TIMED_QUERIES = 300
OWN = yaml.safe_load(Path(__file__).with_name("search_queries.yaml").read_text())


def real_servers(folder):
    def node(command, *args):
        return {"command": command, "args": args, "env": {"PATH": PATH_WITH_NODE}}

    return {
        "time": {"command": "mcp-server-time"},
        "git": {"command": "mcp-server-git"},
        "everything": node("mcp-server-everything", "stdio") | {"questions": False},
        "files": node("mcp-server-filesystem", str(folder)),
        "memory": node("mcp-server-memory"),
        "thinking": node("mcp-server-sequential-thinking"),
        "browser": node("playwright-mcp", "--headless", "--isolated"),
    }


def serving(folder, name, definitions):
    (path := folder / f"{name}.tools.json").write_text(json.dumps(definitions))
    return puppet(script={"toolsIn": str(path), "withoutOwnTools": True})


def own_set(folder):
    office = [{"name": name, "description": description} for name, description in OWN["tools"].items()]
    queries = {
        kind: [(query, [{f"mcp__{name}" for name in names}]) for query, names in labelled.items()]
        for kind, labelled in OWN["queries"].items()
    }
    return real_servers(folder) | {"office": serving(folder, "office", office)}, queries


def given_set(folder, path):
    labelled, by_server, names = json.loads(path.read_text()), defaultdict(list), []
    print(f"{path.name} is from {labelled.get('source', 'an unnamed source')} ({labelled.get('licence', '')}).\n")
    for tool in labelled["tools"]:
        server, params = tool.get("server") or "set", tool.get("params") or {}
        schema = {"type": "object", "properties": {name: {"description": str(text)} for name, text in params.items()}}
        by_server[server].append({"name": tool["name"], "description": tool["description"], "inputSchema": schema})
        names.append(public_name(server, tool["name"]))
    queries = {
        kind: [(query, [{names[place] for place in need} for need in needs]) for query, needs in pairs]
        for kind, pairs in labelled["queries"].items()
    }
    return {server: serving(folder, str(place), by_server[server]) for place, server in enumerate(by_server)}, queries


def recall(search, queries):
    """The share of a query's needs that its first five results meet, on average."""

    def met(query, needs):
        found = {tool.name for tool in search(query, 5)}
        return statistics.mean(bool(need & found) for need in needs)

    return statistics.mean(met(*each) for each in queries)


def measure_recall(folder, title, servers, queries, targets=(("", 0), ("", 0))):
    """Yields the figures, and returns the tools' definitions."""
    with durable_fleet(folder) as fleet:
        wait_for_vectors(fleet.start(servers, search={"model": MODEL}))
        catalog = fleet.client.tools()
        ways = {"by words": catalog.search, "with the model": fleet.client.search}
        for (way, search), target in zip(ways.items(), targets, strict=True):
            for kind, labelled in queries.items():
                label = f"recall@5 {way}: {title}, {kind} ({len(labelled)} queries, {len(catalog)} tools)"
                yield label, recall(search, labelled), *target
            noise = statistics.mean(len(search(query)) for query in OWN["nonsense"])
            yield f"tools found for a nonsense query {way}", noise, "", 0
        return [tool.definition for tool in catalog]


def measure_time(folder, definitions, queries):
    """Every server lists the same tools, whose texts are embedded once. A query costs as much as if they differed."""
    repeated = zip(range(TOOLS_EACH), itertools.cycle(definitions))
    entry = serving(folder, "many", [tool | {"name": f"{tool['name']}_{number}"} for number, tool in repeated])
    queries = list(itertools.islice(itertools.cycle(queries[:: len(queries) // TIMED_QUERIES or 1]), TIMED_QUERIES))
    with durable_fleet(folder) as fleet:
        wait_for_vectors(fleet.start({f"s{number}": entry for number in range(SERVERS)}, search={"model": MODEL}))
        pids = fleet.registry.pid, fleet.redis.process.pid
        for way, search in {"by words": fleet.client.tools().search, "with the model": fleet.client.search}.items():
            search("builds the index")
            seconds, cpu = [], time.process_time() + sum(map(cpu_seconds, pids))
            for query in queries:
                started = time.perf_counter()
                search(query)
                seconds.append(time.perf_counter() - started)
            cpu = time.process_time() + sum(map(cpu_seconds, pids)) - cpu
            yield f"ms for a query over 10,000 tools {way}, the median", 1000 * statistics.median(seconds), "<=", 20
            yield "and its p99", p99_ms(seconds), "", 0
            yield "and its ms of CPU in the client, Redis and the registry", 1000 * cpu / len(queries), "<=", 20
        yield "MB that the registry takes, with the model", resident_mb(fleet.registry.pid), "", 0


def measure(folder, path):
    own, given, many = (folder / name for name in ("own", "given", "many"))
    for each in (own, given, many):
        each.mkdir()
    servers, queries = own_set(own)
    definitions = yield from measure_recall(own, "model-labelled", servers, queries)
    if path:
        servers, queries = given_set(given, path)
        definitions += yield from measure_recall(given, path.stem, servers, queries, ((">=", 0.68), (">=", 0.8)))
    yield from measure_time(many, definitions, [query for labelled in queries.values() for query, _ in labelled])


async def run(folder, path=None):
    return list(measure(folder, path and Path(path)))
