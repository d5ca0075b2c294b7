"""Whom a request at the gateway is for, and that what is one user's is never another's."""

import json
import subprocess
import uuid
from contextlib import ExitStack
from urllib.parse import quote

import httpx2
import pytest

from tests.gateway.test_agent_defaults import CLAUDE
from tests.gateway.test_gateway import ACCEPTED, QUESTION, said
from tests.gateway.test_resuming import STREAMS, broken, code_of, response_after, text_of, waiting
from tests.support.harness import Fleet, puppet
from tests.support.issuer import running_issuer, token_from
from tests.support.mcp_over_http import MODERN, TASKS, Wire, read_messages, request
from tests.support.openapi import items_of
from tests.support.processes import SCRIPTS, is_alive
from tests.support.stored import on_each
from tests.support.users import own_puppet, set_script
from tests.support.waiting import PATIENCE, until
from toolq_broker.catalog.manifests import read_manifest
from toolq_broker.mcp_clients.sessions import McpSessions
from toolq_gateway.identity import Identity

RECENT = "2025-11-25"
AGENTS = {
    "plain": {"allow": ["*"], "token": "token-of-plain"},
    "base": {"allow": ["*"], "actsFor": ["ann", "zoë *"]},
    "app": {
        "extends": "base",
        "token": "token-of-app",
        "actsFor": ["bob"],
        "keysFromCallIds": True,
        "defaultSession": "desk",
    },
}
WAYS = ["header", "meta", "legacy header", "legacy meta", "v1 header", "v1 body"]
ECHO = {"tool": "mcp__p__echo"}


@pytest.fixture(scope="module")
def issuer():
    with running_issuer() as server:
        yield server


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server, issuer):
    servers = {
        "p": puppet(concurrency=32, script={"library": "p"}),
        "single": puppet(concurrency=1),
        "new": puppet(script={"revision": MODERN}),
        "stateful": puppet(sessions={"max": 32}),
    }
    jwt = {"issuer": issuer.url, "audience": "toolq-fleet", "agentClaim": "azp", "userClaim": "email"}
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        fleet.reconfigure = lambda agents: fleet.configure(servers, agents=agents, jwt=jwt)
        fleet.gateway = fleet.start(servers, agents=AGENTS, jwt=jwt).start_gateway("--log-level", "debug")
        yield fleet
        fleet.check_logs()


@pytest.fixture
def tag(request):
    return "".join(filter(str.isalnum, request.node.name))


@pytest.fixture
def connect(running):
    """Opens a client of /mcp, which also reaches /v1 by a path."""

    def connect(user=None, revision=MODERN, *, token="token-of-app", capabilities=None, **headers):
        headers |= {"Authorization": f"Bearer {token}"} | ({"Toolq-User": quote(user)} if user else {})
        wire = opened.enter_context(Wire(f"{running.gateway.url}/mcp", revision, capabilities, headers))
        wire.base_url = running.gateway.url
        return wire

    with ExitStack() as opened:
        yield connect


@pytest.fixture
def signed_in(connect, issuer):
    """Like `connect`, with a JWT of the agent `app` that names the user."""
    return lambda user, *more, **options: connect(None, *more, token=jwt_of(issuer, user), **options)


def jwt_of(issuer, user, **claims):
    return token_from(issuer, azp="app", email=user, **claims)


def call_as(connect, way, user, tag, **options):
    """Names the user in one of the `WAYS`. Returns whether the call was denied, or else ran."""
    wire = connect(None, RECENT if way.startswith("legacy") else MODERN, **options)
    if "header" in way:
        wire.headers["Toolq-User"] = quote(user)
        wire.headers.pop("Mcp-Session-Id", None)
    if way.startswith("v1"):
        body = ECHO | {"arguments": {"tag": tag}} | ({"user": user} if "body" in way else {})
        answer = wire.post("/v1/calls", params={"wait": PATIENCE}, json=body).json()
    else:
        answer = wire.call(ECHO["tool"], {"tag": tag}, _meta={"toolq/user": user} if "meta" in way else {})
    text = json.dumps(answer).replace(tag, "")
    return "denied" if "denied" in text else "ran" if "structuredContent" in text else text


