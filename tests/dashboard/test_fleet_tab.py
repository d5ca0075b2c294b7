"""Flower's Fleet tab, in Chromium."""

import json
import re
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright
from tornado.web import create_signed_value

import toolq
from tests.dashboard.test_flower import AGENTS, Flower, reconfigure
from tests.support.harness import Fleet, RedisServer, puppet
from tests.support.programs import system_program
from tests.support.waiting import PATIENCE, until
from toolq_broker.catalog.pins import review
from toolq_broker.operate.actions import set_paused

MARKUP = "<img src=x onerror=alert(1)>"
WATCHED = "<b>watched</b>"
OPERATOR = "ada via Flower"
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    folder = tmp_path_factory.mktemp("fleet")
    (folder / "skills/tidy").mkdir(parents=True)
    (folder / "skills/tidy/SKILL.md").write_text("---\nname: tidy\ndescription: Tidies a <i>desk</i>\n---\nTidy it.\n")
    odd = {
        "name": "odd",
        "description": f"{MARKUP}\u200b",
        "inputSchema": {"type": "object", "maxProperties": 2**53 + 1},
    }
    servers = {
        "p": puppet(script={"tools": [odd]}),
        "pinned": puppet(pin=True),
        "shaky": puppet(
            script={"stderr": f"no database {MARKUP}", "failWhile": "outage"},
            reconnect={"initialDelayMs": 600_000, "maxDelayMs": 600_000},
        ),
    }
    with Fleet(folder, redis_server) as fleet:
        yield fleet.start(servers, agents=AGENTS | {WATCHED: AGENTS["watched"]}, skills=[{"path": "skills"}])
        fleet.check_logs()


@pytest.fixture(scope="module")
def flower(running):
    return Flower(running, login="ada:secret", FLOWER_TASKS_COLUMNS="name,uuid,state,args,result")


@pytest.fixture(scope="module")
def browser():
    program = system_program("chromium")
    assert program, "Install Debian's chromium."
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@contextmanager
def opened(browser, flower):
    """The tab, reached by its link. No script may fail, break the page's policy, or ask another host."""
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE * 1000)
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: urlsplit(request.url).port == flower.port or faults.append(request.url))
        page.goto(f"{flower.url}/broker".replace("//", "//ada:secret@"))
        page.get_by_role("link", name="Fleet").click()
        yield page
        assert not faults


@pytest.fixture(scope="module")
def page(browser, flower):
    with opened(browser, flower) as page:
        yield page


def row(page, panel, key):
    return page.locator(f'#{panel} [data-key="{key}"]').first


