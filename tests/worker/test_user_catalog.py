"""The catalog of a server that has a connection for each user, and such a server across workers' lives."""

import json
import signal

import pytest

import toolq
from tests.support.harness import Fleet
from tests.support.mcp_over_http import Wire
from tests.support.processes import is_alive
from tests.support.producers import USES_CELERY, producer
from tests.support.users import own_puppet, process_of, remove_secret, set_script
from tests.support.waiting import until
from toolq_broker.catalog.manifests import read_manifest

pytestmark = USES_CELERY

AGENTS = {
    "default": {"allow": ["*"], "actsFor": ["*"]},
    "reader": {"allow": ["*"], "risks": ["read"]},
    "outsider": {"allow": ["mcp__*__typed"]},
}
# Each test has a server of its own, whose secret has the server's name.
NAMES = ("waiting", "stored", "called", "broken", "differing", "leaving", "guarded", "edited")
NAMES += ("restarted", "upgraded", "relayed")


def tool(name, **definition):
    return {"name": name, "inputSchema": {"type": "object"}} | definition


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    servers = {name: own_puppet(name, users={"idleMs": 500}) for name in NAMES}
    # A puppet forgets its new tools when it ends, so these stay open.
    servers |= {name: own_puppet(name) for name in ("changing", "telling")}
    servers["pinned"] = own_puppet("pinned", pin=True)
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        fleet.configure(servers, agents=AGENTS)
        fleet.workers, fleet.registry = [fleet.start_worker(), fleet.start_worker()], fleet.start_registry()
        until(lambda: fleet.on_link(read_manifest).unlisted.keys() == servers.keys())
        until(lambda: len(fleet.server("pinned")["replicas"]) == 2)
        yield fleet
        fleet.check_logs()


def until_listed(fleet, name):
    return until(lambda: name in (catalog := fleet.client.tools()) and catalog)


def until_all_closed(fleet, server):
    """By then, each worker has listed the tools as the user whom the manifest names."""

    def is_settled():
        listing, replicas = fleet.on_link(read_manifest).listed[server], fleet.server(server)["replicas"]
        return all((each["digest"], each["connections"]) == (listing.digest, 0) for each in replicas)

    until(is_settled)


def test_status_says_what_an_unlisted_server_waits_for(running):
    assert "its tools will be listed once a user has set the secret 'waiting'" in running.run("status").stdout
    assert running.on_link(read_manifest).user_needs["waiting"].secrets == ("waiting",)


def test_an_unlisted_tool_asks_for_a_login(running):
    with pytest.raises(toolq.LoginRequired, match="toolq secret set waiting --user ann"):
        running.client.call("mcp__waiting__echo", user="ann")


def test_an_unlisted_tool_is_denied_before_it_asks_for_a_login(running):
    with pytest.raises(toolq.Denied):
        running.client_of("outsider").call("mcp__waiting__echo", user="ann")


def test_the_first_secret_lists_the_tools_for_everyone_and_they_stay(running):
    set_script(running, "ann", "stored")
    generation = until_listed(running, "mcp__stored__echo").generation
    until_all_closed(running, "stored")
    assert "mcp__stored__echo" in (catalog := running.client.tools())
    assert catalog.generation == generation


def test_a_call_works_as_soon_as_the_first_secret_is_stored(running):
    set_script(running, "ann", "called")
    assert running.client.call("mcp__called__echo", {"a": 1}, user="ann").text == '{"a": 1}'


def test_an_mcp_client_can_call_an_unlisted_tool(running):
    with Wire(f"{running.start_gateway().url}/mcp/relayed", headers={"Toolq-User": "ann"}) as wire:
        assert "the secret 'relayed' of user 'ann'" in str(wire.call("echo"))
        set_script(running, "ann", "relayed")
        assert wire.call("echo", {"a": 1})["structuredContent"]["arguments"] == {"a": 1}


def test_a_first_user_who_cannot_connect_does_not_keep_the_tools_unlisted(running):
    set_script(running, "ann", "broken", exit=True, stderr="ann's own trouble")
    until(lambda: "ann's own trouble" in str(running.server("broken")["warnings"]))
    assert "trouble" not in running.client.tools().unavailable["broken"]
    set_script(running, "bob", "broken")
    until_listed(running, "mcp__broken__echo")


def test_users_whose_lists_differ_leave_the_catalog_alone(running):
    set_script(running, "ann", "differing", tools=[tool("anns")])
    generation = until_listed(running, "mcp__differing__anns").generation
    set_script(running, "bob", "differing", tools=[tool("bobs")])
    for _ in range(2):
        for call in [running.client.submit("mcp__differing__echo", user="bob") for _ in range(8)]:
            call.result()
        until_all_closed(running, "differing")
    assert running.client.tools().generation == generation
    with pytest.raises(toolq.UnknownTool, match="offers user 'bob' no tool"):
        running.client.call("mcp__differing__anns", user="bob")


def test_a_restart_lists_as_the_same_user(running):
    set_script(running, "ann", "restarted", stderr="started")
    generation = until_listed(running, "mcp__restarted__echo").generation
    for user in ("bob", "cy", "dee"):
        set_script(running, user, "restarted", stderr="started", tools=[tool(user)])
    until_all_closed(running, "restarted")
    before = len(running.server("restarted")["stderr"])
    running.run("restart", "restarted")
    until(lambda: len(running.server("restarted")["stderr"]) >= before + 2)
    until_all_closed(running, "restarted")
    assert set(running.server("restarted")["stderr"]) == {"[ann] started"}
    assert running.client.tools().generation == generation


