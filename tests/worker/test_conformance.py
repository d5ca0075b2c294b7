"""The official suite's scenarios for clients, each played as a user would: with a config, a login and some calls."""

import subprocess
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest

import toolq
from tests.support.conformance import ClientSuite, required_scenarios
from tests.support.servers.oauth_issuer import visit
from tests.support.waiting import PATIENCE, until
from toolq_broker.credentials.stored_login import read_login

COUNTS = {"2025-11-25": 18, "2026-07-28": 32}
REQUIRED = [(revision, name) for revision in COUNTS for name in required_scenarios(revision, "client")]
UNSCORED = ["auth/client-credentials-basic", "auth/client-credentials-jwt", "json-schema-2020-12-preservation"]
PLAYED = REQUIRED + [(revision, name) for revision in COUNTS for name in UNSCORED]
# The suite sees only that the client went no further, as it would if the client had crashed.
REFUSALS = {
    "auth/resource-mismatch": "Protected Resource Metadata is for a different resource",
    "auth/metadata-issuer-mismatch": "has a different issuer",
    "auth/iss-supported-missing": "callback has no iss parameter",
    **dict.fromkeys(["auth/iss-wrong-issuer", "auth/iss-unexpected", "auth/iss-normalized"], "callback's iss is not"),
}


@pytest.fixture(scope="module")
def servers():
    return {}


@pytest.fixture(scope="module")
def suite_of(tmp_path_factory):
    with ExitStack() as stack:
        yield cache(lambda revision: stack.enter_context(ClientSuite(revision, tmp_path_factory.mktemp("suite"))))


class User:
    """Someone who has been given a scenario's server."""

    def __init__(self, fleet, server, scenario):
        self.fleet, self.server, self.client = fleet, server, fleet.client
        self.url, self.context = scenario.url, scenario.context

    @contextmanager
    def configured(self, settings):
        self.fleet.configure({self.server: {"url": self.url} | settings})
        try:
            yield
        finally:  # or the worker would go on dialling a port that the suite gives up
            self.fleet.configure({})
            until(lambda: not self.fleet.server(self.server))

    def tools(self):
        self.fleet.wait_for(self.server)
        return {tool.remote_name: tool for tool in self.client.tools() if tool.server == self.server}

    def call(self, tool, arguments=None):
        return self.client.call(self.tools()[tool].name, arguments).text

    def submit_and_take_questions(self, tool):
        return self.client.submit(self.tools()[tool].name, answers=["elicitation"])

    def accept(self, call, content):
        [question] = call.questions()
        call.answer(question, {"action": "accept", "content": content})
        return call.result().text

    def until_asked_to_log_in(self, why=""):
        def is_asked():
            server = self.fleet.server(self.server)
            return server and server["state"] == "login_required" and why in server["lastError"]

        until(is_asked)

    def try_to_log_in(self):
        """Runs `toolq login`, and plays the browser. Returns the command's exit status, and what it said."""
        with self.fleet.spawn("login", self.server, "--no-browser", stdout=subprocess.PIPE, text=True) as command:
            address = command.stdout.readline().strip()
            while address:
                address = visit(address).headers.get("Location")
            return command.wait(PATIENCE), command.log

    def log_in(self):
        status, said = self.try_to_log_in()
        assert status == 0, said
        return said


def settings_for(scenario, folder):
    """What a user of the scenario's server would write beside its `url`."""
    client = {"clientId": scenario.context.get("client_id"), "clientSecret": scenario.context.get("client_secret")}
    match scenario.name:
        case "http-custom-headers":  # it has its client send null for a boolean, which the tool's schema forbids
            return {"validate": "off"}
        case "auth/basic-cimd":  # the suite expects this very URL, and nobody fetches it
            return {"oauth": {"clientMetadataUrl": "https://conformance-test.local/client-metadata.json"}}
        case "auth/pre-registration":
            return {"oauth": client}
        case "auth/client-credentials-basic":
            return {"oauth": client | {"issuer": issuer_of(scenario.url)}}
        case "auth/client-credentials-jwt":
            (folder / "client.pem").write_text(scenario.context["private_key_pem"])
            key = {"clientId": client["clientId"], "privateKeyFile": "client.pem"}
            return {"oauth": key | {"issuer": issuer_of(scenario.url)}}
    return {}