def last_call(running):
    [*_, entry] = running.audit(type="call")
    return entry["agent"], entry.get("user"), entry.get("code")


@pytest.mark.parametrize("way", WAYS)
def test_an_agent_names_a_user_that_it_acts_for(running, connect, way, tag):
    assert call_as(connect, way, "zoë 100%", tag) == "ran"
    assert last_call(running) == ("app", "zoë 100%", None)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("agent", "user"), [("app", "Ann"), ("plain", "ann")])
def test_any_other_naming_is_denied_and_audited(running, connect, way, agent, user, tag):
    assert call_as(connect, way, user, tag, token=f"token-of-{agent}") == "denied"
    assert (last_call(running), running.runs(tag)) == ((agent, user, "denied"), 0)


def test_a_token_names_its_user_whatever_the_agent_acts_for(running, signed_in):
    signed_in("cat").call("mcp__p__echo")
    assert last_call(running) == ("app", "cat", None)


@pytest.mark.parametrize("way", WAYS)
def test_a_token_with_a_user_can_name_only_that_one(running, connect, issuer, way, tag):
    assert call_as(connect, way, "bob", tag, token=jwt_of(issuer, "ann")) == "denied"
    assert last_call(running) == ("app", "ann", "denied")
    assert call_as(connect, way, "ann", tag, token=jwt_of(issuer, "ann")) == "ran"


def test_a_token_without_the_claim_goes_by_what_its_agent_acts_for(connect, issuer, tag):
    outcomes = [call_as(connect, "header", user, tag, token=jwt_of(issuer, None)) for user in ("bob", "cat")]
    assert outcomes == ["ran", "denied"]


@pytest.mark.parametrize("claim", ["", 7, ["ann"], {"name": "ann"}, False, "two\nlines", "x" * 201], ids=repr)
def test_a_token_with_a_malformed_user_is_refused(signed_in, claim):
    assert signed_in(claim).get("/v1/tools").status_code == 401


@pytest.mark.parametrize(("is_verified", "status"), [(True, 200), ("true", 200), (False, 401), ("false", 401)])
def test_an_email_address_names_a_user_only_if_it_is_verified(connect, issuer, is_verified, status):
    token = jwt_of(issuer, "ann", email_verified=is_verified)
    assert connect(token=token).get("/v1/tools").status_code == status


@pytest.mark.parametrize("way", ["meta", "v1 body"])
def test_a_header_and_a_body_that_disagree_are_denied(connect, way, tag):
    assert call_as(connect, way, "bob", tag, **{"Toolq-User": "ann"}) == "denied"


def test_two_headers_that_disagree_are_denied(connect):
    refused = connect().get("/v1/calls", headers=[("Toolq-User", "ann"), ("Toolq-User", "bob")])
    assert (refused.status_code, refused.json()["error"]["code"]) == (403, "denied")


@pytest.mark.parametrize("value", ["", "%ff", "a%0Ab", "x" * 201])
def test_a_malformed_header_is_not_taken_for_none(connect, value):
    wire = connect(**{"Toolq-User": value})
    assert {wire.get("/v1/calls").status_code, wire.tell(id=1, method="ping").status_code} == {400}


@pytest.mark.parametrize("value", ["", 7, ["ann"]], ids=repr)
def test_nor_is_a_malformed_name_in_meta(connect, value):
    result = connect().call("mcp__p__echo", _meta={"toolq/user": value})
    assert result["_meta"]["toolq/error"]["code"] == "invalid_arguments"


def test_in_a_batch_a_refused_user_costs_no_other(connect):
    calls = [ECHO | {"user": user} for user in ("ann", "cat", "bob")]
    lines = items_of(connect().post("/v1/batch", params={"wait": PATIENCE}, json={"call": calls}))
    ends = {line["entry"]: line.get("error", {}).get("code") for line in lines if line["type"] != "accepted"}
    assert ends == {0: None, 1: "denied", 2: None}


