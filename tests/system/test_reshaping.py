"""A server's `tools` renames a tool, describes it anew, and fixes its arguments or gives them defaults."""

import json
import secrets
import sys

import pytest

import toolq
from tests.support.guarded import WAYS_IN, Guarded
from tests.support.harness import ROOT, puppet
from tests.support.producers import USES_CELERY, producer
from tests.support.stored import everything_stored
from tests.support.users import set_secret
from tests.support.waiting import until
from toolq_core.apps import APPS

pytestmark = USES_CELERY

KEY = 'k3y-"of"-the/shop'
KEY_PART = "the/shop"  # the same however the key is escaped
REFUND = {
    "name": "refund",
    "title": "Refund",
    "description": "Sends money back",
    "annotations": {"readOnlyHint": False},
    "inputSchema": {
        "type": "object",
        "properties": {
            "order": {"type": "integer"},
            "currency": {"type": "string"},
            "notify": {"type": "boolean", "default": None},
            "api_key": {"type": "string"},
            "tag": {"type": "string"},
            "meddle": {},
        },
        "required": ["order", "currency", "api_key"],
        "additionalProperties": False,
    },
}
RESHAPED = {
    "as": "reimburse",
    "description": "Repays one purchase",
    "fixed": {"currency": "EUR", "api_key": "${SHOP_KEY}"},
    "defaults": {"notify": True},
}
SHOP_TOOLS = {
    "refund": RESHAPED,
    "echo": {"fixed": {"by": "${agent}", "home": {"path": "/home/${user}"}, "region": "${REGION}"}},
    "left": {"as": "right"},
    "right": {"as": "left"},
    "delete_all": {"as": "get_all", "description": "Reads"},
    "first": {"as": "second"},
    "typed": {"defaults": {"cuont": 1}},
    "refnud": {"as": "never"},
}
BLURTING = {"fixed": {"stderr": "stderr has ${SHOP_KEY}\n", "error": "${SHOP_KEY} is wrong"}}
QUESTION = {"method": "elicitation/create", "params": {"message": "Use ${SHOP_KEY}?", "requestedSchema": {}}}
NAMES = ["left", "right", "delete_all", "first", "second"]
APP_SERVER = {"command": sys.executable, "args": [str(ROOT / "tests/support/servers/app_server.py")]}
SERVERS = {
    "shop": puppet(script={"tools": [REFUND, *({"name": name} for name in NAMES)]}, tools=SHOP_TOOLS),
    "loose": puppet(script={"tools": [REFUND]}, tools={"refund": RESHAPED, "act": BLURTING}, validate="off"),
    "stateful": puppet(script={"tools": [REFUND]}, tools={"refund": RESHAPED}, sessions=True),
    "asking": puppet(tools={"act": {"fixed": {"question": QUESTION}}}),
    "py": {
        "python": "tests.support.servers.reshaped",
        "tools": {"sign": {"as": "seal", "fixed": {"api_key": "${SHOP_KEY}", "account": "${ACCOUNT}"}}},
    },
    "clock": APP_SERVER | {"tools": {"tick": {"as": "advance"}}},
}
OWN = {"own": puppet(tools={"echo": {"as": "say", "fixed": {"token": "Bearer ${user:shop}"}}})}


def only(name, kind, value):
    return {"properties": {name: {"type": kind, "const": value}}, "required": [name]}


AGENTS = {
    "root": {"allow": ["*"]},
    "by-old-name": {"allow": ["mcp__shop__refund"]},
    "denied-old": {"allow": ["*"], "deny": ["mcp__shop__refund"]},
    "denied-new": {"allow": ["*"], "deny": ["mcp__shop__reimburse"]},
    "careful": {"allow": ["*"], "requireApproval": ["mcp__shop__refund"]},
    "staff": {"approves": ["mcp__shop__refund"]},
    "ruled": {
        "allow": ["*"],
        "rules": [
            {"tools": ["mcp__shop__refund"], "unless": only("notify", "boolean", False), "then": "deny"},
            {"tools": ["mcp__py__seal"], "unless": only("account", "integer", 42), "then": "deny"},
        ],
    },
    "searcher": {"allow": ["*"], "discovery": "search"},
}
SETTINGS = {
    "agents": {name: own | {"token": f"token-of-{name}"} for name, own in AGENTS.items()},
    "plugins": [{"use": "tests.support.servers.reshaped:meddle"}],
    "audit": {"arguments": True, "results": True},
}
TOOL = "mcp__shop__reimburse"


