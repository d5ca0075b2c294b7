"""Logins on workers that die, stop, or lack the key."""

import json
import signal
import threading
import time

import pytest

import toolq
from tests.support.harness import DURABLE, Fleet, puppet
from tests.support.logins import REDIRECT_URI, await_login_required, log_in
from tests.support.servers.oauth_issuer import sign_in
from tests.support.servers.protected import protected_server
from tests.support.waiting import PATIENCE, until
from toolq_broker.credentials import logins
from toolq_broker.credentials.stored_login import read_login
from toolq_broker.credentials.vault import LOGIN, Vault, VaultEntry

OTHER_KEY = "a key that no worker here has"


@pytest.fixture
def wiki():
    with protected_server() as server:
        yield server


def start(fleet, wiki, *, env=None, fleet_settings=(), **settings):
    fleet.configure({"wiki": wiki.entry(**settings)}, **dict(fleet_settings))
    worker, _ = fleet.start_worker(env=env), fleet.start_registry()
    await_login_required(fleet, "wiki")
    return worker


def stall_in_mid_refresh(fleet, wiki):
    """Returns once the issuer has replaced the refresh token. Its reply waits for the event that this returns."""
    log_in(fleet, "wiki", "ann")
    fleet.wait_for("wiki")
    reply = threading.Event()
    wiki.issuer.after_rotating = lambda: reply.wait(PATIENCE)
    wiki.issuer.expire()
    fleet.client.submit("mcp__wiki__whoami")
    until(lambda: wiki.issuer.counts["refresh_token"])
    return reply


def test_a_worker_that_dies_in_mid_refresh_is_not_waited_for_and_is_named_as_the_cause(fleet, wiki):
    worker = start(fleet, wiki)
    reply = stall_in_mid_refresh(fleet, wiki)
    worker.stop(signal.SIGKILL)
    reply.set()
    successor = fleet.start_worker()
    assert "a worker died while refreshing it" in await_login_required(fleet, "wiki")
    assert "was being refreshed by a worker that has died" in successor.log  # and so its lock didn't run out
    assert len(fleet.audit(type="login_lost")) == 1


@pytest.mark.exhaustive
def test_a_worker_that_stops_in_mid_refresh_stores_the_new_token(fleet, wiki):
    worker = start(fleet, wiki, fleet_settings={"drainTimeoutMs": 1})
    reply = stall_in_mid_refresh(fleet, wiki)
    assert fleet.on_vault(read_login, "wiki", None).refresher
    worker.send_signal(signal.SIGTERM)
    fleet.wait_for_state("wiki", "draining")
    fleet.start_worker()
    until(lambda: len(fleet.status()["workers"]) == 2)
    reply.set()
    assert worker.wait(PATIENCE) == 0
    assert fleet.client.call("mcp__wiki__whoami").text == "ann"
    assert wiki.issuer.counts["refresh_token"] == 1


@pytest.mark.exhaustive
@pytest.mark.plain_only("it kills the one Redis")
@pytest.mark.timeout(300)
def test_a_login_outlasts_a_long_outage_of_redis_in_mid_refresh(tmp_path, redis_kind, wiki):
    with redis_kind(tmp_path, *DURABLE) as redis, Fleet(tmp_path, redis) as fleet:
        start(fleet, wiki), fleet.start_worker()
        reply = stall_in_mid_refresh(fleet, wiki)
        lock = json.loads(fleet.on_vault(read_login, "wiki", None).tokens)["lock"]
        redis.kill()
        reply.set()
        time.sleep(lock["expires_at"] - time.time() + 15)  # the SDK's last attempt to store them has timed out by then
        redis.start()
        assert [fleet.client.call("mcp__wiki__whoami").text for _ in range(4)] == ["ann"] * 4
        assert wiki.issuer.counts["refresh_token"] == 1
        fleet.check_logs()


def test_a_worker_with_no_key_says_so_and_serves_its_other_servers(fleet, wiki):
    fleet.configure({"wiki": wiki.entry(), "p": puppet()})
    fleet.start_worker(env={"TOOLQ_SECRET_KEY": ""}), fleet.start_registry()
    assert "Its worker has no usable TOOLQ_SECRET_KEY" in await_login_required(fleet, "wiki")
    fleet.wait_for("p")
    assert not fleet.client.call("mcp__p__echo").is_error


def test_a_login_under_a_lost_key_is_said_to_be_that_and_a_new_one_replaces_it(fleet, wiki):
    fleet.on_vault(Vault.put, VaultEntry(LOGIN, "wiki"), "{}", keys=OTHER_KEY)
    start(fleet, wiki, failOnStartupError=True)
    with pytest.raises(toolq.LoginRequired, match="encrypted under a key that this TOOLQ_SECRET_KEY lacks"):
        fleet.client.call("mcp__wiki__whoami")
    log_in(fleet, "wiki", "ann")
    fleet.wait_for("wiki")
    assert fleet.client.call("mcp__wiki__whoami").text == "ann"


@pytest.mark.exhaustive
def test_an_unfinished_login_under_a_lost_key_does_not_block_the_next(fleet, wiki):
    worker = start(fleet, wiki, env={"TOOLQ_SECRET_KEY": OTHER_KEY})
    fleet.on_vault(logins.start, "wiki", None, REDIRECT_URI, "a browser", keys=OTHER_KEY)
    worker.stop()
    fleet.start_worker()
    fleet.wait_for_state("wiki", "login_required")
    log_in(fleet, "wiki", "ann")
    fleet.wait_for("wiki")


@pytest.mark.exhaustive
def test_a_request_under_another_key_is_not_acted_on(fleet, wiki):
    start(fleet, wiki)
    with pytest.raises(toolq.ServerUnavailable, match="the same TOOLQ_SECRET_KEY"):
        fleet.on_vault(logins.start, "wiki", None, REDIRECT_URI, "a browser", keys=OTHER_KEY)
    assert wiki.issuer.counts["register"] == 0


@pytest.mark.exhaustive
def test_one_worker_starts_a_login_and_another_finishes_it(fleet, wiki):
    first = start(fleet, wiki)
    address = sign_in(fleet.on_vault(logins.start, "wiki", None, REDIRECT_URI, "a browser"), "ann")
    first.stop()
    fleet.start_worker()
    fleet.wait_for_state("wiki", "login_required")
    fleet.on_vault(logins.finish, "wiki", None, address, "a browser")
    fleet.wait_for("wiki")


def test_a_worker_with_only_stdio_servers_does_not_load_the_sdk(fleet):
    fleet.configure({"p": puppet()})
    worker = fleet.start_worker(env={"PYTHONPROFILEIMPORTTIME": "1"})
    fleet.wait_for_state("p", "connected")
    imported = {line.rpartition("|")[2].strip() for line in worker.log.splitlines()}
    assert "toolq_worker.mcp.oauth.login" in imported
    assert "mcp" not in imported
