"""The pages at /approvals, in Chromium, on a phone's screen and with JavaScript off."""

import json
import time

import httpx2
import pytest
from playwright.sync_api import expect

from tests.gateway.test_approvals import LEAD
from tests.gateway.test_approvals import running as running
from tests.gateway.test_approvals import shared as shared
from tests.gateway.test_connect_pages import expect_heading, sign_in
from tests.gateway.test_connect_pages import other_site as other_site
from tests.gateway.test_connect_pages import page as page
from tests.support.approving import SERVERS
from tests.support.browsing import browser as browser
from tests.support.waiting import until

SIGN_IN = "Sign in to approve calls"


def url_of(gateway, call=None):
    """It names localhost, so that the issuers and other sites on 127.0.0.1 are foreign to the browser."""
    return f"http://localhost:{gateway.port}/approvals" + (f"/{call.id}" if call else "")


def press(page, label):
    page.get_by_role("button", name=label).click()


def open_with(page, url, token="token-of-staff"):
    page.goto(url)
    page.get_by_label("Your token").fill(token)
    press(page, "Sign in with the token")


def test_the_page_says_which_rule_holds_a_call(running, page):
    open_with(page, url_of(running.gateway, running.held("junior", count=6)))
    expect(page.get_by_text("<b>Large</b>. A call needs approval unless `count` is a number")).to_be_visible()


def test_staff_find_a_call_in_the_list_and_approve_it(running, page):
    call, hidden = running.held(user="bob", amount=10**30), running.held(tool="mcp__bank__echo")
    open_with(page, url_of(running.gateway))
    expect(page.get_by_role("listitem")).to_contain_text(["clerk, for bobExpires in 59 minutes"])
    assert hidden.id not in page.content()
    page.get_by_role("link", name="mcp__shop__echo").click()
    assert json.loads(page.locator("pre").inner_text()) == {"tag": call.tag, "amount": 10**30}
    press(page, "Approve")
    expect_heading(page, "Approved")
    assert (call.result().is_error, call.info().decided_by) == (False, "agent staff")
    page.goto(url_of(running.gateway, call))
    expect(page.get_by_text("It has run.")).to_be_visible()


def test_a_link_to_a_call_leads_there_after_a_sign_in_at_the_issuer(running, page):
    page.goto(url_of(running.gateway, call := running.held()))
    press(page, "Sign in at")
    sign_in(page, LEAD)
    page.get_by_label("Reason").fill("Not today")
    press(page, "Deny")
    expect_heading(page, "Denied")
    assert call.info().message == f"{LEAD} (agent office) denied the call: Not today."


def test_an_account_at_the_issuer_that_no_approvers_names_is_refused(running, page):
    page.goto(url_of(running.gateway))
    press(page, "Sign in at")
    sign_in(page, "bob@example.com")
    expect(page.get_by_role("alert")).to_contain_text("isn't among any agent's `approvers`")


def test_a_sign_in_is_of_no_use_to_another_browser(running, page, browser):
    page.goto(url_of(running.gateway))
    press(page, "Sign in at")
    with browser.new_context() as other:
        (elsewhere := other.new_page()).goto(page.url)
        sign_in(elsewhere, LEAD)
        expect(elsewhere.get_by_role("alert")).to_have_text("This browser didn't start that sign-in.")


@pytest.mark.parametrize(("token", "told"), [("wrong", "The token is refused"), ("token-of-clerk", "no `approves`")])
def test_a_token_that_cant_approve_is_told_why(running, page, token, told):
    open_with(page, url_of(running.gateway), token)
    expect(page.get_by_role("alert")).to_contain_text(told)


def test_ones_own_call_has_no_arguments_and_no_buttons(running, page):
    open_with(page, url_of(running.gateway, running.held(user=LEAD)), running.token_of("office", LEAD))
    expect_heading(page, "You can't decide on this call")
    expect(page.locator("pre, button")).to_have_count(0)


