"""Redis servers of each kind, and what goes wrong with them."""

import asyncio
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import trustme

import toolq
from tests.dashboard.test_flower import Flower
from tests.support.harness import DURABLE, Fleet, RedisServer, puppet
from tests.support.ports import free_port
from tests.support.processes import toolq_command
from tests.support.producers import run_celery_example
from tests.support.programs import redis_program
from tests.support.relay import relay
from tests.support.stored import on_each, redis_of
from tests.support.waiting import until
from tests.worker.test_reload import under_load
from toolq_broker.delivery import lease


@pytest.fixture
def redis_server(tmp_path, redis_kind):
    with redis_kind(tmp_path, *DURABLE) as server:
        yield server


@pytest.mark.exhaustive
def test_an_outage_longer_than_a_lease_is_not_the_death_of_every_worker(fleet, redis_server):
    flower = Flower(fleet.start({"p": puppet()}))
    during, after = fleet.hold("during"), fleet.hold("after")
    with ThreadPoolExecutor() as threads:
        waiters = [threads.submit(call.result) for call in (during, after)]
        redis_server.kill()
        fleet.release("during")
        submitted = threads.submit(fleet.client.call, "mcp__p__echo")
        fleet.workers[0].send_signal(signal.SIGSTOP)  # so that the registry is back first
        time.sleep(lease.LIFE + 1)
        redis_server.start()
        swept = redis_of(fleet, "p").hget(f"{fleet.namespace}toolq:pulse", "swept")
        until(lambda: redis_of(fleet, "p").hget(f"{fleet.namespace}toolq:pulse", "swept") != swept)
        fleet.workers[0].send_signal(signal.SIGCONT)
        assert waiters[0].result().text == "released during"
        assert not submitted.result().is_error
        fleet.release("after")
        assert waiters[1].result().text == "released after"
    flower.see_a_call()


def test_dropped_connections_and_a_flushed_script_cache_repeat_and_lose_nothing(fleet, redis_server):
    running = fleet.start({"p": puppet()}).hold("running", "mcp__p__wait_safely")
    with under_load(fleet, "mcp__p__echo"):
        for _ in range(25):
            time.sleep(0.1)
            on_each(redis_server, "SCRIPT FLUSH")
            for kind in ("normal", "pubsub"):
                on_each(redis_server, "CLIENT KILL", "TYPE", kind)
    fleet.release("running")
    assert running.result().text == "released running"
    assert fleet.runs("running") == 1
    assert len(fleet.journal("tools/call")) == len(fleet.client.calls(limit=None))


@pytest.mark.parametrize("results_ms", [600_000, 1])
async def test_a_reply_lost_in_mid_submit_makes_no_second_call(fleet, redis_server, results_ms):
    fleet.start({"p": puppet()}, retention={"resultsMs": results_ms})
    cuts = []

    async def cut_once_it_has_run(reply):
        if b"accepted" in reply and not cuts:
            cuts.append(reply)
            await asyncio.to_thread(until, lambda: fleet.runs("once"))
            await asyncio.sleep(0.2)
            raise ConnectionResetError

    async with (
        relay(redis_server, on_reply=cut_once_it_has_run) as url,
        toolq.AsyncClient(url, namespace=fleet.namespace) as client,
    ):
        with suppress(*([toolq.BrokerUnavailable] if results_ms == 1 else [])):
            await client.submit("mcp__p__echo", {"tag": "once"})
        await client.submit("mcp__p__echo", {"tag": "next"})
    until(lambda: fleet.runs("next"))
    assert (len(cuts), fleet.runs("once")) == (1, 1)


