"""A sandbox's network. Every host here is a listener of these tests, on loopback."""

import ipaddress

import pytest

from tests.support.harness import Fleet
from tests.support.matrix import exhaustive
from tests.support.ports import free_port
from tests.support.sandboxes import Site, confined, inside
from tests.support.servers.remote import Proxy, SocksProxy, serving
from tests.support.waiting import until
from toolq_worker.sandbox import destinations
from toolq_worker.sandbox.proxy import MOST_CONNECTIONS

CLOSED_PORT = free_port()


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with Fleet(tmp_path_factory.mktemp("network"), redis_server) as fleet:
        fleet.site, fleet.other = (fleet.enter_context(serving(Site())) for _ in range(2))
        fleet.env["NO_PROXY"] = "localhost,127.0.0.1"
        port = fleet.site.port
        servers = {
            "none": confined(),
            "all": confined({"network": "all"}),
            "s": confined({"network": [f"127.0.0.1:{port}", f"127.0.0.1:{CLOSED_PORT}"]}),
            "named": confined({"network": [f"localhost:{port}"]}),
            "public": confined({"network": [f"*:{fleet.other.port}"]}),
        }
        yield fleet.start(servers)
        fleet.check_logs()


def get(fleet, url, server="s"):
    return inside(fleet, f"import urllib.request\nurllib.request.urlopen({url!r}).read().decode()", server)


def connect(fleet, server):
    return inside(fleet, f"socket.create_connection(('127.0.0.1', {fleet.site.port})).close()", server)


def ask_proxy(fleet, request, server="s"):
    code = f"""
with socket.create_connection(("127.0.0.1", 3128)) as proxy:
    proxy.sendall({request.encode()!r})
    reply = proxy.makefile().read()
reply"""
    return inside(fleet, code, server)


@pytest.mark.parametrize("server", ["none", "s"])
def test_the_machines_loopback_is_out_of_reach(running, server):
    assert connect(running, server).startswith("ConnectionRefusedError")


def test_all_includes_the_machines_loopback(running):
    assert connect(running, "all") is None


def test_a_listed_address_is_reached_through_the_proxy(running):
    assert get(running, f"{running.site.url}/page?a=1") == "hello from /page?a=1"


def test_a_listed_name_is_reached_through_the_proxy(running):
    assert get(running, f"http://LocalHost:{running.site.port}", "named") == "hello from /"


def test_a_large_body_passes_both_ways(running):
    code = f"import urllib.request\nbody = os.urandom(3_000_000)\nurllib.request.urlopen('{running.site.url}', body)"
    assert inside(running, f"{code}.read() == body") is True


def test_a_tunnel_carries_what_was_sent_with_its_request(running):
    reply = ask_proxy(running, f"CONNECT 127.0.0.1:{running.site.port} HTTP/1.1\r\n\r\nGET /early HTTP/1.0\r\n\r\n")
    assert reply.endswith("hello from /early")


def test_a_request_cant_name_another_site_on_the_same_address(running):
    ask_proxy(running, f"GET {running.site.url}/ HTTP/1.1\r\nHost: other.invalid\r\nProxy-Connection: keep\r\n\r\n")
    assert running.site.requests[-1] == {"Host": f"127.0.0.1:{running.site.port}", "Connection": "close"}


def test_another_port_is_refused_and_logged(running):
    assert "403" in get(running, running.other.url)
    assert not running.other.requests
    until(lambda: f"refused 127.0.0.1:{running.other.port}: it isn't listed" in running.run("logs", "s").stdout)


def test_an_unlisted_name_is_refused_though_its_address_is_listed(running):
    assert "isn't listed under" in ask_proxy(running, f"CONNECT localhost:{running.site.port} HTTP/1.1\r\n\r\n")


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "127.1", "2130706433", "[::ffff:127.0.0.1]"])
def test_a_pattern_doesnt_reach_a_private_address(running, host):
    reply = ask_proxy(running, f"GET http://{host}:{running.other.port}/ HTTP/1.1\r\n\r\n", "public")
    assert "is private or this machine's" in reply
    assert not running.other.requests


def test_a_host_that_is_down_is_a_bad_gateway(running):
    assert "502" in get(running, f"http://127.0.0.1:{CLOSED_PORT}")


@pytest.mark.parametrize("line", ["", "GET / HTTP/1.1", "CONNECT \x1b[2J:80 HTTP/1.1", "GET ftp://localhost HTTP/1.1"])
def test_what_isnt_a_proxy_request_is_refused(running, line):
    assert ask_proxy(running, f"{line}\r\n\r\n").startswith("HTTP/1.1 400")


@pytest.mark.parametrize("target", ["[:::]:80", "127.0.0.1:99999", "127.0.0.1:0", "[127.1]:80"])
def test_a_malformed_target_is_refused(running, target):
    assert ask_proxy(running, f"CONNECT {target} HTTP/1.1\r\n\r\n").startswith("HTTP/1.1 400")


def test_a_connection_past_the_bound_waits_for_another_to_close(running):
    code = f"""
import select
held = [socket.create_connection(("127.0.0.1", 3128)) for _ in range({MOST_CONNECTIONS + 1})]
held[-1].sendall(b"GET {running.site.url} HTTP/1.1\\r\\n\\r\\n")
was_answered = bool(select.select(held[-1:], [], [], 0.3)[0])
held[0].close()
reply = held[-1].recv(12).decode()
for each in held:
    each.close()
was_answered, reply"""
    assert inside(running, code) == [False, "HTTP/1.0 200"]


@pytest.mark.parametrize("kind", [Proxy, *exhaustive(SocksProxy)])
def test_the_workers_own_proxy_is_the_way_out(fleet, kind):
    site, upstream = fleet.enter_context(serving(Site())), fleet.enter_context(serving(kind()))
    fleet.env |= {"HTTPS_PROXY": upstream.url, "NO_PROXY": ""}
    fleet.start({"s": confined({"network": [f"localhost:{site.port}"]})})
    assert get(fleet, f"http://localhost:{site.port}/far") == "hello from /far"
    assert upstream.targets == [f"localhost:{site.port}"]


@pytest.mark.parametrize(
    "address",
    ["10.1.2.3", "169.254.0.1", "100.64.0.1", "0.0.0.0", "224.0.0.1", "fd00::1", "64:ff9b::a01:203", "2002:a01:203::"],
)
def test_what_counts_as_private(address):
    assert not destinations.is_public(ipaddress.ip_address(address))


@pytest.mark.parametrize("address", ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34"])
def test_what_counts_as_public(address):
    assert destinations.is_public(ipaddress.ip_address(address))
