"""Flower as the manual deploys it: behind nginx with TLS, under a prefix, with a login at an OAuth provider."""

import re
import secrets
import ssl
from urllib.parse import parse_qsl, urlencode

import httpx2
import pytest
import trustme
from playwright.sync_api import expect

from tests.dashboard.test_flower import AGENTS, Flower
from tests.support.balancer import nginx
from tests.support.browsing import last_toast, new_page, press
from tests.support.harness import ROOT, Fleet, puppet
from tests.support.ports import free_port
from tests.support.servers.oauth_issuer import KeepAliveHandler
from tests.support.servers.remote import Local, serving
from tests.support.waiting import until


class Provider(KeepAliveHandler):
    """The three pages of Okta that Flower uses. Whoever signs in names their own address."""

    def do_GET(self):
        path, _, query = self.path.partition("?")
        given, emails = dict(parse_qsl(query)), self.server.emails
        if path == "/v1/userinfo":
            email = emails[self.headers["Authorization"].removeprefix("Bearer ")]
            self.reply_json({"email": email, "email_verified": True})
        elif path != "/v1/authorize":
            self.reply(404)
        elif "email" in given:
            emails[code := secrets.token_hex()] = given["email"]
            answer = urlencode({"code": code, "state": given["state"]})
            self.reply(302, headers={"Location": f"{given['redirect_uri']}?{answer}"})
        else:
            kept = "".join(f'<input type="hidden" name="{name}" value="{given[name]}">' for name in given)
            self.reply(200, f'<form>{kept}<input name="email"></form>'.encode(), {"Content-Type": "text/html"})

    def do_POST(self):
        form = dict(parse_qsl(self.read_body().decode()))
        assert (self.path, form["client_id"], form["client_secret"]) == ("/v1/token", "flower", "its secret")
        self.server.emails[token := secrets.token_hex()] = self.server.emails.pop(form["code"])
        self.reply_json({"access_token": token})


def manuals_example(language, containing):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/flower.md").read_text(), re.DOTALL)
    return next(block for block in blocks if containing in block)


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    folder, authority, port = tmp_path_factory.mktemp("fleet"), trustme.CA(), free_port()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "ops.pem")
    certificate.private_key_pem.write_to_path(folder / "ops.key")
    with Fleet(folder, redis_server) as fleet, serving(Local(Provider)) as provider:
        fleet.start({"p": puppet()}, agents=AGENTS, flower={"arguments": True})
        provider.emails, fleet.ports, fleet.site = {}, (port, provider.server_port), f"https://127.0.0.1:{port}"
        authority.configure_trust(trust := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        fleet.https = fleet.enter_context(httpx2.Client(base_url=fleet.site, verify=trust, trust_env=False))
        variables = dict(re.findall(r"export (FLOWER_\w+)='?([^'\n]*)", manuals_example("sh", "OKTA")))
        variables |= {
            "FLOWER_OAUTH2_OKTA_BASE_URL": provider.url,
            "FLOWER_OAUTH2_REDIRECT_URI": f"{fleet.site}/flower/login",
        }
        flower = Flower(fleet, **variables | {"FLOWER_OAUTH2_KEY": "flower", "FLOWER_OAUTH2_SECRET": "its secret"})
        server = manuals_example("nginx", "proxy_pass").replace("/etc/ssl", str(folder))
        server = server.replace("listen 443", f"listen 127.0.0.1:{port}").replace(":5555", f":{flower.port}")
        with nginx(folder, port, server):
            yield fleet
        fleet.check_logs()


@pytest.fixture
def page(running, browser):
    # Chromium can't be given an authority. `running.https` checks the certificate.
    with new_page(browser, *running.ports, ignore_https_errors=True) as page:
        yield page


def sign_in(page, address, email):
    page.goto(address)
    page.get_by_role("textbox").fill(email)
    page.keyboard.press("Enter")


def held_call(fleet):
    call = fleet.client_of("watched").submit("mcp__p__echo", {"order": 17})
    until(lambda: call.state() == "held")
    return call


def test_a_link_to_a_call_leads_through_the_login_to_an_approval_in_that_name(running, page):
    call = held_call(running)
    sign_in(page, f"{running.site}/flower/fleet/calls/{call.id}", "ada@example.com")
    press(page.locator("#call"), "Approve")
    assert call.result().text == '{"order": 17}'
    assert call.info().decided_by == "ada@example.com via Flower"
    assert all(cookie["secure"] for cookie in page.context.cookies(running.site))


@pytest.mark.exhaustive
def test_the_bare_address_leads_to_the_fleet_tab_and_its_links_stay_on_the_site(running, page):
    sign_in(page, f"{running.site}/flower", "ada@example.com")
    expect(page.locator("#summary")).to_contain_text("1 of 1")
    assert page.url == f"{running.site}/flower/fleet"
    page.get_by_role("link", name="Workers").click()
    expect(page.locator("#workers-table")).to_contain_text("Online")
    page.get_by_role("link", name="Agents").click()
    expect(page.locator("#agents")).to_contain_text("watched")


@pytest.mark.exhaustive
def test_an_account_that_isnt_allowed_is_turned_away(running, page):
    sign_in(page, f"{running.site}/flower/fleet", "eve@other.test")
    expect(page.locator("main")).to_contain_text("Access denied")
    assert page.request.get(f"{running.site}/flower/fleet/overview", max_redirects=0).status == 302


@pytest.mark.exhaustive
def test_once_the_login_has_expired_a_page_says_so_and_an_action_does_nothing(running, page):
    sign_in(page, f"{running.site}/flower/fleet", "ada@example.com")
    expect(page.locator("#summary")).to_contain_text("1 of 1")
    page.context.clear_cookies(name="user")
    expect(page.locator("#alerts")).to_contain_text("the login has expired")
    press(page.locator("#servers"), "Pause")
    expect(last_toast(page)).to_contain_text("Nothing was done")
    assert not running.server("p")["paused"]


@pytest.mark.parametrize("path", ["fleet", "fleet/overview", "fleet/data/calls", "metrics", "api/tasks"])
def test_without_a_login_everything_leads_to_it(running, path):
    assert running.https.get(f"/flower/{path}").headers["Location"].startswith("/flower/login?")
