"""What only the HTTP backend has to get right: tokens, lost replies, and gateways that die."""

import asyncio
import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx2
import psutil
import pytest

import toolq
from tests.support.harness import DURABLE, ROOT, Fleet, RedisServer, puppet
from tests.support.issuer import running_issuer, token_from
from tests.support.ports import free_port
from tests.support.processes import SCRIPTS, clean_environment
from tests.support.relay import relay
from tests.support.stored import redis_of
from tests.support.waiting import PATIENCE, until

SERVERS = {"p": puppet(), "other": puppet()}
AGENTS = {name: {"allow": ["*"], "token": f"token-of-{name}"} for name in ("ann", "bob")}


@pytest.fixture(scope="module")
def issuer():
    with running_issuer() as server:
        yield server


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server, issuer):
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        fleet.settings = {"agents": AGENTS, "jwt": {"issuer": issuer.url, "audience": "toolq-fleet"}}
        fleet.gateway = fleet.start(SERVERS, **fleet.settings).start_gateway()
        yield fleet
        fleet.check_logs()


def client(gateway, kind=toolq.Client, **options):
    return kind(getattr(gateway, "url", gateway), **{"token": "token-of-ann"} | options)


@asynccontextmanager
async def losing_replies(gateway, should_lose):
    """Yields a URL of the gateway. A reply for which `should_lose` is true is dropped with its connection."""

    async def on_reply(data):
        if await should_lose(data):
            raise ConnectionResetError

    async with relay(SimpleNamespace(nodes=[gateway]), on_reply=on_reply) as url:
        yield url.replace("redis:", "http:")


def first(count):
    lost = iter(range(count))

    async def should_lose(data):
        return next(lost, None) is not None

    return should_lose


@pytest.mark.parametrize("suffix", ["", "/", "/mcp", "/v1/"])
def test_the_environment_names_the_gateway_and_the_token(running, monkeypatch, suffix):
    monkeypatch.setenv("TOOLQ_URL", running.gateway.url + suffix)
    monkeypatch.setenv("TOOLQ_TOKEN", "token-of-bob\n")
    with toolq.Client() as fleet:
        assert fleet.submit("mcp__p__echo").info().agent == "bob"


def test_a_redis_url_wins_over_the_environments_gateway(running, monkeypatch):
    monkeypatch.setenv("TOOLQ_URL", "http://127.0.0.1:1")
    with toolq.Client(redis_url=running.url, namespace=running.namespace, agent="ann") as fleet:
        assert fleet.call("mcp__p__echo").text == "{}"


@pytest.mark.parametrize("options", [{"token": None}, {"token": "wrong-secret"}, {"agent": "bob"}])
def test_a_wrong_identity_is_denied(running, options):
    with client(running.gateway, **options) as fleet, pytest.raises(toolq.Denied) as caught:
        fleet.call("mcp__p__echo")
    assert (caught.value.may_have_run, "secret" in caught.value.message) == (False, False)


@pytest.mark.parametrize(
    ("url", "token"),
    [
        ("http://ann:secret@localhost", "t"),
        ("http://", "t"),
        ("http://localhost", "a\nsecret"),
        ("redis://a", "secret"),
    ],
)
def test_a_bad_url_or_token_is_refused_and_not_repeated(url, token):
    with pytest.raises(ValueError, match=r"URL|token") as caught:
        toolq.Client(url, token=token)
    assert "secret" not in str(caught.value)


def test_a_gateway_that_was_never_reached_fails_at_once():
    with client(f"http://127.0.0.1:{free_port()}", outage_timeout=3600) as fleet:
        with pytest.raises(toolq.BrokerUnavailable, match="Can't reach the gateway") as caught:
            fleet.call("mcp__p__echo")
        assert not caught.value.may_have_run


