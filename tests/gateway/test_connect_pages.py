"""A connect link's pages, in Chromium, on a phone's screen and with JavaScript off."""

import re
import secrets

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

import toolq
from tests.support.browsing import browser as browser
from tests.support.connecting import connecting_fleet
from tests.support.servers.remote import Handler, Local, serving
from tests.support.waiting import PATIENCE
from toolq_gateway.connect import pages
from toolq_gateway.connect.links import ConnectLink

PHONE = {"width": 320, "height": 640}


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with connecting_fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        yield fleet


@pytest.fixture
def user():
    return f"ann-{secrets.token_hex(4)}@example.com"


@pytest.fixture
def page(browser):
    with browser.new_context(viewport=PHONE, java_script_enabled=False) as context:
        context.set_default_timeout(PATIENCE * 1000)
        yield context.new_page()


def link_for(gateway, server, user):
    """It names localhost, and the issuers 127.0.0.1. So the browser treats them as other sites, as it would in use."""
    with toolq.Client(gateway.url.replace("127.0.0.1", "localhost"), token="token-of-assistant") as app:
        return app.connect_link(server, user=user)


def sign_in(page, account, button="Allow"):
    page.get_by_label("Account").fill(account)
    page.get_by_role("button", name=button).click()


def expect_heading(page, text):
    expect(page.get_by_role("heading")).to_have_text(text)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_a_person_signs_in_enters_secrets_and_logs_in(running, page, user):
    page.goto(link_for(running.checking, "both", user))
    expect(page.get_by_role("definition")).to_have_text([user, "both", "assistant"])
    page.get_by_role("button", name=f"Sign in at 127.0.0.1:{running.people.server_port}").click()
    sign_in(page, user)
    page.get_by_label("key").fill("k3y")
    page.get_by_label("team").fill("blue")
    page.get_by_role("button", name="Continue").click()
    page.get_by_role("link", name=f"Log in at 127.0.0.1:{running.crm.issuer.server_port}").click()
    sign_in(page, "ann at both")
    expect_heading(page, "both is connected")
    assert running.client_of("assistant").call("mcp__both__whoami", user=user).text == "ann at both"


def test_the_wrong_person_can_sign_in_again_as_the_right_one(running, page, user):
    page.goto(link_for(running.checking, "crm", user))
    page.get_by_role("button").click()
    sign_in(page, "bob@example.com")
    expect_heading(page, "This link is for someone else")
    page.get_by_role("button", name="Sign in with another account").click()
    sign_in(page, user)
    expect_heading(page, "Log in to crm")
    assert running.people.authorizations[-1]["prompt"] == "login"


def test_no_request_tells_another_site_of_the_link(running, page, user):
    requests = []
    page.on("request", lambda request: requests.append(request))
    page.goto(link := link_for(running.checking, "crm", user))
    page.get_by_role("button").click()
    sign_in(page, user)
    page.get_by_role("link").click()
    expect(page.get_by_label("Account")).to_be_visible()
    sent = [f"{each.url} {each.all_headers()}" for each in requests if "//127.0.0.1" in each.url[:20]]
    assert len(sent) >= 3
    assert not any(link.split("/")[-2] in each for each in sent)


def test_a_long_name_with_markup_stays_text_and_fits_the_screen(running, page):
    page.goto(link_for(running.gateway, "code", user := '<img src=x>"{0}' + "w" * 150))
    expect_heading(page, "Connect code")
    expect(page.get_by_role("definition").first).to_have_text(user)
    expect(page.locator("img")).to_have_count(0)


def test_the_pages_own_style_is_allowed_by_its_policy(running, page, user):
    page.goto(link_for(running.gateway, "code", user))
    expect(page.get_by_role("button")).to_have_css("background-color", "rgb(29, 91, 198)")


@given(st.text())
def test_no_name_adds_markup_to_a_page(name):
    def tags(text):
        link, form = ConnectLink("id", text or None, text, text, 0, 0, False), pages.Form(text, text)
        shown = [
            pages.confirmation(link, form, {text: False}, has_login=True, problem=f"{text}."),
            pages.wrong_person(link, form, text),
            pages.try_again(200, text, text, form, f"{text}."),
        ]
        return [re.findall(rb'[<>"]', page.render()) for page in shown]

    assert tags(name) == tags("ann")


class OtherSite(Handler):
    def do_GET(self):
        self.reply(200, self.server.markup.encode(), {"Content-Type": "text/html"})


@pytest.fixture
def other_site():
    with serving(Local(OtherSite)) as site:
        yield site


def test_another_site_cant_frame_a_page(running, page, user, other_site):
    other_site.markup = f'<iframe src="{link_for(running.gateway, "code", user)}"></iframe>'
    page.goto(other_site.url)
    assert [frame.url for frame in page.main_frame.child_frames] == ["chrome-error://chromewebdata/"]


def test_another_site_cant_send_the_form(running, page, user, other_site):
    page.goto(link := link_for(running.gateway, "code", user))
    token = page.locator("[name=form]").get_attribute("value")
    fields = f'<input name="form" value="{token}"><input name="secret:code_token" value="theirs">'
    other_site.markup = f'<form method="post" action="{link}">{fields}<button>Win</button></form>'
    page.goto(other_site.url)
    page.get_by_role("button").click()
    expect_heading(page, "This browser didn't start this")
