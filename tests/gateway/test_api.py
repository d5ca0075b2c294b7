"""The /v1 routes, as curl would use them. `DescribedApi` also checks each exchange against the OpenAPI description."""

import json
import subprocess
import uuid

import httpx2
import pytest
from openapi_spec_validator import validate

import toolq
from tests.support.harness import ROOT, Fleet, puppet
from tests.support.mcp_over_http import MODERN
from tests.support.openapi import DescribedApi, items_of
from tests.support.skill_files import write
from tests.support.waiting import PATIENCE, until

AGENTS = {
    "ann": {"allow": ["*"], "deny": ["mcp__p__crash_safely"]},
    "bob": {"allow": ["mcp__p__echo"]},
    "slow": {"allow": ["*"], "rate": "1/h"},
    "careful": {"allow": ["*"], "requireApproval": ["*"]},
}
ECHO = {"tool": "mcp__p__echo"}
ASKING = {"question": {"method": "roots/list"}}


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    folder = tmp_path_factory.mktemp("fleet")
    write(folder / "skills", "notes", "Write notes.", files={"style.md": "Be brief."})
    agents = {name: own | {"token": f"token-of-{name}"} for name, own in AGENTS.items()}
    with Fleet(folder, redis_server) as fleet:
        servers = {"p": puppet(script={"library": "p"}), "new": puppet(script={"revision": MODERN})}
        fleet.env["PYTHONPATH"] = str(ROOT)
        hooks = [{"use": "tests.support.servers.extensions:hooks", "config": {"name": "h"}}]
        fleet.start(servers, agents=agents, plugins=hooks, skills=[{"path": "skills"}])
        until(lambda: "skill" in fleet.client_of("ann").tools())
        fleet.gateway = fleet.start_gateway()
        yield fleet
        fleet.check_logs()


@pytest.fixture
def api_of(running):
    opened = []
    yield lambda agent: opened.append(DescribedApi(running.gateway.url, agent and f"token-of-{agent}")) or opened[-1]
    for api in opened:
        api.close()


@pytest.fixture
def api(api_of):
    return api_of("ann")


def make(api, wait=PATIENCE, **call):
    return api.post("calls", params={"wait": wait}, json=ECHO | call)


def code_of(response):
    return response.status_code, response.json()["error"]["code"]


def test_the_description_is_valid_openapi_and_needs_no_token(api_of):
    validate(api_of(None).description)


