"""The page of a call, the list of calls and the view of agents, in Chromium."""

import json
import re
from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.sync_api import expect

import toolq
from tests.dashboard.test_fleet_tab import post
from tests.dashboard.test_flower import AGENTS, Flower
from tests.support.browsing import begin, last_toast, layout_faults, opened, press, row
from tests.support.harness import Fleet, puppet
from tests.support.stored import delete_keys, record_key
from tests.support.waiting import until

DECLINED = json.dumps({"content": [{"type": "text", "text": "card declined"}], "isError": True})
LIMITED = {"allow": ["mcp__p__*"], "deny": ["*__typed"], "rate": "100/s", "maxPending": 7, "weight": 2}


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    settings = {"history": {"url": "sqlite:///history.db"}, "flower": {"arguments": True, "results": True}}
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        fleet.start({"p": puppet()}, agents=AGENTS | {"limited": LIMITED}, **settings)
        fleet.before_flower = fleet.client_of("clerk").call("mcp__p__echo", {"order": 17}, key="k-17", user="ann")
        yield fleet
        fleet.check_logs()


@pytest.fixture(scope="module")
def flower(running):
    (flower := Flower(running, login="ada:secret")).see_a_call()
    return flower


@pytest.fixture(scope="module")
def page(browser, flower):
    with opened(browser, flower) as page:
        yield page


@pytest.fixture
def visit(page, flower):
    return lambda path: page.goto(flower.url + path)


def fact(page, title):
    return page.locator(f"dt:text-is('{title}') + dd")


def panel(page, title):
    return row(page, "call", title)


def events(page):
    return panel(page, "Timeline").locator("tbody td:first-child")


def listed(page):
    return page.locator("#calls .fleet-id")


def test_flowers_link_leads_by_a_prefix_to_a_call_that_flower_never_heard_of(running, page, visit):
    call_id = running.before_flower.call_id
    visit(f"/task/{call_id[:8]}")
    page.wait_for_url(f"**/fleet/calls/{call_id}")
    for title, value in {"Id": call_id, "State": "completed", "Agent": "clerk", "User": "ann", "Server": "p"}.items():
        expect(fact(page, title)).to_have_text(value)
    expect(panel(page, "Result")).to_contain_text('{"order": 17}')
    expect(events(page)).to_have_text(["accepted", "started", "completed"])
    expect(panel(page, "Attempts")).to_contain_text(running.status()["workers"][0]["name"])
    assert not layout_faults(page)


def test_an_unknown_id_is_said_to_be_unknown(page, visit):
    visit("/fleet/calls/%3Cb%3Enothing")
    expect(page.locator("#alerts")).to_contain_text("has call <b>nothing: the id is wrong")


def test_a_call_that_redis_has_forgotten_comes_from_the_history(running, redis_server, page, visit):
    call = running.client.submit("mcp__p__act", {"error": "no"})
    until(lambda: call.state() == "failed" and not running.status()["history"]["lagEntries"])
    delete_keys(redis_server, record_key(running, call.id).replace("toolq:", "*toolq:"))
    visit(f"/fleet/calls/{call.id}")
    expect(fact(page, "Error")).to_contain_text("server_error")
    expect(page.locator("#alerts")).to_contain_text("it can't be retried")
    expect(page.locator("#call button")).to_have_count(0)


def test_a_held_call_is_approved_on_its_page_which_then_follows_it(running, page, visit):
    call = running.client_of("watched").submit("mcp__p__echo", {"amount": 2**53 + 1})
    visit(f"/fleet/calls/{call.id}")
    expect(fact(page, "Expires")).to_be_visible()
    expect(panel(page, "Arguments")).to_contain_text(str(2**53 + 1))
    press(page.locator("#call"), "Approve", reason="Checked")
    expect(events(page)).to_have_text(["accepted", "held", "approved", "started", "completed"])
    expect(fact(page, "Decided by")).to_have_text("ada via Flower")


def test_terminate_stops_a_running_call(running, page, visit):
    call = running.hold("doomed")
    visit(f"/task/{call.id}")
    press(page.locator("#call"), "Terminate", then="Stop the call")
    with pytest.raises(toolq.Cancelled):
        call.result()
    assert running.audit(type="call_cancelled", callId=call.id, by="ada via Flower")


def test_terminate_says_that_a_call_has_just_completed(running, page, visit):
    call = running.hold("quick")
    visit(f"/task/{call.id}")
    stop = begin(page.locator("#call"), "Terminate").get_by_role("button", name="Stop the call")
    expect(stop).to_be_enabled()
    running.release("quick")
    call.result()
    stop.click()
    expect(last_toast(page)).to_contain_text("wasn't cancelled: it is completed already")
    expect(last_toast(page)).to_contain_class("text-bg-danger")