async def test_a_client_that_is_closed_in_mid_submit_says_that_the_call_may_be_accepted(fleet, redis_server):
    fleet.start({"p": puppet()})
    is_accepted, is_closed = asyncio.Event(), asyncio.Event()

    async def withhold(reply):
        if b"accepted" in reply:
            is_accepted.set()
            await is_closed.wait()

    async with relay(redis_server, on_reply=withhold) as url:
        async with toolq.AsyncClient(url, namespace=fleet.namespace) as client:
            submitting = asyncio.create_task(client.submit("mcp__p__echo"))
            await is_accepted.wait()
        is_closed.set()
    with pytest.raises(toolq.BrokerUnavailable) as caught:
        await submitting
    assert (caught.value.may_have_run, fleet.client.get(caught.value.call_id).result().text) == (True, "{}")


def test_a_worker_waits_out_a_redis_that_has_too_many_clients(fleet):
    def rejected():
        return redis.info("stats")["rejected_connections"]

    call = fleet.start({"p": puppet()}).hold("crowded", "mcp__p__wait_safely")
    redis = redis_of(fleet, "p")
    redis.config_set("maxclients", 1)
    redis.client_kill_filter(_type="normal", skipme=True)
    fleet.release("crowded")
    until(lambda: rejected() > 30)
    redis.config_set("maxclients", 1000)
    assert (call.result().text, fleet.workers[0].poll(), fleet.registry.poll()) == ("released crowded", None, None)


def test_a_calls_events_end_with_it_even_if_its_last_one_was_trimmed(fleet):
    call = fleet.start({"p": puppet()}).hold("trimmed")
    events = call.events()
    assert next(events).type == "tool_start"
    call.cancel()
    redis_of(fleet, "p").xtrim(f"{fleet.namespace}toolq:events", 0, approximate=False)
    assert list(events) == []


def test_when_redis_comes_back_empty(fleet, redis_server):
    generation = fleet.start({"p": puppet()}).client.tools().generation
    lost = fleet.hold("lost")
    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(lost.result)
        on_each(redis_server, "FLUSHALL")
        redis_server.kill()
        redis_server.start()
        assert isinstance(waiter.exception(), toolq.UnknownCall)
    assert until(lambda: (listed := fleet.json("tools"))["tools"] and listed)["generation"] > generation
    assert not fleet.client.call("mcp__p__echo").is_error


def test_a_full_redis_refuses_new_calls_and_finishes_the_accepted(fleet):
    flower = Flower(fleet.start({"p": puppet(concurrency=1)}))
    running, queued = fleet.hold("running"), fleet.client.submit("mcp__p__echo", key="k")
    redis, ballast = redis_of(fleet, "p"), f"{fleet.namespace}ballast"
    redis.set(ballast, "x" * 20_000_000)
    redis.config_set("maxmemory", 10_000_000)
    with pytest.raises(toolq.Overloaded, match="out of memory") as caught:
        fleet.client.call("mcp__p__echo")
    assert not caught.value.may_have_run
    assert fleet.client.submit("mcp__p__echo", key="k").id == queued.id
    fleet.workers[0].terminate()
    fleet.wait_for_state("p", "draining")
    fleet.release("running")
    assert running.result().text == "released running"
    fleet.start_worker()
    assert not queued.result().is_error
    redis.delete(ballast)
    until(lambda: redis.info("memory")["used_memory"] < 9_000_000)  # Redis keeps the ballast's input buffer for a while
    flower.see_a_call()


def test_a_client_gives_up_after_its_outage_timeout_and_says_what_it_knows(fleet, redis_server):
    call = fleet.start({"p": puppet()}).hold("stranded")
    with toolq.Client(fleet.url, namespace=fleet.namespace, outage_timeout=0.3) as client:
        client.tools()
        redis_server.kill()
        with pytest.raises(toolq.BrokerUnavailable, match="can be asked for later") as caught:
            client.get(call.id).result()
        assert (caught.value.call_id, caught.value.may_have_run) == (call.id, True)
        with pytest.raises(toolq.BrokerUnavailable) as caught:
            client.call("mcp__p__echo")
        assert not caught.value.may_have_run