def issuer_of(url):
    return visit(url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp")).json()["authorization_servers"][0]


def play(name, user):
    match name:
        case "initialize" | "request-metadata":
            assert user.tools() == {}
        case "tools_call":
            assert user.call("add_numbers", {"a": 2, "b": 3}) == "The sum of 2 and 3 is 5"
        case "sse-retry":
            assert user.call("test_reconnection") == "Reconnection test completed successfully"
        case "elicitation-sep1034-client-defaults":
            assert "John Doe" in user.accept(user.submit_and_take_questions("test_client_elicitation_defaults"), {})
        case "sep-2322-client-request-state":
            asking = [user.submit_and_take_questions(tool) for tool in ("test_mrtr_echo_state", "test_mrtr_no_state")]
            assert all(call.questions() for call in asking)
            assert user.call("test_mrtr_unrelated") == "unrelated-ok"
            assert [user.accept(call, {"confirmed": True}) for call in asking] == ["echo-state-ok", "no-state-ok"]
            assert user.call("test_mrtr_no_result_type") == "no-result-type-test-ok"
        case "http-standard-headers":
            assert user.call("test_headers") == "Headers test completed"
            user.client.read_resource(user.client.resources(user.server)[0]["uri"], server=user.server)
            user.client.get_prompt(user.client.prompts(user.server)[0]["name"], server=user.server)
        case "http-custom-headers":
            for call in user.context["toolCalls"]:
                assert user.call(call["name"], call["arguments"]) == "Custom headers test completed"
        case "http-invalid-tool-headers":
            assert list(user.tools()) == ["valid_tool"]
            assert user.call("valid_tool", {"region": "north"}) == "Tool call received"
            warnings = user.fleet.server(user.server)["warnings"]
            assert ["is left out: its `x-mcp-header`" in warning for warning in warnings] == [True] * 11
        case "json-schema-ref-no-deref":
            # A call is what compiles the schema. This server lists its tool, and has no way to call it.
            with pytest.raises(toolq.ServerError, match="Method not found"):
                user.call("lookup_user", {"id": "ann", "profile": {}})
        case "json-schema-2020-12-preservation":
            schema = user.tools()["json_schema_2020_12_tool"].input_schema
            assert user.call("json_schema_echo", {"schema": schema}) == "echoed"
        case "auth/client-credentials-basic" | "auth/client-credentials-jwt":
            assert user.call("test-tool") == "test"
        case _:
            play_login(name, user)


def play_login(name, user):
    user.until_asked_to_log_in()
    if name in REFUSALS:
        status, said = user.try_to_log_in()
        assert (status, REFUSALS[name] in said) == (1, True), said
        assert not user.fleet.on_vault(read_login, user.server, None)
        return
    said = user.log_in()
    match name:
        case "auth/scope-retry-limit":  # no login will ever do, and toolq never starts one by itself
            user.until_asked_to_log_in("has the scope mcp:admin that it asks for")
            assert "hasn't connected: The server needs a login" in said
            return
        case "auth/scope-step-up":
            with pytest.raises(toolq.LoginRequired, match="lacks the scope mcp:write") as refused:
                user.call("test-tool")
            assert not refused.value.may_have_run
            user.log_in()
        case "auth/authorization-server-migration":
            user.until_asked_to_log_in("The last one was lost")
            user.log_in()
    assert user.call("test-tool") == "test"


@pytest.mark.parametrize(("revision", "count"), COUNTS.items())
def test_every_required_scenario_is_played(revision, count):
    assert sum(played == revision for played, _ in REQUIRED) == count


@pytest.mark.parametrize(("revision", "name"), PLAYED)
def test_the_scenario_passes(running, suite_of, revision, name):
    suite = suite_of(revision)
    scenario = suite.scenario(name)
    user = User(running, f"s{PLAYED.index((revision, name))}", scenario)
    with user.configured(settings_for(scenario, running.folder)):
        play(name, user)
    checks = suite.finish(scenario)
    assert [check for check in checks if check["status"] in ("FAILURE", "WARNING")] == []
    assert any(check["status"] == "SUCCESS" for check in checks)