@pytest.mark.cluster_too
def test_every_route_answers_as_it_is_described(running, api):
    asking = make(api, tool="mcp__new__act", arguments=ASKING, answers=["roots"]).json()
    [name], path = asking["questions"], f"calls/{asking['id']}"
    assert api.get(f"{path}/arguments").json() == {"arguments": ASKING}
    assert api.post(f"{path}/answers", json={"answers": {name: {"roots": []}}}).json() == {"applied": True}
    assert api.get(path, params={"wait": PATIENCE}).json()["result"]["content"][0]["text"] == '{"roots": []}'
    assert "result" not in api.get(f"{path}/info").json() | api.get(f"{path}/late-result").json()
    assert items_of(api.get(f"{path}/events"))[-1]["type"] == "tool_result"
    waiting = make(api, 0, tool="mcp__p__wait", arguments={"tag": "described"}).json()["id"]
    assert api.post(f"calls/{waiting}/cancel").json()["state"] == "cancelled"
    assert api.post(f"calls/{waiting}/retry").json()["info"]["retryOf"] == waiting
    assert [each["id"] for each in api.get("calls", params={"state": "cancelled"}).json()["calls"]] == [waiting]
    assert items_of(api.post("batch", json={"wait": [waiting]}))[0]["error"]["code"] == "cancelled"
    assert api.post("dry-runs", json={"tool": "mcp__p__echo"}).json()["outcome"] == "run"
    assert api.delete("sessions/unused").json() == {"applied": False}
    assert "mcp__p__echo" in [tool["name"] for tool in api.get("tools").json()["tools"]]
    assert [skill["name"] for skill in api.get("skills").json()["skills"]] == ["notes"]
    assert api.get("search/tools", params={"query": "echo"}).json()["tools"][0]["name"].endswith("__echo")
    assert api.get("search/skills", params={"query": "note"}).json()["skills"][0]["name"] == "notes"
    assert api.get("skills/notes", params={"files": True}).json()["body"] == "Write notes."
    assert api.get("skills/notes/file", params={"path": "style.md"}).text == "Be brief."
    assert [len(api.get(each).json()["items"]) for each in ("resources", "resource-templates", "prompts")] == [1] * 3
    assert "contents" in api.post("resources/read", json={"params": {"uri": "p://notes"}}).json()
    assert "messages" in api.post("prompts/get", json={"params": {"name": "greet.me"}, "server": "p"}).json()
    typed = {"ref": {"type": "ref/resource", "uri": "p://pages/{number}"}, "argument": {"name": "n", "value": ""}}
    assert "completion" in api.post("completions", json={"params": typed}).json()
    # The stream of events has no end, so it can't be read whole. A call's stream has the same schema.
    # The routes of accounts need other servers, and test_connect_links.py checks them in the same way.
    # So does test_approvals.py for those of approvers.
    assert {api.operations[name][1] for name in api.operations.keys() - api.succeeded} == {
        "/v1/events",
        *("/v1/accounts", "/v1/accounts/{server}", "/v1/accounts/{server}/link"),
        *("/v1/approvals", "/v1/approvals/{id}", "/v1/approvals/{id}/approve", "/v1/approvals/{id}/deny"),
    }


def test_curl_needs_only_the_token(running):
    call = json.dumps(ECHO | {"arguments": {"from": "curl"}})
    url, token = f"{running.gateway.url}/v1/calls?wait={PATIENCE}", "Authorization: Bearer token-of-bob"
    answer = json.loads(subprocess.check_output(["curl", "-sS", "--noproxy", "*", url, "-H", token, "-d", call]))
    assert (answer["state"], answer["result"]["content"][0]["text"]) == ("completed", '{"from": "curl"}')


def test_a_call_that_outlasts_the_wait_comes_back_open(running, api):
    call = make(api, 0.05, tool="mcp__p__wait", arguments={"tag": "outlasts"}).json()
    assert (call["state"] in ("queued", "running"), call.keys() & {"result", "error"}) == (True, set())
    running.release("outlasts")
    assert api.get(f"calls/{call['id']}", params={"wait": PATIENCE}).json()["state"] == "completed"


def test_a_call_that_was_accepted_and_failed_is_no_refusal(api):
    response = make(api, tool="mcp__p__wait", arguments={"tag": "too slow"}, timeout=0.05)
    assert (code_of(response), response.json()["error"]["mayHaveRun"]) == ((200, "timeout"), True)


def test_the_skill_tool_answers_with_no_call(api):
    answer = make(api, 0, tool="skill", arguments={"name": "notes"}).json()
    assert (answer["id"], answer["result"]["content"][0]["text"][:12]) == (None, "Write notes.")


@pytest.mark.parametrize(
    ("call", "status", "code"),
    [
        ({"tool": "mcp__p__ecko"}, 404, "unknown_tool"),
        ({"tool": "mcp__p__crash_safely"}, 403, "denied"),
        ({"idempotency_key": "misspelt"}, 400, "invalid_arguments"),
        ({"priority": 10}, 400, "invalid_arguments"),
        ({"key": ""}, 400, "invalid_arguments"),
        ({"requestId": "1"}, 400, "invalid_arguments"),
        ({"tool": "mcp__p__typed", "arguments": [1]}, 400, "invalid_arguments"),
        ({"arguments": {"text": "x" * 9 * 2**20}}, 413, "too_large"),
    ],
)
def test_a_refusal_has_the_clients_code(api, call, status, code):
    assert code_of(make(api, **call)) == (status, code)


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b"\xff", b'{"tool": "a", "arguments": ' + b"[" * 60_000])
def test_a_body_that_cant_be_read_is_refused(api, body):
    assert code_of(api.post("calls", content=body)) in ((400, "invalid_arguments"), (413, "too_large"))