def over_stdio(running, options, *metas, tool="mcp__p__echo"):
    lines = [json.dumps(request(n, "tools/call", name=tool, _meta=meta)) for n, meta in enumerate(metas)]
    command = [SCRIPTS / "toolq", "gateway", "--stdio", "--agent", "app", *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=running.env, text=True) as client:
        print(*lines, sep="\n", file=client.stdin, flush=True)
        responses = [json.loads(client.stdout.readline()) for _ in lines]
    return [each["result"] for each in sorted(responses, key=lambda each: each["id"])]


def test_a_stdio_gateway_for_one_user_names_no_other(running):
    own, other = over_stdio(running, ["--user", "cat"], {}, {"toolq/user": "ann"})
    assert not own.get("isError")
    assert other["_meta"]["toolq/error"]["code"] == "denied"
    assert running.audit(user="cat", state="completed", tool="mcp__p__echo")


def test_the_sessions_of_a_stdio_clients_users_end_with_it(running):
    results = over_stdio(running, [], {"toolq/user": "ann"}, {"toolq/user": "bob"}, tool="mcp__stateful__act")
    pids = {said(result)["pid"] for result in results}
    assert len(pids) == 2
    until(lambda: not any(map(is_alive, pids)))


def test_in_a_fleet_without_agents_only_a_gateway_without_tokens_takes_any_name(fleet, issuer):
    def status(**headers):
        url = f"{gateway.url}/v1/calls"
        return httpx2.get(url, headers={"Toolq-User": "ann", **headers}, verify=False, timeout=PATIENCE).status_code

    gateway = fleet.start_gateway(config=fleet.configure({}))
    assert status() == 200
    fleet.configure({}, jwt={"issuer": issuer.url, "audience": "toolq-fleet"})
    until(lambda: status() == 401)
    assert status(Authorization=f"Bearer {token_from(issuer)}") == 403


@pytest.mark.parametrize("meta", [{"toolq/key": "the same"}, CLAUDE], ids=["key", "call id"])
def test_a_key_is_one_users(running, connect, meta, tag):
    for user in ("ann", "bob", None, "ann"):
        connect(user).call("mcp__p__echo", {"tag": tag}, _meta=meta)
    assert running.runs(tag) == 3


def test_a_request_id_gets_no_other_users_call(connect):
    call = ECHO | {"requestId": str(uuid.uuid4())}
    assert connect("ann").post("/v1/calls", params={"wait": PATIENCE}, json=call).json()["state"] == "completed"
    for again in (call, call | {"resentAfterMs": 10}):
        assert connect("bob").post("/v1/calls", json=again).json()["error"]["code"] == "key_conflict"


def pid_of(wire, **meta):
    return said(wire.call("mcp__stateful__act", _meta=meta))["pid"]


@pytest.mark.parametrize("headers", [{}, {"Toolq-Session": "named"}], ids=["default", "named"])
def test_a_session_is_one_users(connect, headers):
    ann, bob, nobody, again = (pid_of(connect(user, **headers)) for user in ("ann", "bob", None, "ann"))
    assert (len({ann, bob, nobody}), again) == (3, ann)


@pytest.mark.parametrize("path", ["/mcp", "/v1/sessions/closing"])
def test_a_user_closes_only_their_own_session(connect, path):
    ann, bob = (connect(user, **{"Toolq-Session": "closing"}) for user in ("ann", "bob"))
    anns, bobs = pid_of(ann), pid_of(bob)
    assert bob.delete(path).status_code == 200
    until(lambda: not is_alive(bobs))
    assert pid_of(ann) == anns