def test_something_else_at_the_url_is_named(issuer):
    with (
        client(issuer.url, outage_timeout=3600) as fleet,
        pytest.raises(toolq.BrokerUnavailable, match="isn't a toolq"),
    ):
        fleet.tools()


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_tokens_function_is_called_again_only_when_its_token_is_refused(running, issuer, is_async):
    tokens = [token_from(issuer, sub="ann"), token_from(issuer, sub="ann", exp=time.time() - 3600)]

    async def fetch():
        return tokens.pop()

    async with client(running.gateway, toolq.AsyncClient, token=fetch if is_async else tokens.pop) as fleet:
        await asyncio.gather(fleet.tools(), *(fleet.call("mcp__p__echo") for _ in range(20)))
        await fleet.call("mcp__p__echo")
    assert not tokens


def test_a_wait_goes_on_when_its_token_is_replaced(running):
    tokens = ["the-next-token", "token-of-bob"]
    with client(running.gateway, token=tokens.pop) as fleet, ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(fleet.call, "mcp__p__wait", {"tag": "rotated"})
        until(lambda: running.runs("rotated"))
        agents = AGENTS | {"bob": AGENTS["bob"] | {"token": "the-next-token"}}
        running.configure(SERVERS, **running.settings | {"agents": agents})
        try:
            until(lambda: not tokens)
            running.release("rotated")
            assert waiting.result(PATIENCE).text == "released rotated"
        finally:
            running.configure(SERVERS, **running.settings)
    until(lambda: running.run("tools", "--url", running.gateway.url, env={"TOOLQ_TOKEN": "token-of-bob"}).stdout)


@pytest.mark.exhaustive
@pytest.mark.plain_only("one relay stands before Redis")
async def test_a_call_whose_token_expires_while_it_is_accepted_may_have_run(running, issuer):
    async def on_request(data):
        if b"expiring" in data:
            await asyncio.sleep(expires - time.time() + 0.1)

    async with relay(running.redis, on_request=on_request) as url:
        with await asyncio.to_thread(running.start_gateway, "--redis", url) as gateway:
            expires = time.time() + 5
            token = token_from(issuer, sub="ann", exp=expires - 30)  # the gateway allows for clocks that differ
            async with client(gateway, toolq.AsyncClient, token=token) as fleet:
                with pytest.raises(toolq.Denied) as denied:
                    await fleet.call("mcp__p__wait", {"tag": "expiring"})
    assert denied.value.may_have_run
    until(lambda: running.runs("expiring"))


@pytest.mark.cluster_too
@pytest.mark.parametrize("verb", ["call", "submit"])
async def test_a_submission_that_is_resent_after_lost_replies_is_one_call(running, verb):
    async with losing_replies(running.gateway, first(3)) as url, client(url, toolq.AsyncClient) as fleet:
        outcome = await getattr(fleet, verb)("mcp__p__echo", {"tag": f"lost {verb}"})
        result = outcome if verb == "call" else await outcome.result()
    assert (json.loads(result.text), running.runs(f"lost {verb}")) == ({"tag": f"lost {verb}"}, 1)


async def test_a_resent_call_gets_its_result_though_its_tool_has_since_been_denied(running):
    def deny():
        until(lambda: running.runs("since denied"))
        agents = AGENTS | {"ann": AGENTS["ann"] | {"deny": ["mcp__other__echo"]}}
        running.configure(SERVERS, **running.settings | {"agents": agents})
        with client(running.gateway) as other:
            until(lambda: "mcp__other__echo" not in other.tools())

    async def should_lose(data):
        return await is_first(data) and not await asyncio.to_thread(deny)

    is_first = first(1)
    try:
        async with losing_replies(running.gateway, should_lose) as url, client(url, toolq.AsyncClient) as fleet:
            assert "since denied" in (await fleet.call("mcp__other__echo", {"tag": "since denied"})).text
    finally:
        running.configure(SERVERS, **running.settings)
    with client(running.gateway) as other:
        until(lambda: "mcp__other__echo" in other.tools())


