"""From what servers list to what clients see."""

import socket

import pytest

import toolq
from tests.support.harness import puppet
from tests.support.waiting import until

ANY = {"type": "object"}
ODD_NAMES = ["_x", "123_tool", "a/b", "n" * 100, "搜索"]
ODD_SCHEMAS = {
    "boolean": {"type": "object", "properties": {"x": True}},
    "recursive": {"type": "object", "properties": {"child": {"$ref": "#"}, "n": {"type": "integer"}}},
    "circular": {"type": "object", "$ref": "#"},
    "uncompilable": {"type": "object", "properties": {"x": {"type": "strnig", "pattern": "("}}},
}
RISKS = [
    ({"name": "delete_all", "annotations": {"readOnlyHint": True}}, "read", "annotations"),
    ({"name": "tidy", "annotations": {"readOnlyHint": False}}, "write", "annotations"),
    ({"name": "runTests", "annotations": {"readOnlyHint": False}}, "execute", "annotations"),
    ({"name": "purge", "description": "Delete a row"}, "write", "guess"),
    ({"name": "page", "description": "Fetch a page"}, "network", "guess"),
    ({"name": "rerun_updater", "description": "Shows running totals"}, "read", "guess"),
    ({"name": "overridden", "annotations": {"readOnlyHint": True}}, "execute", "config"),
]


@pytest.fixture(scope="module")
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


@pytest.fixture(scope="module")
def servers(listener):
    tools = [{"name": name, "inputSchema": ANY} for name in ODD_NAMES]
    tools += [{"name": name, "inputSchema": schema} for name, schema in ODD_SCHEMAS.items()]
    tools += [definition | {"inputSchema": ANY} for definition, _, _ in RISKS]
    tools += [
        {
            "name": "remote_ref",
            "inputSchema": {"type": "object", "$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/s"},
        },
        {"name": "shaped", "inputSchema": ANY, "outputSchema": {"type": "object", "required": ["absent"]}},
        {"name": "task_only", "inputSchema": ANY, "execution": {"taskSupport": "required"}},
        {"name": "unusable", "inputSchema": "a string"},
        {"description": "no name"},
    ]
    return {
        "p": puppet(
            script={"tools": tools, "paged": True}, tools={"overridden": {"risk": "execute", "repeatable": False}}
        ),
        "wary": puppet(trustHints=False, tools={"wait": {"repeatable": True}}, excludeTools=["crash"]),
        "few": puppet(includeTools=["echo"]),
        "2025-06-18": puppet(script={"revision": "2025-06-18"}),
        "2025-11-25": puppet(),
        "2026-07-28": puppet(script={"revision": "2026-07-28"}),
        "ignores": puppet(script={"onDiscover": "ignore"}),
        "exits": puppet(script={"onDiscover": "exit"}, reconnect={"enabled": False}),
    }


def tools_of(fleet, server):
    return {tool.remote_name: tool for tool in fleet.client.tools() if tool.server == server}


@pytest.mark.parametrize("revision", ["2025-06-18", "2025-11-25", "2026-07-28"])
def test_each_revision_is_spoken(running, revision):
    running.client.call(f"mcp__{revision}__echo", {"tag": revision})
    [request] = [each for each in running.journal("tools/call") if each["params"]["arguments"].get("tag") == revision]
    stamped = request["params"]["_meta"].get("io.modelcontextprotocol/protocolVersion")
    assert stamped == (revision if revision.startswith("2026") else None)
    assert running.server(revision)["replicas"][0]["protocol"] == revision


@pytest.mark.parametrize("server", ["ignores", "exits"])
def test_a_server_that_cant_bear_discover_is_greeted_the_old_way(running, server):
    assert running.client.call(f"mcp__{server}__echo").text == "{}"
    assert running.server(server)["lastError"] is None


@pytest.mark.parametrize("name", ODD_NAMES)
def test_a_tool_with_an_odd_name_is_called_by_its_own(running, name):
    assert running.client.call(tools_of(running, "p")[name].name).structured["name"] == name


@pytest.mark.parametrize("name", ODD_SCHEMAS)
def test_an_odd_schema_is_published_unchanged_and_usable(running, name):
    tool = tools_of(running, "p")[name]
    assert tool.input_schema == ODD_SCHEMAS[name]
    assert not running.client.call(tool.name, {"x": 1, "child": {"n": 10**30}}).is_error