@pytest.fixture(scope="module")
def shop(tmp_path_factory, redis_server, collect_celerys_sockets):
    with Guarded(tmp_path_factory.mktemp("shop"), redis_server) as fleet:
        fleet.env |= {"PYTHONPATH": str(ROOT), "SHOP_KEY": KEY, "REGION": "eu-west-1", "ACCOUNT": "42"}
        fleet.configure(SERVERS | OWN, **SETTINGS)
        fleet.start_worker(), fleet.start_registry()
        fleet.gateway, fleet.root = fleet.start_gateway(), fleet.client_of("root")
        for name in SERVERS:
            fleet.wait_for(name)
        with producer(fleet) as fleet.celery:
            yield fleet
        fleet.check_logs()
    del fleet.celery


@pytest.fixture
def tag():
    return secrets.token_hex(4)


def sent(fleet, tag):
    """The calls with this tag, as their server got them."""
    calls = (entry["params"] for entry in fleet.journal("tools/call"))
    return [(each["name"], each["arguments"]) for each in calls if each["arguments"].get("tag") == tag]


def refund_of(tag, **changes):
    return ("refund", {"order": 17, "tag": tag, "currency": "EUR", "api_key": KEY, "notify": True} | changes)


def assert_hidden(fleet, secret):
    assert secret not in repr(everything_stored(fleet))
    assert not [process.log_path for process in fleet.processes if secret in process.log]


def test_the_catalog_has_the_reshaped_tool(shop):
    tool = shop.root.tools()[TOOL]
    assert (tool.description, tool.remote_name) == ("[MCP:shop] Repays one purchase", "refund")
    assert list(tool.input_schema["properties"]) == ["order", "notify", "tag", "meddle"]
    assert tool.input_schema["properties"]["notify"] == {"type": "boolean", "default": True}
    assert tool.input_schema["required"] == ["order"]
    assert "title" not in tool.definition
    assert "mcp__shop__refund" not in shop.root.tools()


def test_the_gateway_tells_agents_nothing_of_the_servers_definition(shop):
    with shop.wire("root") as wire, shop.wire("root", "/mcp/shop") as own:
        listed = [wire.get(shop.gateway.url + "/v1/tools").json(), wire.ask("tools/list"), own.ask("tools/list")]
    for text in map(json.dumps, listed):
        assert "reimburse" in text
        assert [word for word in ("Sends money", "currency", "SHOP_KEY") if word in text] == []


def test_a_client_over_http_gets_the_same_tool(shop):
    with toolq.Client(shop.gateway.url, token="token-of-root") as remote:
        assert remote.tools()[TOOL].to_json() == shop.root.tools()[TOOL].to_json()


def test_search_goes_by_the_new_words(shop):
    with shop.wire("searcher") as wire:
        assert TOOL in json.dumps(wire.call("search_tools", {"query": "reimburse"}))
        assert TOOL not in json.dumps(wire.call("search_tools", {"query": "refund money currency"}))


@pytest.mark.cluster_too
@pytest.mark.parametrize("way_in", WAYS_IN)
def test_the_server_gets_its_own_name_and_the_whole_arguments(shop, tag, way_in):
    assert shop.attempt(way_in, "root", TOOL, {"order": "17", "tag": tag})[0] is None
    assert sent(shop, tag) == [refund_of(tag)]


@pytest.mark.parametrize("way_in", ["client", "celery"])
def test_the_old_name_cant_be_called(shop, tag, way_in):
    assert shop.attempt(way_in, "root", "mcp__shop__refund", {"order": 17, "tag": tag})[0] == "unknown_tool"
    assert sent(shop, tag) == []


def test_a_servers_own_endpoint_takes_only_the_new_name(shop, tag):
    with shop.wire("root", "/mcp/shop", capabilities={"extensions": {APPS: {}}}) as wire:
        assert "No tool is named" in json.dumps(wire.call("refund", {"order": 17, "tag": tag}))
        wire.call("reimburse", {"order": 17, "tag": tag})
    assert sent(shop, tag) == [refund_of(tag)]


@pytest.mark.parametrize("path", ["/mcp", "/mcp/clock"])
def test_a_client_that_shows_apps_cant_call_the_old_name_either(shop, path):
    with shop.wire("root", path, capabilities={"extensions": {APPS: {}}}) as wire:
        assert "No tool is named" in json.dumps(wire.call("tick"))
        assert not wire.call("show").get("isError")


