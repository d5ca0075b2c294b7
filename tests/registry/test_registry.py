import signal

import pytest

import toolq
from tests.support.harness import puppet
from tests.support.waiting import until
from toolq_core.fleet import Listing, Manifest
from toolq_core.limits import Limits, QueueLimits
from toolq_registry.manifest import A_DAY_MS, build_manifest

NEW_TOOL = {"name": "new", "inputSchema": {"type": "object"}}


def add_a_tool(fleet):
    fleet.client.call("mcp__p__act", {"tools": [NEW_TOOL], "announce": 1})


def test_calls_go_on_while_it_is_down_and_a_restart_changes_no_number(fleet):
    generation = fleet.start({"p": puppet()}).client.tools().generation
    assert fleet.registry.stop() == 0
    assert not fleet.status()["registry"]
    assert fleet.json("call", "mcp__p__echo")["state"] == "completed"
    fleet.start_registry()
    until(lambda: fleet.status()["registry"])
    add_a_tool(fleet)
    assert until(lambda: "mcp__p__new" in (catalog := fleet.client.tools()) and catalog).generation == generation + 1


def test_a_second_registry_takes_over_and_the_first_cant_undo_its_work(fleet):
    generation = fleet.start({"p": puppet()}).client.tools().generation
    second = fleet.start_registry()
    fleet.registry.send_signal(signal.SIGSTOP)
    add_a_tool(fleet)
    until(lambda: "mcp__p__new" in fleet.client.tools())
    assert "now publishes" in second.log
    fleet.registry.send_signal(signal.SIGCONT)
    until(lambda: "taken over" in fleet.registry.log)
    assert fleet.client.tools().generation == generation + 1


@pytest.mark.exhaustive
def test_in_a_rolling_upgrade_the_newest_list_wins_and_calls_find_their_tool(fleet):
    fleet.start({"p": puppet()})
    upgraded = fleet.configure({"p": puppet(script={"tools": [NEW_TOOL]})}, fleet.folder / "new.json")
    newer = fleet.start_worker(config=upgraded)
    until(lambda: "mcp__p__new" in fleet.client.tools())
    calls = [fleet.client.submit("mcp__p__new", {"n": n}) for n in range(200)]
    assert [call.result().structured["arguments"]["n"] for call in calls] == list(range(200))
    assert len({entry["pid"] for entry in fleet.journal("tools/call")}) == 1
    assert "different commands or URLs" in fleet.run("status").stdout
    newer.stop()
    until(lambda: "mcp__p__new" not in fleet.client.tools())


@pytest.mark.exhaustive
def test_with_no_worker_tools_stay_listed_and_calls_wait(fleet):
    generation = fleet.start({"p": puppet()}).client.tools().generation
    fleet.workers[0].stop()
    fleet.wait_for_state("p", "no_worker")
    call = fleet.client.submit("mcp__p__echo")
    with pytest.raises(toolq.Expired):
        fleet.client.call("mcp__p__echo", queue_timeout=0.5)
    fleet.start_worker()
    assert call.result().text == "{}"
    assert fleet.client.tools().generation == generation


def test_unserved_tools_leave_after_a_day():
    listed = Manifest(1, {"p": Listing("digest", QueueLimits())})

    def after(manifest, now):
        return build_manifest(manifest, [], {"digest": ["mcp__p__echo"]}, ["p"], Limits(), now)

    unserved = after(listed, 1000)
    assert after(unserved, 999 + A_DAY_MS).offered == listed.offered
    gone = after(unserved, 1000 + A_DAY_MS)
    assert (gone.offered, list(gone.unavailable)) == ({}, ["p"])


def test_a_server_that_no_worker_has_served_is_explained(fleet):
    fleet.configure({"p": puppet(), "other": puppet()})
    fleet.start_registry()
    fleet.start_worker("--server", "other")
    fleet.wait_for("other")
    with pytest.raises(toolq.ServerUnavailable, match="no worker serves it; start `toolq worker"):
        fleet.client.call("mcp__p__echo")


def test_removing_a_server_fails_its_waiting_calls(fleet):
    fleet.start({"p": puppet()}).workers[0].stop()
    call = fleet.client.submit("mcp__p__echo")
    fleet.configure({})
    with pytest.raises(toolq.ServerUnavailable, match="removed") as caught:
        call.result()
    assert not caught.value.may_have_run
    assert len(fleet.client.tools()) == 0


def test_fleets_that_share_a_redis_dont_see_each_other(fleet, running):
    call = running.client.submit("mcp__p__echo")
    assert len(fleet.client.tools()) == 0
    with pytest.raises(toolq.UnknownCall):
        fleet.client.get(call.id).state()