async def test_a_submission_that_is_never_answered_says_that_it_may_have_run(running):
    async with (
        losing_replies(running.gateway, first(10**6)) as url,
        client(url, toolq.AsyncClient, outage_timeout=0.2) as fleet,
    ):
        with pytest.raises(toolq.BrokerUnavailable, match="may have been accepted") as caught:
            await fleet.submit("mcp__p__echo", {"tag": "unanswered"})
    assert caught.value.may_have_run
    async with client(running.gateway, toolq.AsyncClient) as fleet:
        assert "unanswered" in (await fleet.get(caught.value.call_id).result()).text


async def test_an_unanswered_call_with_a_key_is_to_be_sent_again(running):
    async with (
        losing_replies(running.gateway, first(10**6)) as url,
        client(url, toolq.AsyncClient, outage_timeout=0) as fleet,
    ):
        with pytest.raises(toolq.BrokerUnavailable, match="send it again with its key") as caught:
            await fleet.submit("mcp__p__echo", key="unanswered")
    assert (caught.value.may_have_run, caught.value.call_id) == (True, None)


async def test_an_unanswered_retry_says_that_it_may_have_run(running):
    async with (
        losing_replies(running.gateway, first(10**6)) as url,
        client(url, toolq.AsyncClient, outage_timeout=0) as fleet,
    ):
        with pytest.raises(toolq.BrokerUnavailable) as caught:
            await fleet.get("any").retry()
    assert caught.value.may_have_run


async def test_a_call_with_a_huge_key_costs_no_other(running):
    async with client(running.gateway, toolq.AsyncClient) as fleet:
        calls = (fleet.call("mcp__p__echo", key=key) for key in (None, "k" * 20 * 2**20, None))
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert list(map(type, outcomes)) == [toolq.Result, toolq.TooLarge, toolq.Result]


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGTERM])
def test_waits_and_events_survive_their_gateway(running, death):
    tag, gateway = f"survives {death.name}", running.start_gateway()
    with client(gateway, outage_timeout=PATIENCE) as fleet, ThreadPoolExecutor(2) as threads:
        call = fleet.submit("mcp__p__act", {"tag": tag, "progress": 2, "then": tag})
        waiting, events = threads.submit(call.result), call.events()
        seen = [next(events) for _ in range(3)]
        fleets_events = fleet.events(after=seen[0].id)
        assert next(fleets_events) == seen[1]
        gateway.stop(death)
        running.release(tag)
        running.start_gateway(port=gateway.port)
        assert not waiting.result(PATIENCE).is_error
        assert [event.type for event in [*seen, *events]] == ["tool_start", *["tool_progress"] * 2, "tool_result"]
        assert [next(fleets_events).type for _ in range(2)] == ["tool_progress", "tool_result"]
    assert running.runs(tag) == 1


@pytest.mark.exhaustive
async def test_a_wait_leaves_a_gateway_that_has_frozen(running):
    frozen = running.start_gateway()
    place = SimpleNamespace(port=frozen.port)
    async with losing_replies(place, first(0)) as url, client(url, toolq.AsyncClient) as fleet:
        waiting = asyncio.create_task(fleet.call("mcp__p__wait", {"tag": "frozen"}))
        await asyncio.to_thread(until, lambda: running.runs("frozen"))
        frozen.send_signal(signal.SIGSTOP)
        place.port = running.gateway.port
        running.release("frozen")
        await asyncio.wait([waiting])
        frozen.kill()
    assert (waiting.result().text, running.runs("frozen")) == ("released frozen", 1)