def test_arguments_stay_text_and_show_what_is_invisible(running, page):
    call = running.held(user="<i>" + "w" * 150, note="<img src=x>返金\u200b\u202e\x7f" + "w" * 300)
    open_with(page, url_of(running.gateway, call))
    expect_heading(page, "Approve this call?")
    expect(page.locator("pre")).to_contain_text(r"<img src=x>返金\u200b\u202e\x7f")
    expect(page.locator("img, i")).to_have_count(0)


def test_arguments_that_are_cut_short_cant_be_approved(running, page):
    open_with(page, url_of(running.gateway, call := running.held(note="word " * 21_000)))
    expect(page.get_by_role("alert")).to_contain_text("cut short")
    expect(page.get_by_role("button")).to_have_text(["Deny"])
    form = {name: page.locator(f"[name={name}]").input_value() for name in ("form", "digest")}
    assert "cut short" in page.request.post(page.url, form=form | {"step": "approve"}).text()
    assert call.state() == "held"


def test_a_decision_that_comes_second_says_so(running, page):
    open_with(page, url_of(running.gateway, call := running.held()))
    expect_heading(page, "Approve this call?")
    running.at_gateway("ann").get(call.id).deny()
    press(page, "Approve")
    expect_heading(page, "Your decision had no effect")
    expect(page.get_by_text("It was denied by agent ann.")).to_be_visible()


def test_a_form_holds_only_for_its_own_call(running, page):
    call, other = running.held(), running.held()
    open_with(page, url_of(running.gateway, other))
    for form in ("", page.locator("[name=form]").input_value()):
        fields = {"form": form, "step": "approve", "digest": call.info().held_digest}
        assert page.request.post(url_of(running.gateway, call), form=fields).status == 403
    assert call.state() == "held"


def test_another_site_cant_frame_the_page(running, page, other_site):
    open_with(page, url := url_of(running.gateway, running.held()))
    other_site.markup = f'<iframe src="{url}"></iframe>'
    page.goto(other_site.url)
    assert page.frames[1].url.startswith("chrome-error:")


def test_the_token_is_in_no_url_cookie_or_log(running, page):
    urls, token = [], running.token_of("office", LEAD)
    page.on("request", lambda request: urls.append(request.url))
    open_with(page, url_of(running.gateway), token)
    expect_heading(page, "Held calls")
    cookies = page.context.cookies()
    assert [cookie["httpOnly"] for cookie in cookies] == [True, True]
    assert token.split(".")[2] not in f"{urls} {cookies} {running.gateway.log} {page.content()}"


def test_signing_out_ends_the_session(running, page):
    open_with(page, url_of(running.gateway))
    press(page, "Sign out")
    expect_heading(page, SIGN_IN)


@pytest.mark.exhaustive
def test_a_session_ends_with_its_jwt(running, page):
    # The gateway allows 30 s for clocks that differ.
    open_with(page, url_of(running.gateway), running.token_of("office", LEAD, exp=time.time() - 25))
    expect_heading(page, "Held calls")
    until(lambda: SIGN_IN in page.request.get(page.url).text())


@pytest.mark.exhaustive
def test_a_session_ends_when_its_token_leaves_the_config(running, page):
    config = running.configure(SERVERS, running.folder / "rotating.json", **running.settings())
    open_with(page, url_of(running.start_gateway(config=config)))
    expect_heading(page, "Held calls")
    running.configure(SERVERS, config, **running.settings(staff={"token": "a-new-token"}))
    until(lambda: SIGN_IN in page.request.get(page.url).text())


@pytest.mark.exhaustive
def test_every_call_can_be_reached_by_paging(running, page):
    for _ in range(26):
        last = running.held()
    open_with(page, url_of(running.gateway))
    expect(page.get_by_role("listitem")).to_have_count(25)
    page.get_by_role("link", name="Later calls").click()
    expect(page.get_by_role("listitem")).to_contain_text([last.id[:8]])


def test_a_visitor_who_hasnt_signed_in_cant_tell_whether_a_call_exists(running):
    call = running.held()
    with httpx2.Client(trust_env=False) as visitor:
        real, unknown = (visitor.get(f"{running.gateway.url}/approvals/{each}") for each in (call.id, "none"))
    assert (real.status_code, unknown.status_code, "mcp__shop" in real.text) == (200, 200, False)
