"""Flower's Fleet tab, in Chromium."""

import json
import re
from base64 import b64encode

import httpx2
import pytest
from playwright.sync_api import expect

import toolq
from tests.dashboard.test_flower import AGENTS, Flower, reconfigure
from tests.support.browsing import begin, last_toast, layout_faults, look_again, opened, press, row
from tests.support.harness import Fleet, puppet
from tests.support.waiting import until
from toolq_broker.catalog.manifests import read_manifest
from toolq_broker.catalog.pins import review

MARKUP = "<img src=x onerror=alert(1)>"
WATCHED = "<b>watched</b>"
LOGIN = "ada:s\u00fccret"
OPERATOR = "ada via Flower"
PINNED = "billing-reconciliation-production-eu-west-1"
SKILLS = {"first/tidy": "Tidies a <i>desk</i>", "second/tidy": "Loses to the first", "own/tidy": "For one agent"}


def bill(verb):
    return {"name": "bill", "description": f"指定された顧客の請求書を{verb}します。"}


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    folder = tmp_path_factory.mktemp("fleet")
    for path, description in SKILLS.items():
        (folder / path).mkdir(parents=True)
        (folder / path / "SKILL.md").write_text(f"---\nname: tidy\ndescription: {description}\n---\nBody of {path}.\n")
    (folder / "first/tidy/steps.txt").write_text(f"Begin with {MARKUP}")
    tools = [
        {
            "name": "odd",
            "description": f"{MARKUP}\u200b",
            "inputSchema": {"type": "object", "maxProperties": 2**53 + 1},
        },
        {"name": "charge", "description": "Settles an invoice"},
        {"name": "get_invoice"},
    ]
    servers = {
        "p": puppet(script={"tools": tools}),
        PINNED: puppet(pin=True, script={"tools": [bill("作成")]}),
        "shaky": puppet(
            script={"stderr": f"no database {MARKUP}", "failWhile": "outage"},
            reconnect={"initialDelayMs": 600_000, "maxDelayMs": 600_000},
        ),
    }
    skills = [{"path": "first"}, {"path": "second"}, {"path": "own", "scope": "watched"}]
    with Fleet(folder, redis_server) as fleet:
        yield fleet.start(servers, agents=AGENTS | {WATCHED: AGENTS["watched"]}, skills=skills)
        fleet.check_logs()


@pytest.fixture(scope="module")
def flower(running):
    return Flower(running, login=LOGIN, FLOWER_TASKS_COLUMNS="name,uuid,state,args,result")


@pytest.fixture(scope="module")
def shared_page(browser, flower):
    with opened(browser, flower) as page:
        yield page


@pytest.fixture
def page(shared_page, flower):
    """The Fleet tab, with no search, toast or dialog left from an earlier test."""
    if not shared_page.url.endswith("/fleet") or shared_page.locator("dialog[open], .toast").count():
        shared_page.goto(f"{flower.url}/fleet")
    return shared_page


@pytest.fixture
def showing_arguments(running):
    if not running.on_link(read_manifest).policy.flower.arguments:
        reconfigure(running, arguments=True, eventsPerSecond=3)


def audited(fleet, kind):
    """The last entry of this type."""
    return until(lambda: fleet.audit(type=kind))[-1]


def hold_for_approval(fleet, **arguments):
    call = fleet.client_of(WATCHED).submit("mcp__p__echo", arguments)
    until(lambda: call.state() == "held")
    return call


def relist(fleet, *tools):
    before = fleet.on_link(review, PINNED).digest
    fleet.client.call(f"mcp__{PINNED}__act", {"tools": tools, "announce": 1})
    until(lambda: fleet.on_link(review, PINNED).digest != before)


def test_tools_and_skills_can_be_searched_and_their_text_stays_text(page):
    tools = page.locator("#tools")
    expect(tools).to_contain_text("1 to 15 of 26")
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


def test_a_search_ranks_tools_as_the_cli_does_and_outlasts_back(running, page):
    ranked = [tool["name"] for tool in running.json("tools", "invoices")["tools"]]
    assert ranked == ["mcp__p__get_invoice", "mcp__p__charge"]
    page.get_by_label("Search tools").fill("invoices")
    expect(page.locator("#tools .fleet-name")).to_have_text(ranked)
    page.get_by_role("link", name="Broker").click()
    page.go_back()
    expect(page.get_by_label("Search tools")).to_have_value("invoices")
    expect(page.locator("#tools .fleet-name")).to_have_text(ranked)


def test_a_guessed_risk_looks_like_a_guess(page):
    page.get_by_label("Search tools").fill("charge")
    expect(row(page, "tools", "mcp__p__charge")).to_contain_text("read?a guess")
    expect(row(page, "tools", "mcp__p__charge").locator(".text-bg-success")).to_have_count(0)


