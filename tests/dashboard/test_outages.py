"""Flower's pages while Redis stalls or is gone, and afterwards."""

import asyncio
import re
import signal
import threading
import time

import httpx2
import pytest
from anyio.from_thread import start_blocking_portal
from playwright.sync_api import expect

from tests.dashboard.test_fleet_tab import post
from tests.dashboard.test_flower import AGENTS, Flower
from tests.support.browsing import last_toast, look_again, new_page, opened, press, row
from tests.support.harness import DURABLE, Fleet, RedisServer, puppet
from tests.support.relay import relay
from tests.support.waiting import until


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with RedisServer(folder, *DURABLE) as redis, Fleet(folder, redis) as fleet:
        # At the default rate, workers would send only a sample of the events that pile up in a stall.
        shown = {"arguments": True, "eventsPerSecond": 100_000}
        yield fleet.start({"p": puppet()}, agents=AGENTS, flower=shown, history={"url": "sqlite:///h.db"})


@pytest.fixture(scope="module")
def flower(running):
    (flower := Flower(running)).see_a_call()
    return flower


def submit_many(fleet, count):
    async def submit():
        async with fleet.async_client() as client:
            orders = {"sleep": 0.05, "size": 1}
            return [
                call.id for call in await asyncio.gather(*(client.submit("mcp__p__act", orders) for _ in range(count)))
            ]

    with start_blocking_portal() as portal:
        return [fleet.client.get(call_id) for call_id in portal.call(submit)]


def wait_for_true_counts(fleet, flower, calls):
    def processed():
        return sum(worker.get("task-received", 0) for worker in flower.json("/workers?json=1")["data"])

    until(lambda: {call.id for call in calls} <= flower.json("/api/tasks?state=SUCCESS").keys())
    until(lambda: not flower.json("/fleet/data/notices")["outage"])
    until(lambda: processed() == len(fleet.audit(type="call", state="completed")))


def test_an_approval_whose_reply_is_lost_is_said_to_be_unknown(running, browser):
    has_decided = threading.Event()

    async def notice_the_decision(request):
        if b"\xa8decision" in request:  # the name of a field, in MessagePack
            has_decided.set()

    async def lose_it(reply):
        if has_decided.is_set():
            raise ConnectionResetError

    call = running.client_of("watched").submit("mcp__p__echo")
    between = relay(running.redis, on_request=notice_the_decision, on_reply=lose_it)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(between) as url:
        flower = Flower(running, TOOLQ_REDIS_URL=url)
        with flower.process, opened(browser, flower) as page:
            press(row(page, "held", call.id), "Approve")
            expect(last_toast(page)).to_contain_text(f"It isn't known whether call {call.id} was approved")
            expect(last_toast(page)).to_contain_class("text-bg-warning")
    assert call.result().text == "{}"


@pytest.mark.exhaustive
def test_every_page_says_that_redis_is_down_and_recovers(running, flower, browser):
    [worker] = running.status()["workers"]
    with new_page(browser, flower.port) as page:
        until(lambda: flower.page(f"/worker/{worker['name']}") != "404")
        running.redis.kill()
        for path in ("/fleet", "/fleet/calls", "/fleet/calls/any", "/fleet/agents"):
            page.goto(flower.url + path)
            expect(page.locator("#alerts")).to_contain_text("Can't reach Redis")
        for path in (f"/worker/{worker['name']}", "/tasks", "/workers"):
            page.goto(flower.url + path)
            expect(page.locator("#notices")).to_contain_text("Redis doesn't answer, so this page is out of date")
        expect(page.locator(".refresh-status")).to_have_text("Update failed")
        page.get_by_role("link", name="Broker").click()
        expect(page.locator("main")).to_contain_text("The queues can't be read")
        running.redis.start()
        expect(page.locator("#queue-table")).to_contain_text("toolq.p")
        expect(page.locator("#notices")).to_be_empty()


@pytest.mark.exhaustive
def test_a_calls_page_comes_from_the_history_while_redis_is_down(running, flower):
    path = f"/fleet/data/calls/{running.client.call('mcp__p__echo').call_id}"
    until(lambda: not running.status()["history"]["lagEntries"] and not flower.json(path)["warnings"])
    running.redis.kill()
    call = flower.json(path)
    running.redis.start()
    assert (call["state"], "only what the history holds" in call["warnings"][0]) == ("completed", True)
    running.wait_for("p")


def test_calls_that_ran_before_flower_was_back_are_in_its_tasks_and_its_counts(running, flower):
    flower.see_a_call()
    flower.process.send_signal(signal.SIGSTOP)
    running.redis.kill()
    running.redis.start()
    calls = submit_many(running, 30)
    assert not any(call.result().is_error for call in calls)
    flower.process.send_signal(signal.SIGCONT)
    wait_for_true_counts(running, flower, calls)
    assert flower.task(calls[0].id)["name"] == "mcp__p__act"


@pytest.mark.exhaustive
def test_after_a_long_stall_no_call_is_missing_or_counted_twice(running, flower):
    running.set_paused("server", "p", True)
    calls = submit_many(running, 250)
    running.set_paused("server", "p", False)
    calls[0].result()
    running.redis.process.send_signal(signal.SIGSTOP)
    until(lambda: flower.json("/fleet/data/notices")["outage"])
    time.sleep(20)  # the length of the stall is what is tested
    running.redis.process.send_signal(signal.SIGCONT)
    assert not any(call.result().is_error for call in calls)
    wait_for_true_counts(running, flower, calls)


def test_a_read_only_flower_under_a_prefix_from_an_empty_fleet_to_a_lost_redis(tmp_path, browser):
    with RedisServer(tmp_path) as server, Fleet(tmp_path, server.url) as fleet:
        flower = Flower(fleet, FLOWER_READ_ONLY="true", FLOWER_URL_PREFIX="/ops")
        address = re.search(r"Flower is at ([^\"]+)", flower.process.log)[1]
        assert "Fleet overview" in httpx2.get(address, follow_redirects=True).text
        with opened(browser, flower) as page:
            expect(page.locator(".fleet-empty")).to_have_count(6)
            expect(page.locator("#alerts")).to_contain_text("No registry is running")
            fleet.set_paused("agent", "loud", True)
            look_again(page)
            expect(page.locator("#alerts")).to_contain_text("The agent loud is paused.")
            expect(page.get_by_role("button", name="Resume")).to_have_count(0)
            assert post(flower, {"action": "resume", "kind": "agent", "name": "loud"}) == "403"
            assert flower.page("/api/task/revoke/any", b"") == "403"
            assert (fleet.status()["pausedAgents"], server.client.keys("*:revocations")) == (["loud"], [])
            server.kill()
            look_again(page)
            expect(page.locator("#alerts")).to_contain_text(re.compile("Redis.*What follows is from"))
        assert "Traceback" not in flower.process.log
