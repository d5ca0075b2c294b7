"""Redis, two gateways and four workers, each on a host of its own. test_machines.py runs this in isolation.

This process is the router between them and the agents' host, and the registry runs beside it.
"""

import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx2

import toolq
from tests.chaos import network
from tests.support.harness import Fleet, default_redis_program, puppet
from tests.support.mcp_over_http import Wire
from tests.support.processes import Process
from tests.support.waiting import until

WORKERS = 4
TOKEN = {"Authorization": "Bearer t0ken"}
LISTENER = "import signal, socket; listener = socket.create_server(('', 9000)); signal.pause()"


def accepts(port, address):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


def wall_in(host, folder):
    """Shows that the wall is what keeps a connection out."""
    with Process([*host.enter.split(), sys.executable, "-S", "-c", LISTENER], folder / "listener.log") as listener:
        until(lambda: accepts(9000, host.address))
        host.refuse_inbound()
        assert not accepts(9000, host.address)
        assert listener.poll() is None


def start_redis(stack, host, folder):
    command = [default_redis_program(), "--bind", host.address, "--requirepass", "secret", "--save", ""]
    stack.enter_context(Process([*host.enter.split(), *command], folder / "redis.log", cwd=folder))
    until(lambda: accepts(6379, host.address))
    return f"redis://:secret@{host.address}:6379/0"


def start_fleet(fleet, gateway_hosts, worker_hosts):
    # Only the registry is told of this folder, so a gateway can have the skill only from Redis.
    (skill := fleet.folder / "skills/notes").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: notes\ndescription: How to take notes.\n---\nBe brief.")
    agents = {"agent": {"allow": ["*"], "token": "t0ken"}}
    fleet.start_registry(
        fleet.configure({}, fleet.folder / "registry.json", agents=agents, skills=[{"path": "skills"}])
    )
    tokens = fleet.configure({}, fleet.folder / "gateway.json", agents=agents)
    for host in gateway_hosts:
        fleet.spawn("gateway", tokens, "--host", host.address, prefix=host.enter.split())
    # With one slot and one session each, four of either at once need all four workers.
    fleet.configure({"p": puppet(concurrency=1), "stateful": puppet(sessions={"max": 1})})
    fleet.workers = [fleet.start_worker(prefix=host.enter.split()) for host in worker_hosts]
    fleet.wait_for("p", replicas=WORKERS)
    until(lambda: (server := fleet.server("stateful")) and len(server["replicas"]) == WORKERS)
    until(lambda: all(accepts(8720, host.address) for host in gateway_hosts))
    return [f"http://{host.address}:8720" for host in gateway_hosts]


def text(result):
    assert not result.get("isError"), result
    return result["content"][0]["text"]


def network_of(pid):
    return Path(f"/proc/{pid}/ns/net").readlink()


def check_calls(fleet, wires):
    tags = [f"call{number}" for number in range(WORKERS)]
    with ThreadPoolExecutor(WORKERS) as threads:
        replies = threads.map(lambda wire, tag: wire.call("mcp__p__wait", {"tag": tag}), wires * 2, tags)
        until(lambda: all(map(fleet.runs, tags)))
        for tag in tags:
            fleet.release(tag)
        assert list(map(text, replies)) == [f"released {tag}" for tag in tags]
    hosts = {network_of(entry["pid"]) for entry in fleet.journal("tools/call")}
    assert hosts == {network_of(worker.pid) for worker in fleet.workers}
    assert len(hosts - {network_of("self")}) == WORKERS

    for wire in wires:
        text(wire.call("mcp__p__echo", {"tag": "keyed"}, _meta={"toolq/key": "once"}))
    assert fleet.runs("keyed") == 1


def check_sessions(client, wires):
    def process_of(wire, session):
        return json.loads(text(wire.call("mcp__stateful__act", _meta={"toolq/session": session})))["pid"]

    opened = {name: process_of(wires[0], name) for name in "abcd"}
    assert len(set(map(network_of, opened.values()))) == WORKERS
    for name, pid in opened.items():
        assert process_of(wires[1], name) == pid
        with client.session(name) as session:
            assert json.loads(session.call("mcp__stateful__act").text)["pid"] == pid

    # A 2025 session that one gateway opened goes on at the other.
    with Wire(wires[0].url, "2025-11-25", headers=TOKEN) as older:
        first = json.loads(text(older.call("mcp__stateful__act")))["pid"]
        older.url = wires[1].url
        assert json.loads(text(older.call("mcp__stateful__act")))["pid"] == first
    assert first not in opened.values()


def check_skills(client, wires):
    client.skills.publish(toolq.Skill("pushed", "From an agent's host.", "Read it.", {"refs/a.md": b"A file."}))
    until(lambda: {skill.name for skill in client.skills.list()} == {"notes", "pushed"})
    for wire in wires:
        until(lambda wire=wire: "A file." in str(wire.call("skill", {"name": "pushed", "path": "refs/a.md"})))
        until(lambda wire=wire: "Be brief." in str(wire.call("skill", {"name": "notes"})))


def main(folder):
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "*"
    network.become_router()
    with ExitStack() as stack:
        hosts = [stack.enter_context(network.host(number, folder)) for number in range(3 + WORKERS)]
        for host in hosts:
            host.join_network()
        for host in hosts[3:]:
            wall_in(host, folder)
        fleet = stack.enter_context(Fleet(folder, start_redis(stack, hosts[0], folder)))
        urls = start_fleet(fleet, hosts[1:3], hosts[3:])
        wires = [stack.enter_context(Wire(f"{url}/mcp", headers=TOKEN)) for url in urls]
        for wire in wires:
            until(lambda wire=wire: "mcp__stateful__act" in str(wire.ask("tools/list")))
        check_calls(fleet, wires)
        check_sessions(fleet.client_of("agent"), wires)
        check_skills(fleet.client_of("agent"), wires)
        # Beyond loopback nothing is open, not even without a `metricsToken`.
        assert httpx2.get(f"{urls[0]}/metrics").status_code == 401


if __name__ == "__main__":
    main(Path(sys.argv[1]))