def test_skills_of_one_name_say_which_agents_get_them(running, page):
    expect(page.locator("#skills td[data-label='Given to']")).to_have_text(
        ["all agents but watched", "shadowed by the one from first", "watched"]
    )
    assert running.client.skills.get("tidy").body.strip() == "Body of first/tidy."
    assert running.client_of("watched").skills.get("tidy").body.strip() == "Body of own/tidy."


def test_a_skill_opens_with_its_body_and_its_files(page):
    page.locator("#skills").get_by_role("link", name="tidy").nth(1).click()
    expect(page.locator("#skill pre")).to_contain_text("Body of second/tidy.")
    page.locator("#skill").get_by_role("link", name="tidy").first.click()
    page.get_by_role("button", name="steps.txt").click()
    expect(page.locator("#skill pre")).to_have_text(f"Begin with {MARKUP}")
    assert not layout_faults(page)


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


def test_by_default_only_the_dialog_shows_a_held_calls_arguments(running, flower, page):
    call = hold_for_approval(running, word="hunter2")
    look_again(page)
    for path in ("/fleet/overview", f"/fleet/data/calls/{call.id}"):
        assert "hunter2" not in json.dumps(flower.json(path))
    dialog = begin(row(page, "held", call.id), "Approve")
    expect(dialog.locator("pre")).to_contain_text("hunter2")
    dialog.get_by_role("button", name="Approve").click()
    assert call.result().structured["arguments"] == {"word": "hunter2"}


@pytest.mark.exhaustive
def test_a_read_only_flower_shows_no_held_calls_arguments(running):
    call, read_only = hold_for_approval(running, word="hunter2"), Flower(running, FLOWER_READ_ONLY="true")
    assert read_only.json(f"/fleet/data/reviews/{call.id}").items() > {"state": "held", "arguments": None}.items()
    read_only.process.stop()
    call.cancel()


def test_after_opting_out_a_held_call_is_denied_here_and_approved_elsewhere(running, flower, page):
    reconfigure(running, arguments=False)
    call = hold_for_approval(running, word="hunter2")
    look_again(page)
    expect(row(page, "held", call.id)).to_contain_text(WATCHED)
    dialog = begin(row(page, "held", call.id), "Approve")
    expect(dialog).to_contain_text(f"can't be approved here. Run toolq approve {call.id}")
    expect(dialog.get_by_role("button")).to_have_text(["Close"])
    for path in ("/fleet/overview", f"/fleet/data/reviews/{call.id}", f"/fleet/data/calls/{call.id}"):
        assert "hunter2" not in json.dumps(flower.json(path))
    assert post(flower, {"action": "approve", "id": call.id, "digest": call.info().held_digest}) == "400"
    dialog.get_by_role("button", name="Close").click()
    press(row(page, "held", call.id), "Deny", reason="Not tonight")
    with pytest.raises(toolq.Denied, match=f"{OPERATOR} denied the call: Not tonight"):
        call.result()
    expect(page.locator("#held")).to_contain_text("No call waits for approval.")


def test_a_dialog_approves_the_call_that_it_shows_though_the_rows_move(running, page, showing_arguments):
    gone, meant, other = (hold_for_approval(running, to=word) for word in ("gone", f"請求 {MARKUP}\u202e", "other"))
    look_again(page)
    dialog = begin(row(page, "held", meant.id), "Approve")
    expect(dialog.locator("pre")).to_have_text(f'{{\n  "to": "請求 {MARKUP}\\u202e"\n}}')
    gone.cancel()
    expect(row(page, "held", gone.id)).to_have_count(0)
    dialog.get_by_role("button", name="Approve").click()
    assert meant.result().structured["arguments"] == {"to": f"請求 {MARKUP}\u202e"}
    assert (meant.info().decided_by, other.state()) == (OPERATOR, "held")
    other.cancel()


def test_arguments_that_are_cut_short_cant_be_approved(running, flower, page, showing_arguments):
    call = hold_for_approval(running, padding="x" * 20_000, to="someone else")
    look_again(page)
    dialog = begin(row(page, "held", call.id), "Approve")
    expect(dialog).to_contain_text("too long to show whole")
    expect(dialog.get_by_role("button")).to_have_text(["Close"])
    assert post(flower, {"action": "approve", "id": call.id, "digest": call.info().held_digest}) == "400"
    assert call.cancel()


def test_a_dialog_says_which_rule_holds_a_call(running, page, showing_arguments):
    call = hold_for_approval(running, card="4111")
    look_again(page)
    expect(begin(row(page, "held", call.id), "Approve")).to_contain_text("A call needs approval when `card` is given.")
    assert call.cancel()