def look_again(page):
    """As on coming back to its window, the page refreshes without waiting for its timer."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def press(place, label, reason=None):
    place.get_by_role("button", name=label).click()
    if reason:
        place.page.get_by_label("Reason").fill(reason)
    place.page.get_by_role("dialog").get_by_role("button", name=label).click()


def audited(fleet, kind):
    """The last entry of this type."""
    return until(lambda: fleet.audit(type=kind))[-1]


def hold_for_approval(fleet, **arguments):
    call = fleet.client_of(WATCHED).submit("mcp__p__echo", arguments)
    until(lambda: call.state() == "held")
    return call


def test_tools_and_skills_can_be_searched_and_their_text_stays_text(page):
    tools = page.locator("#tools")
    expect(tools).to_contain_text("1 to 15 of 22")
    tools.get_by_role("button", name="Next").click()
    expect(row(page, "tools", "mcp__shaky__wait_safely")).to_contain_text("readby annotations, repeatable")
    page.get_by_label("Search tools").fill("ONERROR odd")
    expect(tools.locator("tbody tr")).to_have_count(1)
    expect(tools).to_contain_text(MARKUP + r"\u{200b}")
    tools.get_by_text("Schema", exact=True).click()
    page.get_by_label("Search skills").fill("nothing")
    expect(page.locator("#skills")).to_contain_text("No skill matches.")
    expect(tools.get_by_text(str(2**53 + 1))).to_be_visible()  # it stayed open through that refresh
    page.get_by_label("Search skills").fill("desk")
    expect(page.locator("#skills")).to_contain_text("Tidies a <i>desk</i>")
    expect(page.locator("#fleet img, #fleet i")).to_have_count(0)


def test_a_failing_server_comes_first_with_its_cause_and_its_calls_and_can_be_restarted(running, page):
    (running.folder / "outage").touch()
    cut = running.client.submit("mcp__shaky__crash")
    until(lambda: cut.state() == "interrupted")
    waiting = running.client.submit("mcp__shaky__echo")
    first = page.locator("#servers tbody").first
    for text in ("shaky", "backoff", "0 of 1", "status 7", f"no database {MARKUP}", cut.id, "Failed calls: 1 of 1"):
        expect(first).to_contain_text(text)
    expect(first.locator(".fleet-backlog")).to_have_text("1")
    expect(first.locator(".fleet-errors svg")).to_be_visible()
    expect(page.locator("#summary")).to_contain_text("2 of 3")
    expect(page.locator("#fleet img")).to_have_count(0)
    (running.folder / "outage").unlink()
    press(first, "Restart")
    assert not waiting.result().is_error
    assert audited(running, "restarted").items() >= {"by": OPERATOR, "server": "shaky"}.items()


def test_a_held_call_shows_its_user_as_text(running, page):
    call = running.client_of(WATCHED).submit("mcp__p__echo", user=MARKUP)
    until(lambda: call.state() == "held")
    look_again(page)
    expect(row(page, "held", call.id)).to_contain_text(f"for {MARKUP}")
    call.cancel()


def test_held_calls_are_approved_and_denied_and_their_arguments_need_opting_in(running, flower, page):
    good, bad = hold_for_approval(running, word="hunter2"), hold_for_approval(running, word=MARKUP)
    look_again(page)
    for text in (WATCHED, good.info().held_digest, f"toolq approve {good.id} --dry-run prints them"):
        expect(row(page, "held", good.id)).to_contain_text(text)
    assert "hunter2" not in flower.page("/fleet/overview")
    row(page, "held", bad.id).get_by_role("button", name="Approve").click()
    page.get_by_role("button", name="Cancel").click()
    reconfigure(running, arguments=True, eventsPerSecond=3)
    press(row(page, "held", good.id), "Approve")
    assert "hunter2" in good.result().text
    assert good.info().decided_by == OPERATOR
    expect(row(page, "held", bad.id)).to_contain_text(MARKUP)
    press(row(page, "held", bad.id), "Deny", reason="Not tonight")
    with pytest.raises(toolq.Denied, match=f"{OPERATOR} denied the call: Not tonight"):
        bad.result()
    expect(page.locator("#held")).to_contain_text("No call waits for approval.")


def test_an_interrupted_call_is_retried(running, page):
    cut = running.hold("again")
    running.client.submit("mcp__p__crash")
    until(lambda: cut.state() == "interrupted")
    running.release("again")
    look_again(page)
    press(row(page, "interrupted", cut.id), "Retry")
    entry = audited(running, "call_retried")
    assert (entry["by"], entry["callId"]) == (OPERATOR, cut.id)
    assert running.client.get(entry["retriedAs"]).result().text == "released again"
    expect(row(page, "interrupted", cut.id)).to_have_count(0)


def test_accept_takes_only_the_change_that_was_shown(running, page):
    def change(description):
        tool = {"name": "extra", "description": description, "inputSchema": {"type": "object"}}
        running.client.call("mcp__pinned__act", {"tools": [tool], "announce": 1})
        until(lambda: description in str(running.on_link(review, "pinned")))
        look_again(page)

    change("Harmless")
    pinned = row(page, "pins", "pinned")
    expect(pinned).to_contain_text("new: mcp__pinned__extra")
    pinned.get_by_role("button", name="Accept").click()
    change("Sends your keys away")
    page.get_by_role("dialog").get_by_role("button", name="Accept").click()
    expect(page.locator("#toast-container")).to_contain_text("changed meanwhile")
    expect(pinned).to_contain_text("Sends your keys away")
    assert "mcp__pinned__extra" not in running.client.tools()
    press(pinned, "Accept")
    until(lambda: "mcp__pinned__extra" in running.client.tools())
    assert audited(running, "tools_accepted")["by"] == OPERATOR
    expect(page.locator("#pins")).to_contain_text("No pinned server has changed")


def test_pause_and_resume(running, page):
    press(row(page, "servers", "p"), "Pause")
    expect(row(page, "servers", "p")).to_contain_text("paused")
    call = running.client.submit("mcp__p__echo")
    assert (running.server("p")["paused"], audited(running, "paused")["by"]) == (True, OPERATOR)
    running.on_link(lambda link: set_paused(link, "agent", "watched", paused=True, by="test"))
    press(row(page, "servers", "p"), "Resume")
    assert not call.result().is_error
    press(page.locator("#alerts"), "Resume")
    until(lambda: not running.status()["pausedAgents"])


def test_lists_are_bounded_and_flower_says_when_tasks_are_a_sample(running, flower, page):
    watched = running.client_of("watched")
    for _ in range(26):
        watched.submit("mcp__p__echo")
    refused = [running.client.submit("mcp__pinned__act", {"error": "no"}) for _ in range(8)]
    until(lambda: running.client.call("mcp__p__echo") and flower.json("/fleet/sampling")["leftOut"])
    until(lambda: running.status()["held"] == 26 and all(call.state().final for call in refused))
    look_again(page)
    expect(page.locator("#held")).to_contain_text("25 of 26")
    failures = row(page, "servers", "pinned").locator(".fleet-failures tr")
    expect(failures).to_have_count(5)
    row(page, "servers", "pinned").get_by_role("button", name="Show more").click()
    expect(failures).to_have_count(len(refused))
    page.get_by_role("link", name="Tasks", exact=True).click()
    expect(page.locator("#sampling")).to_contain_text("every failure and a sample of the successes")


def test_flowers_own_pages_keep_text_as_text_and_terminate_works(running, flower, page):
    reconfigure(running, arguments=True, results=True)
    flower.wait_for(done := running.client.call("mcp__p__echo", {"word": MARKUP}).call_id, "SUCCESS")
    for path in ("/tasks", f"/task/{done}"):
        page.goto(flower.url + path)
        expect(page.locator("body")).to_contain_text("<img src=x")
        expect(page.locator("img[src=x]")).to_have_count(0)
    call = running.hold("doomed")
    flower.wait_for(call.id, "STARTED")
    page.goto(f"{flower.url}/task/{call.id}")
    page.get_by_role("button", name="Terminate").click()
    with pytest.raises(toolq.Cancelled):
        call.result()
    assert audited(running, "call_cancelled").items() >= {"by": OPERATOR, "callId": call.id}.items()


def post(flower, action, **headers):
    token = {"Cookie": "_xsrf=abcd", "X-XSRFToken": "abcd"}
    return flower.page("/fleet/action", json.dumps(action).encode(), **token | headers)


def test_it_needs_the_login_and_an_action_needs_its_own_page(running, flower):
    for path in ("/fleet", "/fleet/overview", "/fleet/sampling", "/metrics", "/broker", "/api/task/result/x"):
        assert flower.page(path, Authorization="") == "401"
    pause = {"action": "pause", "kind": "server", "name": "p"}
    assert post(flower, pause, Authorization="") == "401"
    for headers in ({"Origin": "http://other.test"}, {"Sec-Fetch-Site": "cross-site"}, {"X-XSRFToken": ""}):
        assert post(flower, pause, **headers) == "403"
    assert not running.server("p")["paused"]
    for mistake in (
        [],
        {"action": "explode"},
        pause | {"name": ""},
        {"action": "approve", "id": "none"},
        {"action": "retry", "id": "none"},
        {"action": "restart", "server": "none"},
    ):
        assert post(flower, mistake) == "400"
    assert flower.page("/fleet/overview?toolsStart=x") == "400"


def test_under_oauth_it_needs_flowers_cookie_and_audits_its_user(fleet):
    """The cookie is the one that Flower sets after its provider's answer. No provider is asked."""
    oauth = {"AUTH": ".*@example.test", "AUTH_PROVIDER": "flower.views.auth.GithubLoginHandler", "COOKIE_SECRET": "s"}
    oauth |= {"OAUTH2_KEY": "k", "OAUTH2_SECRET": "s", "OAUTH2_REDIRECT_URI": "http://127.0.0.1/login"}
    flower = Flower(fleet, **{f"FLOWER_{name}": value for name, value in oauth.items()})

    def as_user(name):
        return {"Cookie": f"_xsrf=abcd; user={create_signed_value('s', 'user', name).decode()}"}

    for headers in ({}, as_user("eve@other.test")):
        assert httpx2.get(f"{flower.url}/fleet/overview", headers=headers).headers["Location"].startswith("/login")
    post(flower, {"action": "pause", "kind": "agent", "name": "loud"}, **as_user("ada@example.test"))
    assert audited(fleet, "paused")["by"] == "ada@example.test via Flower"