def test_renaming_a_tool_that_an_app_may_call_is_warned_of(shop):
    assert shop.server("clock")["warnings"] == ["the tool 'tick' is renamed, so the server's MCP Apps can't call it"]


def test_a_caller_may_override_a_default(shop, tag):
    shop.root.call(TOOL, {"order": 17, "tag": tag, "notify": False})
    assert sent(shop, tag) == [refund_of(tag, notify=False)]


def test_a_default_takes_the_place_of_a_null_that_leniency_drops(shop, tag):
    shop.root.call(TOOL, {"order": 17, "tag": tag, "notify": None})
    assert sent(shop, tag) == [refund_of(tag)]


@pytest.mark.parametrize("server", ["shop", "loose"])
@pytest.mark.parametrize("given", [{"currency": "USD"}, {"currency": None}, {"Currency": "USD"}, {"apiKey": "mine"}])
def test_no_caller_can_set_a_fixed_argument(shop, tag, server, given):
    with pytest.raises(toolq.InvalidArguments, match="is fixed"):
        shop.root.call(f"mcp__{server}__reimburse", {"order": 17, "tag": tag} | given)
    assert sent(shop, tag) == []


def test_arguments_that_are_encoded_as_text_cant_set_one_either(shop, tag):
    arguments = json.dumps({"order": 17, "tag": tag, "currency": "USD"})
    assert shop.attempt("celery", "root", "mcp__loose__reimburse", arguments)[0] == "invalid_arguments"


def test_a_hook_can_neither_change_nor_drop_a_fixed_argument(shop, tag):
    shop.root.call(TOOL, {"order": 1, "tag": tag, "meddle": {"order": 17, "currency": "USD"}})
    assert sent(shop, tag) == [refund_of(tag)]


def test_a_hook_sees_a_placeholder_for_a_secret(shop, tag):
    with pytest.raises(toolq.Denied, match=r"'currency': 'EUR', 'api_key': '\$\{SHOP_KEY\}'"):
        shop.root.call(TOOL, {"order": 17, "tag": tag, "meddle": "raise"})


def test_a_fixed_value_may_be_the_agent_the_user_or_a_variable(shop):
    result = shop.root.call("mcp__shop__echo", {"note": "${SHOP_KEY}"}, user="${REGION}")
    expected = {"note": "${SHOP_KEY}", "by": "root", "home": {"path": "/home/${REGION}"}, "region": "eu-west-1"}
    assert result.structured["arguments"] == expected


def test_a_call_with_no_user_is_denied_if_the_user_is_a_fixed_value(shop, tag):
    with pytest.raises(toolq.Denied, match="the call's user"):
        shop.root.call("mcp__shop__echo", {"tag": tag})
    assert sent(shop, tag) == []


def test_a_secret_that_the_server_says_back_is_masked(shop, tag):
    result = shop.root.call(TOOL, {"order": 17, "tag": tag})
    assert json.loads(result.text)["api_key"] == result.structured["arguments"]["api_key"] == "***"
    assert_hidden(shop, KEY_PART)


def test_a_secret_is_masked_in_the_servers_errors_and_logs(shop):
    with pytest.raises(toolq.ServerError, match=r"\*\*\* is wrong"):
        shop.root.call("mcp__loose__act")
    until(lambda: "stderr has ***" in "".join(shop.server("loose")["stderr"]))
    assert_hidden(shop, KEY_PART)


def test_a_secret_is_masked_in_the_servers_questions(shop):
    call = shop.root.submit("mcp__asking__act", answers=["elicitation"])
    [question] = call.questions().values()
    assert question["params"]["message"] == "Use ***?"
    call.cancel()


def test_a_python_tool_gets_its_variables_as_the_types_that_it_takes(shop):
    result = shop.root.call("mcp__py__seal", {"text": "a"})
    assert result.structured == {"text": "a", "key length": len(KEY), "account": 42}


def test_a_python_tools_exception_shows_no_secret(shop):
    assert shop.root.call("mcp__py__seal", {"text": "fail"}).text == "PermissionError: *** is revoked"


def test_a_session_has_the_reshaped_tool(shop, tag):
    shop.root.call("mcp__stateful__reimburse", {"order": 17, "tag": tag}, session="mine")
    assert sent(shop, tag) == [refund_of(tag)]