def test_a_decision_that_comes_too_late_says_who_decided(running, page, showing_arguments):
    call = hold_for_approval(running)
    look_again(page)
    dialog = begin(row(page, "held", call.id), "Approve")
    expect(dialog).to_contain_text("runs with exactly these arguments")
    call.deny(by="bob")
    dialog.get_by_role("button", name="Approve").click()
    expect(last_toast(page)).to_contain_text("isn't held: it is failed. It was decided by bob.")


def test_an_interrupted_call_shows_its_arguments_and_is_dismissed(running, page, showing_arguments):
    call = running.interrupt("needs nothing")
    look_again(page)
    expect(row(page, "interrupted", call.id)).to_contain_text('Arguments: {"tag": "needs nothing"}')
    press(row(page, "interrupted", call.id), "Dismiss", reason="The bank has it")
    expect(row(page, "interrupted", call.id)).to_have_count(0)
    expected = {"by": OPERATOR, "callId": call.id, "message": "The bank has it"}
    assert audited(running, "call_dismissed").items() >= expected.items()
    assert running.runs("needs nothing") == 1


def test_a_changed_word_is_readable_and_marked_and_its_server_shows_what_is_withheld(running, page):
    relist(running, bill("削除"))
    look_again(page)
    expect(row(page, "pins", PINNED)).to_contain_text('+  "description": "指定された顧客の請求書を削除します。"')
    expect(row(page, "pins", PINNED).locator("mark")).to_have_text(["作成", "削除"])
    expect(row(page, "servers", PINNED)).to_contain_text("1 withheld")


def test_it_is_usable_on_a_laptop_and_on_a_phone(running, page, showing_arguments):
    call = hold_for_approval(running, note="word " * 100)
    look_again(page)
    expect(row(page, "held", call.id)).to_be_visible()
    expect(page.locator("#servers .fleet-failures, #interrupted tbody, #pins mark").first).to_be_visible()
    assert not layout_faults(page)
    expect(begin(row(page, "held", call.id), "Approve").locator("pre")).to_be_visible()
    assert not layout_faults(page)
    call.cancel()


def test_accept_takes_only_the_change_that_was_shown(running, page):
    relist(running, {"name": "extra", "description": "Harmless"})
    look_again(page)
    pinned = row(page, "pins", PINNED)
    expect(pinned).to_contain_text(f"new: mcp__{PINNED}__extra")
    dialog = begin(pinned, "Accept")
    relist(running, {"name": "extra", "description": "Sends your keys away"})
    dialog.get_by_role("button", name="Accept").click()
    expect(last_toast(page)).to_contain_text("changed meanwhile")
    expect(pinned).to_contain_text("Sends your keys away")
    assert f"mcp__{PINNED}__extra" not in running.client.tools()
    press(pinned, "Accept")
    until(lambda: f"mcp__{PINNED}__extra" in running.client.tools())
    assert audited(running, "tools_accepted")["by"] == OPERATOR
    expect(page.locator("#pins")).to_contain_text("No pinned server has changed")


def test_an_acceptance_that_no_registry_publishes_is_no_success(running, page):
    relist(running, bill("送付"))
    running.registry.stop()
    look_again(page)
    press(row(page, "pins", PINNED), "Accept")
    expect(last_toast(page)).to_contain_text("the tools stay withheld until a registry publishes it")
    expect(last_toast(page)).to_contain_class("text-bg-warning")
    expect(row(page, "pins", PINNED)).to_contain_text("Accepted, but its tools stay withheld")
    running.registry = running.start_registry()
    expect(page.locator("#pins")).to_contain_text("No pinned server has changed")


def test_a_refused_config_is_shown_until_it_is_mended(running, page):
    good = running.config.read_text()
    running.config.write_text(good.replace('"requireApproval"', '"denny"'))
    expect(page.locator("#alerts")).to_contain_text(re.compile("refused by the registry .* \\(did you mean `deny`"))
    running.config.write_text(good)
    expect(page.locator("#alerts")).to_be_empty()


def test_pause_and_resume(running, page):
    press(row(page, "servers", "p"), "Pause")
    expect(row(page, "servers", "p")).to_contain_text("paused")
    call = running.client.submit("mcp__p__echo")
    assert (running.server("p")["paused"], audited(running, "paused")["by"]) == (True, OPERATOR)
    running.set_paused("agent", "watched", True)
    press(row(page, "servers", "p"), "Resume")
    assert not call.result().is_error
    press(page.locator("#alerts"), "Resume")
    until(lambda: not running.status()["pausedAgents"])


