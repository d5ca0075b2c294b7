"""Approval, denial and retry through the gateway: by /v1, the client and the command line."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import toolq
from tests.support.approving import approving_fleet
from tests.support.openapi import DescribedApi
from tests.support.processes import clean_environment, toolq_command
from tests.support.waiting import until

LEAD, OTHER_LEAD = "lea@leads.example", "leo@leads.example"


@pytest.fixture(scope="module")
def shared(tmp_path_factory, redis_server):
    with approving_fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        yield fleet


@pytest.fixture
def running(shared):
    yield shared
    shared.cancel_held()


@pytest.fixture
def api(running):
    with api_of(running, "token-of-staff") as api:
        yield api


def api_of(fleet, token):
    return closing(DescribedApi(fleet.gateway.url, token))


def held_ids(client, **filters):
    return [info.id for info in client.calls(state="held", **filters)]


def command(fleet, *arguments, agent="staff"):
    env = clean_environment(TOOLQ_URL=fleet.gateway.url, TOOLQ_TOKEN=fleet.token_of(agent))
    return toolq_command(*arguments, env=env)


@pytest.mark.cluster_too
def test_an_approver_sees_what_will_run_and_approves_it(running):
    call, staff = running.held(count=1, hook="rewrite", to=7), running.at_gateway("staff")
    [info] = staff.calls(state="held")
    assert (info.id, info.agent, info.held_until) == (call.id, "clerk", call.info().held_until)
    shown = (held := staff.get(call.id)).arguments()
    assert shown != call.arguments()
    assert held.approve(by="mallory", reason="Checked")
    assert json.loads(call.result().text) == shown
    [entry] = running.audit(type="call_approved", callId=call.id)
    assert (entry["by"], entry["message"], running.runs(call.tag)) == ("agent staff", "Checked", 1)


def test_a_denied_call_is_held_again_when_it_is_retried(running):
    call, lead = running.held(user="bob"), running.at_gateway("office", LEAD)
    assert lead.get(call.id).deny(reason="Not today")
    with pytest.raises(toolq.Denied, match=rf"{LEAD} \(agent office\) denied the call: Not today"):
        call.result()
    with pytest.raises(toolq.UnknownCall):
        lead.get(call.id).retry()
    again = call.retry()
    assert until(lambda: held_ids(lead)) == [again.id]
    assert running.runs(call.tag) == 0
    assert lead.get(again.id).approve()
    assert (again.result().is_error, running.runs(call.tag)) == (False, 1)


@pytest.mark.parametrize(
    ("maker", "approver"),
    [
        (("ann", None), ("ann", None)),
        (("office", LEAD), ("office", LEAD)),
        (("office", None), ("office", LEAD)),  # whoever has the agent's own token may be this user
        (("ann", "bob"), ("ann", None)),
        (("clerk", LEAD), ("office", LEAD)),  # the same person, through another agent
        (("clerk", "LEA@leads.example"), ("office", LEAD)),
        (("clerk", "ann"), ("ann", None)),
        (("ann", None), ("staff", "ann")),
        (("clerk", "team-bob"), ("portal", None)),  # that user may be behind any request of the portal's
    ],
    ids=str,
)
def test_nobody_decides_on_their_own_call(running, maker, approver):
    call = running.held(*maker, hook="rewrite", to=7)
    digest = call.info().held_digest
    with api_of(running, running.token_of(*approver)) as api:
        assert api.get("approvals").json() == {"calls": []}
        assert api.get(f"approvals/{call.id}").json().keys() == {"id", "status", "message"}
        for how in ("approve", "deny"):
            assert (
                "their own"
                in api.post(f"approvals/{call.id}/{how}", json={"digest": digest}).json()["error"]["message"]
            )
    assert call.state() == "held"


@pytest.mark.parametrize(
    ("maker", "approver"),
    [(("office", OTHER_LEAD), ("office", LEAD)), (("clerk", "bob"), ("portal", None)), (("clerk",), ("staff", "sam"))],
    ids=str,
)
def test_someone_else_may_decide(running, maker, approver):
    assert running.at_gateway(*approver).get(running.held(*maker).id).approve()


@pytest.mark.parametrize("operator", [LEAD, f"{LEAD} via Flower"])
def test_whoever_retried_a_call_cant_approve_the_retry(running, operator):
    (call := running.held(user="bob")).cancel()
    again = running.client.get(call.id).retry(by=operator)
    until(lambda: again.state() == "held")
    with pytest.raises(toolq.Denied, match="their own"):
        running.at_gateway("office", LEAD).get(again.id).approve()
    assert running.at_gateway("office", OTHER_LEAD).get(again.id).approve()


@pytest.mark.parametrize("caller", [("hasty",), ("office",), ("office", "bob"), ("closed",), ("closed", LEAD)], ids=str)
def test_a_token_that_is_no_approvers_sees_and_decides_nothing(running, caller):
    call, client = running.held(), running.at_gateway(*caller)
    assert (held_ids(client), client.get(call.id).arguments()) == ([], None)
    with pytest.raises(toolq.Denied, match="`approve"):
        client.get(call.id).deny()


@pytest.mark.parametrize(("agent", "user"), [("office", LEAD), ("portal", "team-tom")])
def test_a_user_that_a_header_names_is_no_approver(running, agent, user):
    call = running.held()
    with api_of(running, running.token_of(agent)) as api:
        refused = api.post(f"approvals/{call.id}/deny", json={}, headers={"Toolq-User": user})
    assert (refused.status_code, call.state()) == (403, "held")


def test_a_call_outside_approves_looks_like_none(running, api):
    call = running.held(tool="mcp__bank__echo")
    assert api.get("approvals").json() == {"calls": []}
    assert api.get(f"approvals/{call.id}").text.replace(call.id, "none") == api.get("approvals/none").text
    with pytest.raises(toolq.UnknownCall):
        running.at_gateway("staff").get(call.id).deny()


def test_an_approver_sees_the_state_of_what_they_approved_and_no_result(running, api):
    call = running.held(tool="mcp__shop__act", error="The card is 4242")
    assert (held := running.at_gateway("staff").get(call.id)).approve()
    with pytest.raises(toolq.ServerError, match="4242"):
        call.result()
    assert (held.state(), held.arguments()) == ("failed", None)
    assert "The card" not in api.get(f"approvals/{call.id}").text
    parts = ("", "/info", "/arguments", "/late-result", "/events")
    assert {api.get(f"calls/{call.id}{part}").status_code for part in parts} == {404}
    assert running.at_gateway("staff").calls() == []


def test_approves_matches_the_names_that_require_approval_does(running):
    clerk, picky = running.at_gateway("clerk"), running.at_gateway("picky")
    running.held(), running.held(tool=next(tool.name for tool in clerk.tools() if tool.remote_name == "odd.name"))
    with ThreadPoolExecutor() as threads:
        try:
            for server in ("shop", "bank"):
                threads.submit(clerk.read_resource, f"{server}://notes", server=server)
                threads.submit(clerk.get_prompt, "greet.me", server=server)
            until(lambda: len(held_ids(clerk)) == 6)
            seen = {(info.server, info.tool[:14]) for info in picky.calls(state="held")}
        finally:
            running.cancel_held()
    assert seen == {("shop", "mcp__shop__odd"), ("shop", "prompts/get"), ("bank", "resources/read")}


def test_a_decision_is_bound_to_the_arguments_that_were_shown(running, api):
    call, other = running.held(), running.held()
    digest = api.get(f"approvals/{other.id}").json()["digest"]
    answer = api.post(f"approvals/{call.id}/approve", json={"digest": digest}).json()
    assert (answer["applied"], "other arguments" in answer["approval"]["message"]) == (False, True)
    assert api.post(f"approvals/{call.id}/approve", json={}).status_code == 400
    assert call.state() == "held"


@pytest.mark.parametrize("status", ["approved", "denied", "expired", "withdrawn"])
def test_a_late_decision_is_told_what_happened_instead(running, api, status):
    call = running.held("hasty" if status == "expired" else "clerk")
    first = running.at_gateway("ann").get(call.id)
    {"approved": first.approve, "denied": first.deny, "expired": call.state, "withdrawn": call.cancel}[status]()
    until(lambda: call.state().final)
    answer = api.post(f"approvals/{call.id}/deny", json={}).json()
    by = {"decidedBy": "agent ann"} if status in ("approved", "denied") else {}
    assert status in answer["approval"].pop("message")
    assert answer == {"applied": False, "approval": {"id": call.id, "status": status, **by}}


def test_a_decision_that_is_sent_again_gets_the_same_answer(running, api):
    call, body = running.held(), {"requestId": "r" * 32}
    answers = [api.post(f"approvals/{call.id}/{how}", json=body).json() for how in ("deny", "deny", "approve")]
    assert [answer["applied"] for answer in answers] == [True, True, False]
    assert len(running.audit(type="call_denied", callId=call.id)) == 1


def test_deciding_while_paging_skips_no_call(running, api):
    ids, seen, page = [running.held().id for _ in range(7)], [], {"next": ""}
    while "next" in page:
        page = api.get("approvals", params={"limit": 2, "after": page["next"]}).json()
        seen += [call["id"] for call in page["calls"]]
        api.post(f"approvals/{seen[-1]}/deny", json={})
    assert seen == ids


def test_an_approvers_list_takes_the_filters_and_has_their_own_calls_too(running):
    calls, ann = [running.held(user="bob"), running.held("ann"), running.held("portal")], running.at_gateway("ann")
    assert held_ids(ann) == [call.id for call in reversed(calls)]
    assert held_ids(ann, user="bob") == held_ids(ann, agent="clerk", limit=1) == [calls[0].id]


def test_the_command_line_approves_under_the_tokens_name(running):
    call = running.held(note="日本\u200b")
    assert call.id in command(running, "calls", "--state", "held").stdout
    done = command(running, "approve", call.id, "--by", "mallory", "--json")
    assert (done.returncode, json.loads(done.stdout)["decidedBy"]) == (0, "agent staff")
    assert '"note": "日本\\u200b"' in done.stderr
    late = command(running, "deny", call.id, agent="ann")
    assert (late.returncode, "It was approved by agent staff." in late.stderr) == (1, True)


def test_the_command_line_denies_and_retries(running):
    call = running.held()
    assert command(running, "deny", call.id, "--reason", "Too much").returncode == 0
    assert call.info().message == "agent staff denied the call: Too much."
    assert command(running, "retry", call.id, agent="clerk").returncode == 0
    assert until(lambda: held_ids(running.at_gateway("staff"))) == [call.info().retried_as]


def test_the_start_of_an_id_is_said_to_be_too_little(running):
    refused = command(running, "approve", running.held().id[:8])
    assert (refused.returncode, "only the start of an id, give all of it" in refused.stderr) == (1, True)


def test_an_operators_command_says_that_a_token_wont_do(running, tmp_path):
    assert "needs Redis, and can't use TOOLQ_URL" in command(running, "status", "--data-dir", tmp_path).stderr
