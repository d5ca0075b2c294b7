"""A login that the fleet shares, on two workers."""

from tests.support.logins import login_command
from tests.support.servers.oauth_issuer import sign_in, visit
from tests.support.servers.protected import protected_server


def test_a_bare_url_needs_a_login_and_connects_after_it(fleet):
    with protected_server() as server:
        fleet.configure({"wiki": server.entry()})
        fleet.start_worker(), fleet.start_registry()
        assert "toolq login wiki" in fleet.wait_for_state("wiki", "login_required")["lastError"]
        with login_command(fleet, "wiki") as command:
            assert "logged in" in visit(sign_in(command.url, "ann")).text
            assert command.wait() == 0
        assert fleet.client.call("mcp__wiki__whoami").text == "ann"
