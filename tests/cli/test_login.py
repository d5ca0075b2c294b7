"""`toolq login`, `logout` and `logins`, and what other commands say of a missing login."""

import json
import socket
import sys

import pytest

from tests.cli.test_up import Stack
from tests.support.harness import Fleet
from tests.support.logins import await_login_required, hosting_protected, log_in, login_command
from tests.support.ports import free_port
from tests.support.servers.oauth_issuer import sign_in, visit
from tests.support.servers.protected import protected_server
from tests.support.waiting import PATIENCE, until
from toolq_broker.credentials import logins, user_secrets
from toolq_cli.callback import parameter


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with Fleet(tmp_path_factory.mktemp("login"), redis_server) as fleet:
        yield fleet.start({})
        fleet.check_logs()


@pytest.fixture
def wiki(running):
    with hosting_protected(running) as server:
        await_login_required(running, server.name)
        yield server


def ending(command, paste=None):
    """Its exit status and its stderr. Its stdout must have had only the URL."""
    command.stdin.write(paste or "")
    command.stdin.close()
    assert command.stdout.read() == ""
    return command.wait(PATIENCE), command.stderr.read()


def test_after_a_login_in_a_browser_the_next_call_works(running, wiki):
    with login_command(running, wiki.name, "--by", "ada") as command:
        assert f"toolq is logged in to {wiki.name}." in visit(sign_in(command.url, "ann")).text
        assert command.wait(PATIENCE) == 0
    assert running.client.call(wiki.tool("whoami")).text == "ann"
    assert running.audit(type="logged_in", server=wiki.name, by="ada")


def test_it_opens_the_browser(running, wiki, tmp_path):
    wiki.issuer.signs_in = "ann"
    browser = tmp_path / "browser"
    browser.write_text(f"#!{sys.executable} -S\nimport sys, urllib.request as r\n")
    with browser.open("a") as script:
        script.write("r.build_opener(r.ProxyHandler({})).open(sys.argv[1])\nprint('a browser chatters')\n")
    browser.chmod(0o700)
    with login_command(running, wiki.name, env={"BROWSER": str(browser)}) as command:
        assert ending(command)[0] == 0


def test_the_address_can_be_pasted_and_a_wrong_one_is_asked_for_again(running, wiki):
    with login_command(running, wiki.name) as command:
        status, said = ending(command, f"http://[wrong\n  {sign_in(command.url, 'ann')} \n")
    assert status == 0
    assert "That isn't this login's address" in said


@pytest.mark.exhaustive
def test_a_stray_request_does_not_end_the_login(running, wiki):
    with login_command(running, wiki.name) as command:
        address = sign_in(command.url, "ann")
        assert visit(address.replace("state=", "state=other")).status_code == 404
        with socket.create_connection(("127.0.0.1", int(address.split("/")[2].partition(":")[2]))):  # as browsers do
            visit(address)
            status, said = ending(command)
    assert status == 0
    assert "Traceback" not in said


def test_a_declined_login_fails_in_the_terminal_and_in_the_browser(running, wiki):
    with login_command(running, wiki.name) as command:
        assert "has failed" in visit(sign_in(command.url, "ann", decline=True)).text
        status, said = ending(command)
    assert status == 1
    assert said.endswith("denied: The login was declined at the issuer.\n")


def test_a_registered_client_gets_its_fixed_port(running):
    port = free_port()
    with hosting_protected(running, {"oauth": {"clientId": "ours", "callbackPort": port}}) as server:
        server.issuer.add_client("ours", redirect_uris=[f"http://localhost:{port}/callback"])
        with login_command(running, server.name) as command:
            visit(sign_in(command.url, "ann"))
            assert ending(command)[0] == 0