@pytest.mark.exhaustive
def test_a_wait_and_a_submission_ride_out_a_redis_outage_longer_than_the_gateways_patience(tmp_path):
    with RedisServer(tmp_path, *DURABLE) as redis, Fleet(tmp_path, redis) as fleet, ThreadPoolExecutor(2) as threads:
        gateway = fleet.start(SERVERS).start_gateway()
        with client(gateway, token=None, outage_timeout=PATIENCE) as agent, client(gateway, outage_timeout=0) as hasty:
            waiting = threads.submit(agent.call, "mcp__p__wait_safely", {"tag": "outage"})
            until(lambda: fleet.runs("outage"))
            redis.kill()
            new = threads.submit(agent.call, "mcp__p__echo", {"tag": "during"})
            for ask in (hasty.tools, lambda: next(hasty.events(after="0"))):
                with pytest.raises(toolq.BrokerUnavailable, match="Redis"):
                    ask()
            redis.start()
            fleet.release("outage")
            assert (waiting.result(PATIENCE).text, new.result(PATIENCE).is_error) == ("released outage", False)
        assert fleet.runs("during") == 1


@pytest.mark.exhaustive
async def test_ten_thousand_waiting_calls_take_five_connections(running):
    def connections():
        return sum(each.raddr[1:] == (running.gateway.port,) for each in psutil.Process().net_connections())

    async with client(running.gateway, toolq.AsyncClient) as fleet:
        running.set_paused("server", "other", True)
        crowd = asyncio.gather(*(fleet.call("mcp__other__echo", {"n": n}) for n in range(10_000)))
        await asyncio.to_thread(until, lambda: running.server("other")["queued"] == 10_000)
        assert (await fleet.call("mcp__p__echo")).text == "{}"
        assert connections() <= 5
        running.set_paused("server", "other", False)
        assert [result.structured["arguments"]["n"] for result in await crowd] == list(range(10_000))


def test_only_an_operator_pushes_skills(running):
    with client(running.gateway) as fleet, pytest.raises(toolq.Denied, match="operator"):
        fleet.skills.publish(toolq.Skill("mine", "Mine.", "Mine."))


def test_the_client_installs_alone_from_git(running, tmp_path):
    """The repository is made here, from the files as they are now."""
    git, uv = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"], [SCRIPTS / "uv", "--quiet"]
    for arguments in (["init"], ["--work-tree", ROOT, "add", "client", "core", ".gitignore"], ["commit", "-m", "."]):
        subprocess.run([*git, *arguments], cwd=tmp_path, check=True, capture_output=True)
    python = tmp_path / "venv/bin/python"
    subprocess.run([*uv, "venv", "--python", sys.executable, python.parents[1]], check=True)
    source = f"git+{tmp_path.as_uri()}#subdirectory=client"
    subprocess.run([*uv, "pip", "install", "--python", python, "-c", ROOT / "requirements.lock", source], check=True)
    program = """
import importlib.metadata, toolq
with toolq.Client() as fleet:
    print(fleet.call("mcp__p__echo").text, len(fleet.tools().for_openai()) > 0)
print({"toolq-client", "celery", "flower", "mcp", "redis"} & {each.name for each in importlib.metadata.distributions()})
"""
    env = clean_environment(TOOLQ_URL=running.gateway.url, TOOLQ_TOKEN="token-of-ann", PYTHONPATH="")
    printed = subprocess.check_output([python, "-c", program], env=env, cwd=tmp_path, text=True)
    assert printed == "{} True\n{'toolq-client'}\n"


@pytest.mark.exhaustive
@pytest.mark.plain_only("each partition remembers its own")
def test_an_agents_cancels_dont_push_out_an_operators(fleet):
    gateway = fleet.start(SERVERS, retention={"maxBytes": 16 * 2**20}).start_gateway()
    with pytest.raises(toolq.UnknownCall):
        fleet.client.get("a Celery message").cancel()
    for batch in range(3):
        ids = [f"{batch}-{number}" for number in range(1000)]
        httpx2.post(f"{gateway.url}/v1/batch", json={"cancel": ids}, timeout=PATIENCE).raise_for_status()
    revoked = redis_of(fleet, "p").zrange(f"{fleet.namespace}toolq:revocations", 0, -1)
    assert (len(revoked) < 3000, b"a Celery message" in revoked) == (True, True)