def test_a_recursive_schema_is_checked_all_the_way_down(running):
    with pytest.raises(toolq.InvalidArguments, match=r"`child\.child\.n`"):
        running.client.call("mcp__p__recursive", {"child": {"child": {"n": "one"}}})


def test_a_reference_is_never_fetched(running, listener):
    assert not running.client.call("mcp__p__remote_ref").is_error
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_an_output_schema_is_forwarded_and_not_enforced(running):
    assert tools_of(running, "p")["shaped"].definition["outputSchema"]["required"] == ["absent"]
    assert running.client.call("mcp__p__shaped").structured["name"] == "shaped"


def test_a_server_that_declares_no_tasks_is_asked_for_none(running):
    running.client.call("mcp__p__task_only")
    [request] = [each for each in running.journal("tools/call") if each["params"]["name"] == "task_only"]
    assert "task" not in request["params"]


def test_unusable_tools_are_left_out_and_reported(running):
    assert "unusable" not in tools_of(running, "p")
    first, second = (warning for warning in running.server("p")["warnings"] if "runs unchecked" not in warning)
    assert "'unusable' is left out" in first
    assert "no name" in second


def test_filters_apply(running):
    assert list(tools_of(running, "few")) == ["echo"]
    assert "crash" not in tools_of(running, "wary")


@pytest.mark.parametrize(("definition", "risk", "source"), RISKS)
def test_risk_says_what_decided_it(running, definition, risk, source):
    tool = tools_of(running, "p")[definition["name"]]
    assert (tool.risk, tool.risk_source) == (risk, source)


def test_only_the_config_and_trusted_hints_make_a_tool_repeatable(running):
    def repeatable(server):
        return {name for name, tool in tools_of(running, server).items() if tool.repeatable}

    assert repeatable("p") == {"wait_safely", "crash_safely", "delete_all"}
    assert repeatable("wary") == {"wait"}


@pytest.mark.parametrize("server", ["2025-11-25", "2026-07-28"])
def test_a_change_of_tools_reaches_watchers_whole(running, server):
    catalogs = running.client.watch()
    before = next(catalogs)
    added = [{"name": f"new{n}", "inputSchema": ANY} for n in range(100)]
    running.client.call(f"mcp__{server}__act", {"tools": added, "announce": 1})
    after = next(catalogs)
    assert (after.generation, len(after)) == (before.generation + 1, len(before) + 100)
    assert running.client.call(f"mcp__{server}__new99").structured["name"] == "new99"


def test_a_burst_of_notifications_costs_one_more_sync_and_no_generation(fleet):
    fleet.start({"p": puppet()})
    generation = fleet.client.tools().generation
    fleet.client.call("mcp__p__act", {"announce": 50, "script": {"listSeconds": 0.3}})
    until(lambda: len(fleet.journal("tools/list")) >= 2)
    for _ in range(3):
        fleet.client.call("mcp__p__act", {"sleep": 0.3})
    assert len(fleet.journal("tools/list")) <= 3
    assert fleet.client.tools().generation == generation


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("orders", "complaint"),
    [
        ({"tools": [{"name": "echo", "inputSchema": ANY}]}, "'echo' twice"),
        ({"script": {"endlessList": True}}, "same `nextCursor`"),
        ({"tools": [{"name": f"t{n}"} for n in range(20)]}, "over 20 tools"),
    ],
)
def test_a_failed_fetch_keeps_the_last_good_list(fleet, orders, complaint):
    before = fleet.start({"p": puppet()}, limits={"tools": 20}).client.tools()
    fleet.client.call("mcp__p__act", orders | {"announce": 1})
    assert complaint in until(lambda: fleet.server("p")["warnings"])[0]
    assert fleet.client.tools() is before
    assert not fleet.client.call("mcp__p__echo").is_error


def test_in_a_collision_the_later_server_publishes_nothing(fleet):
    first = {"a__b": puppet(script={"tools": [{"name": "c", "inputSchema": ANY}]})}
    fleet.start(first).configure(first | {"a": puppet(script={"tools": [{"name": "b__c", "inputSchema": ANY}]})})
    until(lambda: "same public name" in fleet.client.tools().unavailable.get("a", ""))
    assert {tool.server for tool in fleet.client.tools()} == {"a__b"}
    assert fleet.client.call("mcp__a__b__c").structured["name"] == "c"