@pytest.mark.parametrize(
    ("way_in", "program"),
    [
        pytest.param(way_in, program, marks=[pytest.mark.exhaustive] * (row != column))
        for row, way_in in enumerate(["password", "acl", "tls", "socket"])
        for column, program in enumerate(["default", "redis-7.0", "redis-8", "valkey"])
    ],
)
def test_each_server_by_each_way_in(tmp_path_factory, program, way_in):
    folder, tls_port = tmp_path_factory.mktemp("r"), free_port()
    (authority := trustme.CA()).cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := folder / "server.pem")
    options = ["--requirepass", "p@ss/word", "--unixsocket", folder / "s", "--tls-port", tls_port]
    options += ["--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"]
    # No INFO and no tracking, and nothing outside the namespace.
    options += [
        "--user",
        "app",
        "on",
        ">secret",
        "~ns:*",
        "&ns:*",
        "&ns:/0.celeryev/*",
        "+@all",
        "-@dangerous",
        "-client",
    ]
    with RedisServer(folder, *options, program=None if program == "default" else redis_program(program)) as server:
        url = {
            "password": f"redis://:p%40ss%2Fword@127.0.0.1:{server.port}/3",
            "acl": f"redis://app:secret@127.0.0.1:{server.port}",
            "tls": f"rediss://:p%40ss%2Fword@127.0.0.1:{tls_port}?ssl_ca_certs={folder}/ca.pem",
            "socket": f"unix://:p%40ss%2Fword@{folder}/s?db=2",
        }[way_in]
        with Fleet(folder, url, namespace="ns") as fleet:
            assert fleet.start({"p": puppet()}).client.call("mcp__p__echo").text == "{}"
            if program == "default":
                (flower := Flower(fleet)).see_a_call()
                until(lambda: flower.json("/api/workers?refresh=1"))
                assert run_celery_example(fleet) == ["Oslo", "Lima"]
            assert fleet.workers[0].stop() == 0
            lines = [line for process in fleet.processes for line in process.log.splitlines()]
            # Flower warns if no worker answers it within a second, as when the only one has stopped.
            warnings = [line for line in lines if "WARNING" in line and not re.search(r'method \w+ failed"', line)]
            assert ([line for line in lines if "ss/word" in line], warnings) == ([], [])
        if way_in == "tls":
            assert "CERTIFICATE_VERIFY_FAILED" in toolq_command("status", "--redis", url.partition("?")[0]).stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("options", "program", "complaint"),
    [
        (["--maxmemory-policy", "volatile-lru"], None, "Set it to noeviction"),
        (["--cluster-enabled", "yes", "--cluster-port", "{port}"], None, "Cluster that has no slots"),
        (["--requirepass", "right"], None, "Check the user and password"),
        ([], redis_program("redis-6.2"), "needs 7.0 or later"),
    ],
)
def test_a_redis_that_cant_keep_the_promises_is_refused(tmp_path, options, program, complaint):
    options = [option.format(port=free_port()) for option in options]
    with RedisServer(tmp_path, *options, program=program) as server, Fleet(tmp_path, server.url) as fleet:
        config = fleet.configure({"p": puppet()})
        for command in (["worker", config], ["registry", config], ["tools"]):
            done = fleet.run(*command)
            assert (done.returncode, complaint in done.stderr) == (1, True), done.stderr


def test_a_newer_format_is_refused_by_name(fleet):
    fleet.start({"p": puppet()})
    assert redis_of(fleet).getset(f"{fleet.namespace}toolq:format", 3) == b"2"
    assert "holds toolq format 3" in fleet.run("status").stderr


def test_a_redis_that_isnt_there_or_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for port in (free_port(), silent.getsockname()[1]):
            done = toolq_command("tools", "--redis", f"redis://:hunter2@127.0.0.1:{port}")
            assert (done.returncode, f"Can't reach Redis at 127.0.0.1:{port}" in done.stderr) == (1, True)
            assert "hunter2" not in done.stderr
