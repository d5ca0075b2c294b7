"""Gateways among agents, behind a balancer, and without Redis."""

import json
import subprocess

import httpx2
import pytest

import toolq
from tests.gateway.test_gateway import ACCEPTED, QUESTION, said
from tests.support.balancer import balancer
from tests.support.harness import DURABLE, Fleet, puppet
from tests.support.mcp_over_http import TASKS, Wire, read_messages
from tests.support.processes import SCRIPTS, Process
from tests.support.stored import delete_keys, redis_of
from tests.support.waiting import PATIENCE, until

TOOLS = [
    {"name": "createIssue", "description": "Opens a ticket in the tracker"},
    {"name": "list_issues", "description": "Lists tickets"},
    {
        "name": "forecast",
        "description": "The weather",
        "inputSchema": {"properties": {"city": {"description": "A town"}}},
    },
    *({"name": f"filler{number}", "description": "Creates and lists things"} for number in range(1500)),
]
AGENTS = {"brief": {"shortNames": True, "maxOutputBytes": 10}, "seeker": {"discovery": "search"}}


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        agents = {name: {"allow": ["*"], "token": f"token-of-{name}", **own} for name, own in AGENTS.items()}
        fleet.gateway = fleet.start(
            {"p": puppet(script={"tools": TOOLS, "library": "p"})}, agents=agents
        ).start_gateway()
        yield fleet


def as_agent(fleet, name, **options):
    return Wire(f"{fleet.gateway.url}/mcp", headers={"Authorization": f"Bearer token-of-{name}"}, **options)


def test_short_names_and_a_cut(running):
    with as_agent(running, "brief") as wire:
        assert wire.ask("tools/list")["tools"][0]["name"] == "p__echo"
        assert wire.call("p__act", {"size": 25})["content"] == [
            {"type": "text", "text": "x" * 10 + "\n[truncated: 15 more bytes]"}
        ]


def test_a_skill_is_cut_too_and_an_error_isnt(running):
    skills = running.client_of("brief").skills
    skills.publish(toolq.Skill("long", "d", "x" * 100), scope="brief")
    with as_agent(running, "brief") as wire:
        until(lambda: "[truncated" in wire.call("skill", {"name": "long"})["content"][0]["text"])
        assert "It may have run" in wire.call("p__act", {"error": "no"})["content"][0]["text"]


@pytest.mark.exhaustive
def test_a_new_server_changes_all_its_lists_and_a_stdio_client_hears_that_after_redis_lost_its_session(
    tmp_path, redis_kind
):
    def hear(kinds):
        heard = set()
        while not heard >= {f"notifications/{kind}/list_changed" for kind in kinds}:
            heard.add(json.loads(client.stdout.readline()).get("method"))

    hello = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": {"protocolVersion": "2025-11-25"}}
    command, pipes = [SCRIPTS / "toolq", "gateway", "--stdio"], dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with redis_kind(tmp_path) as server, Fleet(tmp_path, server) as fleet:
        fleet.start({"p": puppet()})
        with Process(command, tmp_path / "stdio.log", env=fleet.env, text=True, **pipes) as client:
            print(json.dumps(hello), file=client.stdin, flush=True)
            assert "result" in json.loads(client.stdout.readline())
            assert delete_keys(server, "*:client-session:*")
            redis_of(fleet).client_kill_filter(_type="pubsub")
            hear(["tools", "prompts", "resources"])
            fleet.configure({"p": puppet(), "library": puppet(script={"library": "lib"})})
            hear(["tools", "prompts", "resources"])


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("create an issue", "createIssue"),
        ("listing tickets", "list_issues"),
        ("town", "forecast"),
        ("forec", "forecast"),
    ],
)
def test_one_ranking_everywhere(running, query, best):
    with as_agent(running, "seeker") as wire:
        found = [tool["name"] for tool in said(wire.call("search_tools", {"query": query, "limit": 5}))["tools"]]
    assert found[0] == f"mcp__p__{best}"
    assert found == [tool.name for tool in running.client_of("seeker").tools().search(query, 5)]
    assert found == [tool["name"] for tool in running.json("tools", query)["tools"]][:5]


def test_search_describe_and_call_stand_in_for_thousands_of_tools(running):
    with as_agent(running, "seeker") as wire:
        assert [tool["name"] for tool in wire.ask("tools/list")["tools"]] == [
            "search_tools",
            "describe_tool",
            "call_tool",
        ]
        assert "city" in said(wire.call("describe_tool", {"name": "mcp__p__forecast"}))["inputSchema"]["properties"]
        assert said(wire.call("call_tool", {"name": "mcp__p__forecast", "arguments": {"city": "Oslo"}})) == {
            "city": "Oslo"
        }
        assert "Did you mean mcp__p__forecast" in wire.call("call_tool", {"name": "forecast"})["content"][0]["text"]


def test_an_agent_needs_its_token_and_sees_only_its_own(running):
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        assert httpx2.post(f"{running.gateway.url}/mcp", json={}, headers=headers).status_code == 401
    with pytest.raises(toolq.Denied):
        running.client.call("mcp__p__echo")
    with (
        as_agent(running, "brief", capabilities=TASKS) as mine,
        as_agent(running, "seeker", capabilities=TASKS) as theirs,
    ):
        with theirs.stream("GET", f"{running.gateway.url}/events") as events:
            task_id = mine.call("p__wait", {"tag": "mine"})["taskId"]
            theirs.call("mcp__p__echo")
            assert next(event for event in read_messages(events) if "callId" in event)["agent"] == "seeker"
        assert [theirs.ask(method, taskId=task_id)["code"] for method in ("tasks/get", "tasks/cancel")] == [-32602] * 2
        assert mine.ask("tasks/get", taskId=task_id)["status"] == "working"
    with as_agent(running, "brief", revision="2025-11-25") as wire:
        wire.headers["Authorization"] = "Bearer token-of-seeker"
        assert wire.tell(id=1, method="ping").status_code == 404