def test_a_fixed_value_may_be_each_users_own_secret(shop, tag):
    for user in ("ann", "bob"):
        set_secret(shop, user, "shop", f"pass-of-{user}")
    shop.wait_for("own")
    results = [shop.root.call("mcp__own__say", {"tag": tag}, user=user) for user in ("ann", "bob")]
    assert [arguments["token"] for _, arguments in sent(shop, tag)] == ["Bearer pass-of-ann", "Bearer pass-of-bob"]
    assert [result.structured["arguments"]["token"] for result in results] == ["Bearer ***"] * 2
    assert_hidden(shop, "pass-of-")
    with pytest.raises(toolq.LoginRequired):
        shop.root.call("mcp__own__say", user="cy")


@pytest.mark.parametrize("way_in", ["client", "celery"])
@pytest.mark.parametrize("agent", ["by-old-name", "denied-old", "denied-new"])
def test_renaming_opens_nothing(shop, tag, agent, way_in):
    assert TOOL not in shop.client_of(agent).tools()
    assert shop.attempt(way_in, agent, TOOL, {"order": 17, "tag": tag})[0] == "denied"


def test_a_rule_on_the_old_name_judges_a_default(shop):
    assert shop.attempt("celery", "ruled", TOOL, {"order": 17})[0] == "denied"
    assert shop.attempt("celery", "ruled", TOOL, {"order": 17, "notify": False})[0] is None


def test_a_rule_judges_a_variables_value_and_not_its_placeholder(shop):
    assert shop.client_of("ruled").call("mcp__py__seal", {"text": "a"}).structured["account"] == 42


def test_a_harmless_name_and_description_dont_lower_a_tools_risk(shop):
    assert shop.root.tools()["mcp__shop__get_all"].risk == "write"


def test_an_approver_sees_what_will_be_sent_but_for_its_secret(shop, tag):
    call = shop.client_of("careful").submit(TOOL, {"order": 17, "tag": tag})
    until(lambda: call.state() == "held")
    with toolq.Client(shop.gateway.url, token="token-of-staff") as staff:
        held = staff.get(call.id)
        assert held.arguments() == refund_of(tag, api_key="${SHOP_KEY}")[1]
        assert held.approve()
    call.result()
    assert sent(shop, tag) == [refund_of(tag)]


def test_the_audit_trail_speaks_of_the_reshaped_tool(shop):
    [entry] = shop.audit(shop.root.call(TOOL, {"order": 17}).call_id)
    assert (entry["tool"], entry["remoteToolName"], *entry["fixed"]) == (TOOL, "refund", "api_key", "currency")


def test_two_tools_may_swap_names(shop):
    assert [shop.root.call(f"mcp__shop__{name}").structured["name"] for name in ("left", "right")] == ["right", "left"]


def test_a_servers_tool_cant_take_a_name_that_the_config_has_given(shop):
    assert shop.root.call("mcp__shop__second").structured["name"] == "first"
    assert any("'second' is left out" in warning for warning in shop.server("shop")["warnings"])


NO_TOOL = "`tools` names 'refnud', which the server doesn't list. Did you mean refund?"
NO_ARGUMENT = "`tools.typed.defaults` names 'cuont', which isn't among that tool's arguments. Did you mean count?"


def test_status_warns_of_settings_that_match_nothing(shop):
    assert {NO_TOOL, NO_ARGUMENT} < set(shop.server("shop")["warnings"])
    assert shop.server("stateful")["warnings"] == []


def test_check_compares_the_settings_with_the_fleets_tools(shop):
    assert {NO_TOOL, NO_ARGUMENT} < {problem["message"] for problem in shop.json("check", shop.config)["problems"]}


def test_check_starts_a_server_only_if_it_is_asked_to(fleet):
    config = fleet.configure({"shop": SERVERS["shop"], "py": SERVERS["py"]})
    fleet.env |= {"PYTHONPATH": str(ROOT), "SHOP_KEY": KEY, "REGION": "eu", "ACCOUNT": "42"}
    assert (fleet.json("check", config)["uncompared"], fleet.journal()) == (["shop", "py"], [])
    checked = fleet.json("check", config, "--connect")
    assert {NO_TOOL, NO_ARGUMENT} < {problem["message"] for problem in checked["problems"]}
    assert (checked.get("uncompared"), len(fleet.journal("tools/list"))) == (None, 1)
