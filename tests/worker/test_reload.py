"""Changing the fleet without a restart."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.harness import puppet
from tests.support.matrix import exhaustive
from tests.support.processes import is_alive
from tests.support.waiting import until


def about(fleet, server):
    return json.loads(fleet.client.call(f"mcp__{server}__act").text)


@contextmanager
def under_load(fleet, *tools):
    """Any call that fails meanwhile fails the test."""
    stop = threading.Event()

    def keep_calling(tool):
        calls = 0
        while not stop.is_set():
            assert not fleet.client.call(tool, {"sleep": 0.01}).is_error
            calls += 1
        return calls

    with ThreadPoolExecutor(4 * len(tools)) as threads:
        callers = [threads.submit(keep_calling, tool) for tool in tools * 4]
        try:
            yield
        finally:
            stop.set()
        assert all(caller.result() for caller in callers)


def test_servers_are_added_replaced_and_removed_under_load(fleet):
    fleet.start({"kept": puppet(), "replaced": puppet(env={"V": "1"}), "removed": puppet()})
    before = {name: about(fleet, name)["pid"] for name in ("kept", "replaced", "removed")}
    last_of_removed = fleet.hold("last", "mcp__removed__wait")
    with under_load(fleet, "mcp__kept__act", "mcp__replaced__act"):
        fleet.configure({"kept": puppet(), "replaced": puppet(env={"V": "2"}), "added": puppet()})
        fleet.wait_for("added")
        until(lambda: about(fleet, "replaced")["env"]["V"] == "2")
        until(lambda: {tool.server for tool in fleet.client.tools()} == {"kept", "replaced", "added"})
    fleet.release("last")
    assert last_of_removed.result().text == "released last"
    assert about(fleet, "kept")["pid"] == before["kept"]
    assert not about(fleet, "added")["env"].get("V")
    until(lambda: not is_alive(before["replaced"]) and not is_alive(before["removed"]))


def test_a_replaced_server_finishes_its_calls_first(fleet):
    generation = fleet.start({"p": puppet()}).client.tools().generation
    call = fleet.hold("slow")
    fleet.configure({"p": puppet(env={"V": "2"})})
    fleet.wait_for_state("p", "connecting")
    waiting = fleet.client.submit("mcp__p__act")
    assert len(fleet.journal("start")) == 1
    fleet.release("slow")
    assert call.result().text == "released slow"
    assert json.loads(waiting.result().text)["env"]["V"] == "2"
    assert fleet.client.tools().generation == generation


def ask_and_wait(fleet):
    question = {"method": "elicitation/create", "params": {"message": "?", "requestedSchema": {"type": "object"}}}
    call = fleet.client.submit("mcp__p__act", {"question": question}, answers=["elicitation"])
    until(call.questions)
    return call


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["reload", *exhaustive("restart")])
def test_an_open_question_holds_up_no_other_call(fleet, how):
    old = about(fleet.start({"p": puppet()}), "p")["pid"]
    asking = ask_and_wait(fleet)
    if how == "reload":
        fleet.configure({"p": puppet(env={"V": "2"})})
    else:
        fleet.run("restart", "p")
    until(lambda: fleet.server("p")["state"] != "connected")
    assert about(fleet, "p")["pid"] != old
    [name] = asking.questions()
    asking.answer(name, {"action": "accept"})
    assert json.loads(asking.result().text) == {"action": "accept"}
    until(lambda: not is_alive(old))


def test_a_long_call_in_one_session_holds_up_no_new_session(fleet):
    fleet.start({"p": puppet(sessions=True)})
    with fleet.client.session() as old, fleet.client.session() as new:
        long_call = old.submit("mcp__p__wait", {"tag": "long"})
        until(lambda: fleet.runs("long"))
        fleet.configure({"p": puppet(sessions=True, env={"V": "2"})})
        fleet.wait_for_state("p", "connecting")
        assert json.loads(new.call("mcp__p__act").text)["env"]["V"] == "2"
        fleet.release("long")
        assert long_call.result().text == "released long"


def test_a_server_that_cant_run_beside_its_old_copy_starts_when_that_has_gone(fleet):
    lock = fleet.folder / "lock"
    entry = puppet(script={"failWhile": str(lock)}, reconnect={"initialDelayMs": 600_000, "maxDelayMs": 600_000})
    long_call = fleet.start({"p": entry}).hold("long")
    lock.touch()
    fleet.run("restart", "p")
    fleet.wait_for_state("p", "draining")
    waiting = fleet.client.submit("mcp__p__echo")
    fleet.wait_for_state("p", "backoff")
    lock.unlink()
    fleet.release("long")
    assert long_call.result().text == "released long"
    assert waiting.result().text == "{}"


def test_a_config_that_doesnt_validate_is_reported_and_the_running_one_stays(fleet):
    pid = about(fleet.start({"p": puppet()}), "p")["pid"]
    fleet.config.write_text('{"mcpServers": {\n"p": }')
    until(lambda: "line 2" in fleet.workers[0].log and "line 2" in fleet.registry.log)
    fleet.configure({"p": puppet(reconnect={"maxAttempts": 0})})
    until(lambda: "reconnect.maxAttempts" in fleet.workers[0].log)
    assert about(fleet, "p")["pid"] == pid


def test_a_swapped_symlink_is_followed(fleet):
    """As Kubernetes mounts a ConfigMap: toolq.json -> ..data/toolq.json, and ..data is what changes."""

    def mount(version):
        (fleet.folder / version).mkdir()
        fleet.configure({"p": puppet(env={"V": version})}, fleet.folder / version / "toolq.json")
        (fleet.folder / "..new").symlink_to(version)
        (fleet.folder / "..new").replace(fleet.folder / "..data")

    mount("one")
    fleet.config.symlink_to("..data/toolq.json")
    fleet.start_worker()
    fleet.start_registry()
    fleet.wait_for("p")
    mount("two")
    assert until(lambda: (seen := about(fleet, "p"))["env"]["V"] == "two" and seen)["cwd"] == str(fleet.folder)


def test_a_rotated_secret_in_an_env_file_replaces_its_server(fleet):
    (fleet.folder / ".env").write_text("TOKEN=first\n")
    fleet.start({"p": puppet(envFile=".env")})
    (fleet.folder / ".env").write_text("TOKEN=second\n")
    until(lambda: about(fleet, "p")["env"]["TOKEN"] == "second")


def test_sighup_reloads_and_touches_nothing_that_is_unchanged(fleet):
    pid = about(fleet.start({"p": puppet()}), "p")["pid"]
    for process in (fleet.workers[0], fleet.registry):
        process.send_signal(signal.SIGHUP)
        until(lambda process=process: "Reloading the config" in process.log)
    assert about(fleet, "p")["pid"] == pid


def test_a_change_of_config_revives_a_disabled_server(fleet):
    fleet.configure({"p": puppet(script={"exit": True}, reconnect={"enabled": False})})
    fleet.start_worker()
    fleet.start_registry()
    fleet.wait_for_state("p", "disabled")
    fleet.configure({"p": puppet()})
    fleet.wait_for("p")
    assert fleet.client.call("mcp__p__echo").text == "{}"