@pytest.mark.parametrize("params", [{"wait": "soon"}, {"wait": -1}, {"wait": "nan"}, {"wait": 301}, {"wiat": 1}])
def test_a_bad_parameter_is_refused_before_the_call_is_made(running, api, params):
    assert code_of(api.post("calls", params=params, json=ECHO | {"arguments": {"tag": "unmade"}}))[0] == 400
    assert not running.runs("unmade")


@pytest.mark.parametrize(("method", "path", "status"), [("GET", "/v1/nothing", 404), ("PUT", "/v1/calls", 405)])
def test_a_wrong_route_is_refused_in_the_same_form(running, method, path, status):
    response = httpx2.request(method, running.gateway.url + path, headers={"authorization": "Bearer token-of-ann"})
    assert code_of(response) == (status, "invalid_arguments")


def test_a_limit_says_when_to_try_again(api_of):
    make(api := api_of("slow"))
    assert (code_of(response := make(api)), int(response.headers["retry-after"]) > 3000) == (
        (429, "rate_limited"),
        True,
    )


@pytest.mark.parametrize("agent", [None, "nobody"])
def test_a_request_without_a_valid_token_is_refused(api_of, agent):
    response = api_of(agent).get("tools")
    assert (code_of(response), response.headers["www-authenticate"][:6]) == ((401, "denied"), "Bearer")


def test_a_page_cant_post_a_form(api):
    assert api.post("calls", content=json.dumps(ECHO), headers={"origin": "http://localhost:3000"}).status_code == 415


def test_the_key_may_be_a_header(running, api):
    ids = {make(api, key="k", arguments={"tag": "header"}).json()["id"]}
    call = ECHO | {"arguments": {"tag": "header"}}
    ids.add(api.post("calls", json=call, headers={"idempotency-key": "k"}).json()["id"])
    assert (len(ids), running.runs("header")) == (1, 1)


@pytest.mark.cluster_too
def test_a_request_that_is_sent_twice_makes_one_call(running, api):
    call = {"requestId": str(uuid.uuid4()), "arguments": {"tag": "twice"}}
    assert make(api, **call).json()["id"] == make(api, **call).json()["id"]
    assert running.runs("twice") == 1


@pytest.mark.cluster_too
@pytest.mark.parametrize(("agent", "arguments"), [("ann", {"n": 2}), ("bob", {"n": 1})])
def test_a_request_id_gives_no_other_calls_result(api_of, agent, arguments):
    request_id = str(uuid.uuid4())
    make(api_of("ann"), requestId=request_id, arguments={"n": 1})
    assert code_of(make(api_of(agent), requestId=request_id, arguments=arguments)) == (409, "key_conflict")


def test_a_refused_request_doesnt_get_the_result_of_another_with_its_id(api):
    request_id = str(uuid.uuid4())
    make(api, requestId=request_id, arguments={"n": 1})
    assert code_of(make(api, requestId=request_id, arguments={"n": 2}, key="")) == (400, "invalid_arguments")


def test_an_agent_doesnt_see_what_hooks_made_of_its_arguments(running, api_of):
    api, given = api_of("careful"), {"hook": "rewrite", "to": 7}
    call = running.client.get(make(api, 0, arguments=given).json()["id"])
    until(lambda: call.state() == "held")
    assert (call.arguments()["count"], api.get(f"calls/{call.id}/arguments").json()) == (7, {"arguments": given})


def test_a_batch_may_name_one_call_as_often_as_it_likes(running, api):
    call_id = make(api, 0, tool="mcp__p__wait", arguments={"tag": "often"}).json()["id"]
    assert items_of(api.post("batch", json={"wait": [call_id] * 100_000}, params={"wait": 0.01})) == []