def test_the_users_of_one_mcp_session_have_sessions_of_their_own_which_end_with_it(connect):
    wire = connect(None, RECENT)
    pids = {pid_of(wire, **{"toolq/user": user}) for user in ("ann", "bob")}
    assert len(pids) == 2
    wire.delete("/mcp")
    until(lambda: not any(map(is_alive, pids)))


@pytest.mark.parametrize("other", ["bob", None])
def test_an_mcp_session_is_one_users(connect, other):
    ann, intruder = connect("ann", RECENT), connect(other, RECENT)
    intruder.headers["Mcp-Session-Id"] = ann.headers["Mcp-Session-Id"]
    attempts = intruder.tell(id=1, method="ping"), intruder.get("/mcp"), intruder.delete("/mcp")
    assert {response.status_code for response in attempts} == {404}
    assert ann.tell(id=1, method="ping").status_code == 200


@pytest.mark.parametrize("named", [{"user": "ann"}, {"meta": {"toolq/user": "ann"}}], ids=["header", "meta"])
def test_a_question_for_a_user_is_answered_in_its_mcp_session_and_by_no_other_user(connect, named):
    wire, bob = (connect(user, RECENT, capabilities={"elicitation": {}}) for user in (named.get("user"), "bob"))
    call = {"name": "mcp__single__act", "arguments": QUESTION, "_meta": named.get("meta")}
    with wire.messages("tools/call", **call) as messages:
        question = next(messages)
        bob.tell(id=question["id"], result={"action": "decline"})
        wire.tell(id=question["id"], result=ACCEPTED)
        assert said(next(messages)["result"]) == ACCEPTED


def test_a_request_state_is_one_users(signed_in):
    ann, bob = (signed_in(user, capabilities={"elicitation": {}}) for user in ("ann", "bob"))
    call = {"name": "mcp__single__act", "arguments": QUESTION}
    asked = ann.ask("tools/call", **call)
    answer = {"requestState": asked["requestState"], "inputResponses": dict.fromkeys(asked["inputRequests"], ACCEPTED)}
    assert "belongs to no such call" in bob.ask("tools/call", **call, **answer)["message"]
    assert said(ann.ask("tools/call", **call, **answer)) == ACCEPTED


def test_a_task_is_one_users(running, connect, signed_in, tag):
    ann, bob, app = signed_in("ann", capabilities=TASKS), signed_in("bob", capabilities=TASKS), connect(None)
    task = {"taskId": ann.call("mcp__p__wait", {"tag": tag})["taskId"]}
    for method in ("tasks/get", "tasks/update", "tasks/cancel"):
        assert "no such task" in bob.ask(method, **task)["message"]
    app.capabilities = TASKS
    assert {wire.ask("tasks/get", **task)["status"] for wire in (ann, app)} == {"working"}
    running.release(tag)


def test_a_stream_resumes_only_for_its_user(running, connect, tag):
    ann, bob = (connect(user, RECENT, **STREAMS) for user in ("ann", "bob"))
    del ann.headers["Mcp-Session-Id"], bob.headers["Mcp-Session-Id"]  # so that only the user tells them apart
    event_id = broken(ann, running.gateway, waiting(tag))
    running.release(tag)
    assert code_of(response_after(bob, running.gateway, event_id)) == "unknown_call"
    assert text_of(response_after(ann, running.gateway, event_id)) == f"released {tag}"


def submit(wire, tag, **call):
    return wire.post("/v1/calls", json={"tool": "mcp__p__wait", "arguments": {"tag": tag}, **call}).json()["id"]


@pytest.mark.parametrize("owner", ["ann", None])
def test_no_route_reaches_a_call_that_isnt_the_users(running, connect, signed_in, owner, tag):
    app, bob = connect(owner), signed_in("bob")
    path = f"/v1/calls/{(call_id := submit(app, tag))}"
    app.get(path, params={"wait": 0.01})  # the gateway now follows the call, and a later wait would join this one
    reads = [bob.get(path + part) for part in ("", "?wait=5", "/info", "/arguments", "/late-result", "/events")]
    changes = [bob.post(f"{path}/{part}", json={"answers": {}}) for part in ("cancel", "retry", "answers")]
    assert {response.status_code for response in reads + changes} == {404}
    [line] = items_of(bob.post("/v1/batch", params={"wait": 5}, json={"wait": [call_id], "cancel": [call_id]}))
    assert line["error"]["code"] == "unknown_call"
    running.release(tag)
    assert app.get(path, params={"wait": PATIENCE}).json()["state"] == "completed"