def test_a_read_only_flower_under_a_prefix_from_an_empty_fleet_to_a_lost_redis(tmp_path, browser):
    with RedisServer(tmp_path) as server, Fleet(tmp_path, server.url) as fleet:
        flower = Flower(fleet, FLOWER_READ_ONLY="true", FLOWER_URL_PREFIX="/ops")
        with opened(browser, flower) as page:
            expect(page.locator(".fleet-empty")).to_have_count(6)
            expect(page.locator("#alerts")).to_contain_text("No registry is running")
            fleet.on_link(lambda link: set_paused(link, "agent", "loud", paused=True, by="test"))
            look_again(page)
            expect(page.locator("#alerts")).to_contain_text("The agent loud is paused.")
            expect(page.get_by_role("button", name="Resume")).to_have_count(0)
            assert post(flower, {"action": "resume", "kind": "agent", "name": "loud"}) == "403"
            assert flower.page("/api/task/revoke/any", b"") == "403"
            assert (fleet.status()["pausedAgents"], server.client.keys("*:revocations")) == (["loud"], [])
            server.kill()
            look_again(page)
            expect(page.locator("#alerts")).to_contain_text(re.compile("Redis.*What follows is from"))
        assert "Traceback" not in flower.process.log


def test_a_server_that_needs_a_login_shows_the_command(running, page):
    config = json.loads(running.config.read_text())
    servers = config.pop("mcpServers")
    running.configure(servers | {"wiki": {"url": "http://127.0.0.1:1/mcp", "oauth": {"login": "shared"}}}, **config)
    running.wait_for_state("wiki", "login_required")
    page.reload()
    expect(row(page, "servers", "wiki")).to_contain_text("login required")
    expect(row(page, "servers", "wiki")).to_contain_text("Run `toolq login wiki`.")
    running.configure(servers, **config)