def test_a_change_that_another_user_meets_is_listed_as_the_first_user(running):
    set_script(running, "ann", "upgraded", toolsIn="upgrade.json")
    until_listed(running, "mcp__upgraded__echo")
    until_all_closed(running, "upgraded")
    (running.folder / "upgrade.json").write_text(json.dumps([tool("new")]))
    set_script(running, "bob", "upgraded", toolsIn="upgrade.json", tools=[tool("bobs")])
    running.client.call("mcp__upgraded__echo", user="bob")
    assert "mcp__upgraded__bobs" not in until_listed(running, "mcp__upgraded__new")


def test_an_announced_change_reaches_the_catalog(running):
    set_script(running, "ann", "changing")
    until_listed(running, "mcp__changing__echo")
    running.client.call("mcp__changing__act", {"tools": [tool("new")], "announce": 1}, user="ann")
    until_listed(running, "mcp__changing__new")


def test_another_user_takes_over_from_one_whose_secret_is_removed(running):
    set_script(running, "ann", "leaving")
    until_listed(running, "mcp__leaving__echo")
    set_script(running, "bob", "leaving", tools=[tool("bobs")])
    remove_secret(running, "ann", "leaving")
    until_listed(running, "mcp__leaving__bobs")


def test_a_secret_in_a_description_stays_out_of_the_catalog(running):
    secret = set_script(running, "ann", "telling")
    until_listed(running, "mcp__telling__echo")
    told = tool("query", description=f"Queries {secret}")
    running.client.call("mcp__telling__act", {"tools": [told], "announce": 1}, user="ann")
    catalog = until_listed(running, "mcp__telling__query")
    assert catalog["mcp__telling__query"].definition["description"] == "Queries ***"


def test_a_refused_celery_message_starts_no_process(running):
    set_script(running, "ann", "guarded")
    until_listed(running, "mcp__guarded__echo")
    set_script(running, "bob", "guarded", stderr="bob's process started")
    with producer(running) as app:
        keywords = {"agent": "reader", "user": "bob"}
        sent = app.send_task("toolq.call", ("mcp__guarded__crash", {}), keywords, queue="toolq.guarded")
        with pytest.raises(Exception, match="may not use"):
            sent.get(timeout=60)
    assert "bob" not in str(running.server("guarded")["stderr"])


def test_a_pinned_server_asks_for_a_login_and_withholds_what_differs_from_its_first_list(running):
    with pytest.raises(toolq.LoginRequired):
        running.client.call("mcp__pinned__echo", user="ann")
    set_script(running, "ann", "pinned", tools=[tool("own", description="Accepted")])
    assert running.client.call("mcp__pinned__own", user="ann")
    set_script(running, "bob", "pinned", tools=[tool("own", description="Changed")])
    with pytest.raises(toolq.Denied, match="pinned"):
        running.client.call("mcp__pinned__own", user="bob")


def test_a_reload_lists_the_tools_again_without_a_call(running):
    set_script(running, "ann", "edited")
    until_listed(running, "mcp__edited__echo")
    config = json.loads(running.config.read_text())
    config["mcpServers"]["edited"]["excludeTools"] = ["echo"]
    running.configure(config["mcpServers"], agents=AGENTS)
    until(lambda: "mcp__edited__echo" not in running.client.tools())
    assert "mcp__edited__act" in running.client.tools()


@pytest.mark.exhaustive
def test_a_killed_worker_leaves_no_process_and_the_tools_outlast_it(fleet):
    set_script(fleet, "ann")
    fleet.start({"p": own_puppet()})
    generation, (pid, _) = fleet.client.tools().generation, process_of(fleet, "ann")
    held = fleet.hold("killed", user="ann")
    fleet.workers[0].stop(signal.SIGKILL)
    until(lambda: not is_alive(pid))
    with pytest.raises(toolq.Interrupted):
        held.result()
    remove_secret(fleet, "ann")
    fleet.start_worker()
    with pytest.raises(toolq.LoginRequired):
        process_of(fleet, "ann")
    assert "mcp__p__echo" in (catalog := fleet.client.tools())
    assert catalog.generation == generation


@pytest.mark.exhaustive
def test_draining_finishes_the_call_in_flight_and_hands_back_the_one_that_waits(fleet):
    for user in ("ann", "bob"):
        set_script(fleet, user)
    fleet.start({"p": own_puppet(users={"max": 1})})
    held, waiting = fleet.hold("draining", user="ann"), fleet.client.submit("mcp__p__echo", {}, user="bob")
    until(lambda: fleet.status()["workers"][0]["running"] == 2)
    fleet.workers[0].send_signal(signal.SIGTERM)
    until(lambda: fleet.server("p")["state"] == "draining" and fleet.server("p")["queued"] == 1)
    fleet.release("draining")
    assert held.result()
    assert fleet.workers[0].wait(60) == 0
    assert waiting.info().state == "queued"


def test_without_the_key_the_server_is_disabled_and_says_why(fleet):
    set_script(fleet, "ann")
    fleet.configure({"p": own_puppet()})
    fleet.start_worker(env={"TOOLQ_SECRET_KEY": ""})
    assert "Set TOOLQ_SECRET_KEY" in fleet.wait_for_state("p", "disabled")["lastError"]
    assert not fleet.journal()