def test_an_application_waits_for_the_users_that_it_acts_for_in_one_batch(running, connect, signed_in, tag):
    app = connect()
    ids = [submit(app, tag, user="ann"), submit(signed_in("bob"), tag), submit(signed_in("cat"), tag)]
    running.release(tag)
    lines = items_of(app.post("/v1/batch", params={"wait": PATIENCE}, json={"wait": ids}))
    assert {line["entry"]: line["type"] for line in lines} == {0: "result", 1: "result", 2: "error"}


def test_an_application_answers_for_a_user_without_naming_them_again(connect):
    app, call = connect(), {"tool": "mcp__new__act", "arguments": QUESTION, "answers": ["elicitation"], "user": "ann"}
    asking = app.post("/v1/calls", params={"wait": PATIENCE}, json=call).json()
    answers = dict.fromkeys(asking["questions"], ACCEPTED)
    assert app.post(f"/v1/calls/{asking['id']}/answers", json={"answers": answers}).json() == {"applied": True}


def call_for_each(running):
    """Makes a call of the agent's for each of some users, and for none."""
    app = running.client_of("app")
    return {user: app.call("mcp__p__act", {"log": ["info"]}, user=user).call_id for user in (None, "ann", "bob", "cat")}


def test_a_list_of_calls_is_filled_with_those_that_the_caller_may_see(running, connect, signed_in):
    def newest(wire, limit):
        return {call["id"] for call in wire.get("/v1/calls", params={"limit": limit}).json()["calls"]}

    ids = call_for_each(running)
    assert newest(connect(), 3) == {ids[None], ids["ann"], ids["bob"]}
    assert newest(connect("ann"), 1) == {ids["ann"]}
    assert {call["user"] for call in signed_in("cat").get("/v1/calls").json()["calls"]} == {"cat"}


@pytest.mark.parametrize("path", ["/events", "/v1/events"])
@pytest.mark.parametrize(("user", "seen"), [("ann", ["ann"]), (None, [None, "ann", "bob"])])
def test_events_are_one_users(running, connect, path, user, seen):
    with connect(user).stream("GET", path) as response:
        ids = call_for_each(running)
        last = running.client_of("app").call("mcp__p__echo", user=user).call_id
        types = {}
        for event in read_messages(response):
            if event.get("callId") == last:
                break
            types.setdefault(event.get("callId"), set()).add(event["type"])
    wanted = {ids[each]: {"tool_start", "tool_log", "tool_result"} for each in seen}
    assert {call_id: kinds for call_id, kinds in types.items() if call_id in ids.values()} == wanted


def test_a_users_stream_ends_when_the_agent_no_longer_acts_for_them(running, connect):
    def give(*users):
        running.reconfigure(AGENTS | {"brief": {"allow": ["*"], "token": "token-of-brief", "actsFor": users}})
        until(lambda: wire.get("/v1/tools").status_code == (200 if users else 403))

    wire = connect("ann", token="token-of-brief")
    give("ann")
    with wire.stream("GET", "/v1/events") as response:
        give()
        call_id = running.client_of("brief").call("mcp__p__echo", user="ann").call_id
        assert call_id not in response.read().decode()


def test_resources_and_prompts_are_asked_for_as_the_user(running, connect):
    wire, before = connect("bob"), len(running.audit())
    wire.ask("prompts/list"), wire.ask("resources/read", uri="p://notes")
    wire.get("/v1/resources"), wire.post("/v1/prompts/get", json={"params": {"name": "greet.me"}, "server": "p"})
    assert [entry.get("user") for entry in running.audit()[before:]] == ["bob"] * 4