def test_a_retry_leads_to_the_new_call_and_to_how_that_ends(running, page, visit):
    call = running.client.submit("mcp__p__act", {"tag": "pay", "then": "pay", "raw": DECLINED})
    until(lambda: running.runs("pay"))
    running.client.submit("mcp__p__crash")
    visit("/fleet")
    press(row(page, "interrupted", call.id), "Retry")
    expect(fact(page, "Retry of")).to_have_text(call.id)
    running.release("pay")
    expect(fact(page, "State").locator(".badge")).to_have_text("tool error")
    expect(panel(page, "Result")).to_contain_text("card declined")
    fact(page, "Retry of").get_by_role("link").click()
    expect(fact(page, "Retried as")).to_have_text(call.info().retried_as)


def test_a_late_result_is_shown_and_retry_warns_of_it(running, flower, page, visit):
    [call] = running.answer_late("paid")
    visit("/fleet")
    expect(row(page, "interrupted", call.id)).to_contain_text("so the tool did run.Result: released paid")
    expect(row(page, "interrupted", call.id)).not_to_contain_text("unknown")
    assert post(flower, {"action": "retry", "id": call.id}) == "400"  # as from a dialog that opened before it came
    row(page, "interrupted", call.id).get_by_role("link", name=call.id).click()
    expect(panel(page, "Late result")).to_contain_text("released paid")
    expect(page.locator("#call")).not_to_contain_text("unknown")
    dialog = begin(page.locator("#call"), "Retry")
    expect(dialog).to_contain_text("Its tool has run already. A retry runs it a second time.")
    assert running.runs("paid") == 1
    dialog.get_by_role("button", name="Run it a second time").click()
    expect(fact(page, "Retry of")).to_have_text(call.id)
    until(lambda: running.runs("paid") == 2)


def test_a_tools_own_failure_is_no_plain_success_on_any_page(running, flower, page, visit):
    call_id = running.client.call("mcp__p__act", {"raw": DECLINED}).call_id
    flower.wait_for(call_id, "SUCCESS")
    count = len(running.client.calls(tool_errors=True))
    visit("/workers")
    expect(page.locator("#workers-tool-errors")).to_have_text(f"{count} with a tool error")
    visit("/fleet")
    expect(page.locator("#summary")).to_contain_text(f"{count} with a tool error")
    visit("/tasks")
    expect(page.locator(f"[id='{call_id}'] .badge.text-bg-danger")).to_have_text("TOOL ERROR")
    page.get_by_role("link", name="Tool errors").click()
    expect(page.locator("#calls tbody .badge")).to_have_text(["tool error"] * count)


def test_the_filters_of_the_list_are_in_its_address(running, page, visit):
    visit("/fleet/calls")
    for label, value in {"Tool": "ech", "User": "ann", "Key": "k-17", "Since": "1h"}.items():
        page.get_by_label(label, exact=True).fill(value)
    page.get_by_label("State").select_option("completed")
    expect(listed(page)).to_have_text([running.before_flower.call_id])
    wanted = {"tool": "ech", "user": "ann", "key": "k-17", "since": "1h", "state": "completed"}
    assert dict(parse_qsl(urlsplit(page.url).query)) == wanted
    listed(page).click()
    expect(fact(page, "User")).to_have_text("ann")
    page.go_back()
    expect(page.get_by_label("Key")).to_have_value("k-17")
    expect(listed(page)).to_have_text([running.before_flower.call_id])
    assert not layout_faults(page)


@pytest.mark.parametrize(
    "query", ["since=soon", "state=lost", "before=x", "tool-errors=off", "agent=%1b%7f", "since=9" + "9" * 400]
)
def test_a_wrong_filter_is_refused(flower, query):
    assert flower.page(f"/fleet/data/calls?{query}") == "400"


def test_the_list_has_pages_and_opens_a_call_by_a_prefix(running, page, visit):
    ids = [running.client_of("busy").call("mcp__p__echo").call_id for _ in range(55)]
    visit("/fleet/calls?agent=busy")
    expect(listed(page)).to_have_count(50)
    reached = listed(page).all_inner_texts()
    page.get_by_role("link", name="Older").click()
    expect(listed(page)).to_have_count(5)
    assert sorted(reached + listed(page).all_inner_texts()) == sorted(ids)
    page.get_by_label("An id, or its start").fill(ids[0][:8])
    page.get_by_role("button", name="Open").click()
    page.wait_for_url(f"**/fleet/calls/{ids[0]}")  # the page loads again, under the whole id
    expect(fact(page, "Id")).to_have_text(ids[0])


def test_an_agent_shows_its_rate_errors_backlog_and_limits_and_is_paused(running, page, visit):
    visit("/fleet/agents")
    agent, limited = row(page, "agents", "agent limited"), running.client_of("limited")
    press(agent, "Pause")
    waiting = [limited.submit("mcp__p__act", {"raw": DECLINED}) for _ in range(2)]
    expect(agent.locator("td")).to_have_text(
        ["limitedpaused", "0", "0", "0", "2", "0", "100 calls in 1.0 s, 7 open, weight 2", "Resume"]
    )
    assert not layout_faults(page)
    press(agent, "Resume")
    assert all(call.result().is_error for call in waiting)
    with pytest.raises(toolq.Denied):
        limited.call("mcp__p__typed")
    expect(agent.locator("td")).to_have_text(["limited", "3", "1", "2", "0", "0", re.compile("weight"), "Pause"])