def test_resources_are_listed_in_the_callers_name(running):
    with as_agent(running, "brief") as wire:
        assert "p://notes" in [resource["uri"] for resource in wire.ask("resources/list")["resources"]]


def test_a_caller_with_no_token_sees_no_agents_events(fleet):
    agents = {"default": {"allow": ["*"]}, "private": {"allow": ["*"], "token": "token-of-private"}}
    fleet.gateway = fleet.start({"p": puppet()}, agents=agents).start_gateway()
    with as_agent(fleet, "private") as private, Wire(f"{fleet.gateway.url}/mcp") as anyone:
        private.call("mcp__p__echo")
        anyone.call("mcp__p__echo")
        with anyone.stream("GET", f"{fleet.gateway.url}/events?after=0") as events:
            assert next(event for event in read_messages(events) if "callId" in event).get("agent") is None


def test_stdio_takes_its_agents_settings_from_the_fleet(running):
    lines = ["not json", json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/list"})]
    command = [SCRIPTS / "toolq", "gateway", "--stdio", "--agent", "seeker"]
    output = subprocess.check_output(command, input="\n".join(lines), env=running.env, text=True, timeout=PATIENCE)
    error, listed = map(json.loads, output.splitlines())
    assert (error["error"]["code"], len(listed["result"]["tools"])) == (-32700, 3)


@pytest.mark.exhaustive
def test_it_needs_a_free_port_a_known_server_and_beyond_loopback_a_token(running):
    for arguments, complaint in [
        (["--port", running.gateway.port], "Choose another --port"),
        (["--host", "0.0.0.0"], "needs authentication"),
        (["--stdio", "--agent", "brief", "--server", "typo"], "No server is named 'typo'"),
        (["--stdio"], "Give --agent"),
    ]:
        done = running.run("gateway", *arguments)
        assert (done.returncode, complaint in done.stderr) == (2, True)


@pytest.mark.exhaustive
def test_two_behind_nginx_with_one_killed(fleet):
    gateways = [fleet.start({"p": puppet(), "single": puppet(concurrency=1)}).start_gateway(), fleet.start_gateway()]
    with (
        balancer(fleet.folder, *gateways) as url,
        Wire(url, "2025-11-25", {"elicitation": {}}) as session,
        Wire(url, capabilities=TASKS) as modern,
    ):
        # Round robin sends each answer, and each cancellation, to the gateway that doesn't have the stream.
        with session.messages("tools/call", name="mcp__single__act", arguments=QUESTION) as messages:
            session.tell(id=next(messages)["id"], result=ACCEPTED)
            assert said(next(messages)["result"]) == ACCEPTED
        orders = {"progress": 1, "then": "never"}
        with session.messages(
            "tools/call", name="mcp__p__act", arguments=orders, _meta={"progressToken": 1}
        ) as messages:
            next(messages)
            session.tell(method="notifications/cancelled", params={"requestId": 1})
            assert next(messages)["result"]["_meta"]["toolq/error"]["code"] == "cancelled"
        tasks = [modern.call("mcp__p__wait", {"tag": "task"})["taskId"] for _ in gateways]
        gateways[0].kill()
        gateways[0].wait()
        assert [said(session.call("mcp__p__echo", {"n": n}))["n"] for n in range(4)] == list(range(4))
        fleet.release("task")
        until(lambda: all(modern.ask("tasks/get", taskId=task)["status"] == "completed" for task in tasks))
        with session.changes() as changes:
            assert gateways[1].stop() == 0
            assert list(changes) == []


@pytest.mark.exhaustive
def test_without_redis_calls_fail_clearly_and_it_recovers_by_itself(tmp_path, redis_kind):
    with redis_kind(tmp_path, *DURABLE) as server, Fleet(tmp_path, server) as fleet:
        gateway = fleet.start({"p": puppet()}).start_gateway()
        with Wire(f"{gateway.url}/mcp", "2025-11-25") as wire:
            assert wire.get(f"{gateway.url}/readyz").status_code == 200
            server.kill()
            unready = wire.get(f"{gateway.url}/readyz")
            assert (unready.status_code, unready.json()) == (503, {"status": "Redis is unreachable"})
            assert wire.get(f"{gateway.url}/healthz").status_code == 200
            assert wire.call("mcp__p__echo")["_meta"]["toolq/error"]["code"] == "broker_unavailable"
            latecomer = fleet.start_gateway()
            server.start()
            until(lambda: wire.get(f"{latecomer.url}/readyz").status_code == 200)
            until(lambda: wire.get(f"{gateway.url}/readyz").status_code == 200)
            assert said(wire.call("mcp__p__echo")) == {}
        assert "Traceback" not in gateway.log


def test_one_that_started_without_redis_knows_a_users_call_as_soon_as_redis_is_back(tmp_path, redis_kind):
    agents = {"app": {"allow": ["*"], "token": "token-of-app", "actsFor": ["ann"]}}
    with redis_kind(tmp_path, *DURABLE) as redis, Fleet(tmp_path, redis) as fleet:
        call = fleet.start({"p": puppet()}, agents=agents).client_of("app").submit("mcp__p__echo", user="ann")
        call.result()
        redis.kill()
        gateway = fleet.start_gateway()
        with toolq.Client(gateway.url, token="token-of-app", outage_timeout=0) as client:
            with pytest.raises(toolq.BrokerUnavailable):
                client.get(call.id).info()
            redis.start()
            assert client.get(call.id).info().user == "ann"