@pytest.mark.exhaustive
def test_no_subscription_is_promised_on_a_server_that_has_a_connection_for_each_user(fleet):
    fleet.configure({"own": own_puppet(script={"library": "own"})})
    fleet.start_worker(), fleet.start_registry()
    set_script(fleet, "ann")
    until(lambda: "own" in fleet.on_link(read_manifest).unlisted | fleet.on_link(read_manifest).listed)
    url, ann = f"{fleet.start_gateway().url}/mcp/own", {"Toolq-User": "ann"}
    with Wire(url, RECENT, headers=ann) as old, Wire(url, headers=ann) as new:
        assert "a connection for each user" in old.ask("resources/subscribe", uri="own://notes")["message"]
        with new.messages("subscriptions/listen", notifications={"resourceSubscriptions": ["own://notes"]}) as told:
            assert next(told)["params"]["notifications"] == {"resourceSubscriptions": []}


def test_no_cache_is_told_to_share_what_a_user_got(running, connect):
    wire = connect("ann")
    assert wire.get("/v1/resources").headers["Vary"] == "Authorization, Toolq-Agent, Toolq-User"
    read = wire.ask("resources/read", uri="p://cached")
    assert (read["cacheScope"], read["ttlMs"]) == ("private", 0)
    assert connect().ask("resources/read", uri="p://cached")["cacheScope"] == "public"


def test_a_user_who_opens_every_stream_locks_out_no_other(connect):
    ann, bob, app = connect("ann"), connect("bob"), connect()
    with ExitStack() as streams:

        def listen(wire):
            return streams.enter_context(wire.stream("GET", "/v1/events")).status_code

        until(lambda: listen(ann) == 429)
        assert (listen(bob), listen(app)) == (200, 200)


def test_a_user_who_opens_many_mcp_sessions_pushes_out_only_their_own(running, connect):
    async def open_many(link):
        for _ in range(200):
            await McpSessions(link).open(Identity("app", "ann"), {}, RECENT)

    ann, bob, app = (connect(user, RECENT) for user in ("ann", "bob", None))
    running.on_link(open_many)
    until(lambda: ann.tell(id=1, method="ping").status_code == 404)
    assert {wire.tell(id=1, method="ping").status_code for wire in (bob, app)} == {200}


@pytest.mark.parametrize("kind", ["jwt", "static"])
def test_a_callers_token_reaches_no_server_no_log_and_not_redis(running, connect, issuer, kind, tag):
    token = jwt_of(issuer, "ann") if kind == "jwt" else "token-of-app"
    baggage = f"tenant=blue,auth=Bearer%20{token}"
    meta = {"authorization": token, "baggage": baggage, "tracestate": f"copy={token}"}
    app = connect("ann", token=token, capabilities=TASKS, baggage=baggage, Cookie=f"token={token}")
    on_each(running.redis, "CONFIG", "SET", "rdbcompression", "no")
    app.call("mcp__p__wait", {"tag": tag}, _meta=meta), submit(app, tag), submit(app, tag, trace={"baggage": baggage})
    with connect("ann", RECENT, token=token, baggage=baggage).stream(
        "POST", "/mcp", json=waiting(tag), headers=STREAMS
    ):
        until(lambda: running.runs(tag) == 4)
        on_each(running.redis, "SAVE")  # while the calls are open, and so have all that they came with
    running.release(tag)
    stored = b"".join((node.folder / "dump.rdb").read_bytes() for node in running.redis.nodes).decode("latin-1")
    calls = [call["params"] for call in running.journal("tools/call") if call["params"]["arguments"] == {"tag": tag}]
    assert {call["_meta"]["baggage"] for call in calls} == {"tenant=blue"}
    assert "tenant=blue" in stored
    assert token not in stored + json.dumps(running.journal()) + "".join(each.log for each in running.processes)