@pytest.mark.cluster_too
def test_another_agents_call_looks_like_none(running, api_of):
    ann, bob = api_of("ann"), api_of("bob")
    call = make(ann, tool="mcp__new__act", arguments=ASKING, answers=["roots"]).json()
    body = {"answers": {name: {"roots": []} for name in call["questions"]}}
    routes = [(method, path) for method, path in bob.operations.values() if "{id}" in path]
    bodies = {"answers": body, "approve": {}, "deny": {}}
    for method, path in routes:
        answers = [
            bob.request(method, path.removeprefix("/v1/").format(id=each), json=bodies.get(path.rpartition("/")[2]))
            for each in (call["id"], "x" * 36)
        ]
        refusal = (403, "denied") if "approvals" in path else (404, "unknown_call")  # bob is no approver
        assert [code_of(answer) for answer in answers] == [refusal] * 2
        assert answers[0].text.replace(call["id"], "x" * 36) == answers[1].text
    [line] = items_of(bob.post("batch", params={"wait": 1}, json={"wait": [call["id"]], "cancel": [call["id"]]}))
    assert (len(routes), line["error"]["code"]) == (11, "unknown_call")
    assert call["id"] not in bob.get("calls").text
    assert ann.get(f"calls/{call['id']}").json()["state"] == "input_required"


def test_another_agent_cant_join_a_wait_that_is_in_place(running, api_of):
    call_id = make(api_of("ann"), 0, tool="mcp__p__wait", arguments={"tag": "joined"}).json()["id"]
    assert code_of(api_of("bob").get(f"calls/{call_id}", params={"wait": PATIENCE})) == (404, "unknown_call")


def test_an_agent_lists_only_its_tools(api_of):
    assert [tool["name"] for tool in api_of("bob").get("tools").json()["tools"]] == ["mcp__p__echo", "skill"]


def test_the_catalog_isnt_sent_again_while_its_etag_holds(api_of):
    ann = api_of("ann")
    known = {"if-none-match": ann.get("tools").headers["etag"]}
    assert ann.get("tools", params={"wait": 0.05}, headers=known).status_code == 304
    assert api_of("bob").get("tools", headers=known).status_code == 200


def test_the_catalog_comes_with_a_vendors_schemas(api_of):
    echo = api_of("bob").get("tools", params={"schemas": "openai"}).json()["tools"][0]
    assert (echo["inputSchema"]["properties"], echo["definition"]["inputSchema"]) == ({}, {"type": "object"})


def test_a_bad_entry_of_a_batch_costs_no_other(api):
    batch = {"call": [ECHO | {"priority": "high"}, {"tool": "absent"}, ECHO], "submit": [ECHO], "wait": ["absent"]}
    lines = items_of(httpx2.Client.request(api, "POST", "batch", params={"wait": PATIENCE}, json=batch))
    last = {line["entry"]: line.get("error", {}).get("code", line["type"]) for line in lines}
    assert last == {0: "invalid_arguments", 1: "unknown_tool", 2: "result", 3: "accepted", 4: "unknown_call"}


def test_a_batch_of_results_larger_than_its_buffer_arrives_whole(api):
    calls = [ECHO | {"arguments": {"text": str(n) * 500_000}} for n in range(10)]
    lines = items_of(api.post("batch", params={"wait": PATIENCE}, json={"call": calls}))
    results = {line["entry"]: line["result"]["structuredContent"]["arguments"] for line in lines if "result" in line}
    assert results == {n: call["arguments"] for n, call in enumerate(calls)}


def test_an_agent_cant_approve_its_own_call(running):
    with running.new_client() as operator, toolq.Client(running.gateway.url, token="token-of-careful") as agent:
        call = agent.submit("mcp__p__echo")
        until(lambda: call.state() == "held")
        with pytest.raises(toolq.Denied, match="operator"):
            call.approve()
        assert operator.get(call.id).approve()
        assert call.result().text == "{}"