def test_every_held_call_can_be_reached_and_says_when_it_expires(running, page):
    ids = {running.client_of("watched").submit("mcp__p__echo").id for _ in range(60)}
    until(lambda: running.status()["held"] == len(ids))
    look_again(page)
    reached = []
    for footer in ("1 to 25 of 60", "26 to 50 of 60", "51 to 60 of 60"):
        if reached:
            page.locator("#held").get_by_role("button", name="Next").click()
        expect(page.locator("#held")).to_contain_text(footer)
        reached += page.locator("#held .fleet-id").all_inner_texts()
    assert sorted(reached) == sorted(ids)
    expect(page.locator("#held td[data-label='Expires']").first).to_have_text(re.compile(r"in (5\d|60) min"))


def test_failures_are_bounded_and_flower_says_when_tasks_are_a_sample(running, flower, page, showing_arguments):
    refused = [running.client.submit(f"mcp__{PINNED}__act", {"error": "no"}) for _ in range(8)]
    until(lambda: running.client.call("mcp__p__echo") and flower.json("/fleet/sampling")["leftOut"])
    until(lambda: all(call.state().final for call in refused))
    look_again(page)
    failures = row(page, "servers", PINNED).locator(".fleet-failures tr")
    expect(failures).to_have_count(5)
    row(page, "servers", PINNED).get_by_role("button", name="Show more").click()
    expect(failures).to_have_count(len(refused))
    page.get_by_role("link", name="Tasks", exact=True).click()
    expect(page.locator("#notices")).to_contain_text("every failure and a sample of the successes")


def test_flowers_own_pages_keep_text_as_text(running, flower, page):
    reconfigure(running, arguments=True, results=True)
    flower.wait_for(done := running.client.call("mcp__p__echo", {"word": f"{MARKUP} 請求"}).call_id, "SUCCESS")
    for path in ("/tasks", f"/task/{done}"):
        page.goto(flower.url + path)
        expect(page.locator("body")).to_contain_text(f'"word": "{MARKUP} 請求"')
        expect(page.locator("img[src=x]")).to_have_count(0)


def test_a_workers_page_offers_only_the_control_that_applies(running, flower, page):
    [worker] = running.status()["workers"]
    until(lambda: flower.page(f"/worker/{worker['name']}") != "404")
    page.goto(f"{flower.url}/worker/{worker['name']}")
    expect(page.locator("main :is(button, input)")).to_have_text(["Shut Down"])
    with page.expect_event("dialog") as question:
        page.once("dialog", lambda dialog: dialog.dismiss())
        page.get_by_role("button", name="Shut Down").click()
    assert question.value.message == "Shut this worker down?"
    assert not running.client.call("mcp__p__echo").is_error
    assert not running.audit(type="worker_shut_down")


@pytest.mark.parametrize("login", ["ada:\u00fc".encode(), "ada:\u00fc".encode("latin-1"), "\u00fc:".encode()])
def test_a_wrong_login_beyond_ascii_gets_the_prompt(flower, login):
    for path in ("/fleet", "/workers", "/tasks"):
        reply = httpx2.get(flower.url + path, headers={"Authorization": b"Basic " + b64encode(login)})
        assert (reply.status_code, reply.headers["WWW-Authenticate"]) == (401, 'Basic realm="flower"')


def post(flower, action, **headers):
    token = {"Cookie": "_xsrf=abcd", "X-XSRFToken": "abcd"}
    return flower.page("/fleet/action", json.dumps(action).encode(), **token | headers)


def test_it_needs_the_login_and_an_action_needs_its_own_page(running, flower):
    for path in ("/fleet", "/fleet/overview", "/fleet/sampling", "/metrics", "/broker", "/api/task/result/x"):
        assert flower.page(path, Authorization="") == "401"
    for path in ("calls", "calls/x", "agents", "skills/tidy"):
        assert (
            flower.page(f"/fleet/{path}", Authorization="")
            == flower.page(f"/fleet/data/{path}", Authorization="")
            == "401"
        )
    for path in ("/", "/task/x", "/fleet/data/reviews/x", "/fleet/data/notices"):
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
        {"action": "dismiss", "id": "none"},
        {"action": "cancel", "id": "none"},
        {"action": "restart", "server": "none"},
    ):
        assert post(flower, mistake) == "400"
    assert flower.page("/fleet/overview?toolsStart=x") == "400"


def test_a_server_that_needs_a_login_shows_the_command(running, page):
    config = json.loads(running.config.read_text())
    servers = config.pop("mcpServers")
    running.configure(servers | {"wiki": {"url": "http://127.0.0.1:1/mcp", "oauth": {"login": "shared"}}}, **config)
    running.wait_for_state("wiki", "login_required")
    page.reload()
    expect(row(page, "servers", "wiki")).to_contain_text("login required")
    expect(row(page, "servers", "wiki")).to_contain_text("Run `toolq login wiki`.")
    running.configure(servers, **config)