@pytest.mark.exhaustive
def test_a_redirect_uri_elsewhere_needs_a_pasted_address(running):
    oauth = {"clientId": "ours", "redirectUri": "https://app.example.test/done"}
    with hosting_protected(running, {"oauth": oauth}) as server:
        server.issuer.add_client("ours")
        with login_command(running, server.name) as command:
            assert parameter(command.url, "redirect_uri") == oauth["redirectUri"]
            status, said = ending(command)
    assert status == 2
    assert "needs the browser's address on stdin" in said


@pytest.mark.exhaustive
def test_a_user_is_refused_for_a_shared_login(running, wiki):
    done = running.run("login", wiki.name, "--user", "ann", "--no-browser")
    assert (done.returncode, done.stdout) == (1, "")
    assert "All users share one login" in done.stderr


@pytest.mark.exhaustive
def test_without_the_key_it_says_so(running, wiki):
    done = running.run("login", wiki.name, "--no-browser", env={"TOOLQ_SECRET_KEY": ""})
    assert done.returncode == 2
    assert "Set TOOLQ_SECRET_KEY" in done.stderr


def test_logout_revokes_and_the_server_needs_a_login_again(running, wiki):
    log_in(running, wiki.name, "ann")
    running.wait_for(wiki.name)
    assert "The issuer has revoked the tokens." in running.run("logout", wiki.name, "--by", "ada").stderr
    assert wiki.issuer.grants[0].is_revoked
    assert "lost" not in await_login_required(running, wiki.name)
    assert running.audit(type="logged_out", server=wiki.name, by="ada")


def test_logout_says_that_an_issuer_that_is_down_revoked_nothing(running, wiki):
    log_in(running, wiki.name, "ann")
    wiki.issuer.is_down = True
    assert "were not revoked: the issuer is down, or refused." in running.run("logout", wiki.name).stderr
    assert running.on_vault(logins.log_out, wiki.name, None) is None


def test_logout_says_when_an_issuer_cannot_revoke(running, wiki):
    wiki.issuer.revokes = False
    log_in(running, wiki.name, "ann")
    assert "no revocation" in running.on_vault(logins.log_out, wiki.name, None).why_not_revoked


def test_a_login_to_a_removed_server_can_be_deleted(running, wiki):
    log_in(running, wiki.name, "ann")
    running.configure({})
    until(lambda: not running.server(wiki.name))
    assert running.on_vault(logins.log_out, wiki.name, None).why_not_revoked == "no worker serves the server"


def test_logins_lists_a_users_logins_and_the_names_of_their_secrets(running):
    with hosting_protected(running, {"oauth": {"login": "user"}}) as server:
        log_in(running, server.name, "ann", user="ann")
        log_in(running, server.name, "bob", user="bob")
        running.on_vault(user_secrets.set_secret, "code_token", "ann", "her-own-value", by="ada")
        output = running.run("logins", "--user", "ann", "--json").stdout
    (login,), (secret,) = json.loads(output).values()
    assert {"server": server.name, "user": "ann", "state": "active", "scopes": ["read"]}.items() <= login.items()
    assert secret == {"name": "code_token", "user": "ann", "state": "active", "reason": None}
    assert not any(hidden in output for hidden in ("her-own-value", *server.issuer.issued))


@pytest.mark.parametrize("command", ["status", "doctor", "logins", "tools"])
def test_other_commands_name_the_one_to_run(running, wiki, command):
    done = running.run(command)
    assert f"Run `toolq login {wiki.name}`." in done.stdout + done.stderr


@pytest.mark.exhaustive
def test_the_stack_becomes_ready_and_connects_after_a_login(tmp_path):
    stack = Stack(tmp_path)
    with protected_server() as server:
        stack.config.write_text(json.dumps({"mcpServers": {"wiki": server.entry()}}))
        with stack.start() as up:
            assert "wiki: login_required: The server needs a login. Run `toolq login wiki`." in up.log
            with login_command(stack, "wiki") as command:
                assert ending(command, sign_in(command.url, "ann"))[0] == 0
            assert stack.run("call", "mcp__wiki__whoami").stdout == "ann\n"
            assert up.stop() == 0
