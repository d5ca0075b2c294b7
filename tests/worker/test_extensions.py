"""Python tools, hooks, plugins and services."""

import shutil

import pytest

import toolq
from tests.support.harness import ROOT, Fleet, puppet
from tests.support.waiting import until
from tests.worker.test_reload import under_load


def with_extensions(fleet):
    shutil.copy(ROOT / "tests/support/servers/extensions.py", fleet.folder)
    return fleet


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        servers = {"p": puppet(), "py": {"python": "extensions"}, "one": {"python": "extensions:add"}}
        plugins = [
            {"use": "extensions:hooks", "config": {"name": "first"}},
            {"use": "extensions:guard", "config": {"version": 1}},
        ]
        yield with_extensions(fleet).start(servers, plugins=plugins)


def test_a_typed_function_is_listed_like_any_tool(running):
    catalog = running.client.tools()
    add = catalog["mcp__py__add"]
    assert (add.description, add.transport, add.repeatable) == ("[MCP:py] Adds two numbers.", "python", False)
    assert add.input_schema["required"] == ["a"]
    assert add.input_schema["properties"]["b"]["description"] == "The other one"
    assert [tool.name for tool in catalog if tool.server == "one"] == ["mcp__one__add"]
    [shift] = [tool for tool in catalog if tool.remote_name == "shift.point"]
    assert (shift.risk, shift.repeatable) == ("write", True)
    result = running.client.call(shift.name, {"point": {"x": 1, "y": 2}, "schema": "right"})
    assert (result.structured, result.text) == ({"x": 2, "y": 2}, '{"x":2,"y":2}')


def test_a_native_tool_shares_the_pipeline(running):
    result = running.client.call("mcp__py__add", {"a": 2})
    assert (result.text, result.structured, result.raw["seenBy"]) == ("3", {"result": 3}, ["first"])
    assert running.audit(result.call_id)[0]["transport"] == "python"
    with pytest.raises(toolq.InvalidArguments, match="`a`"):
        running.client.call("mcp__py__add", {"a": "two"})


@pytest.mark.parametrize(("how", "text"), [("raise", "KeyError: 'missing'"), ("exit", "SystemExit: 9")])
def test_a_native_tools_exception_is_its_result(running, how, text):
    result = running.client.call("mcp__py__misbehave", {"how": how})
    assert (result.is_error, result.text) == (True, text)


@pytest.mark.parametrize("whole_task", [False, True])
def test_a_stray_cancellation_fails_only_its_call(running, whole_task):
    with pytest.raises(toolq.ServerError):
        running.client.call("mcp__py__cancel_itself", {"whole_task": whole_task})
    assert running.client.call("mcp__py__add", {"a": 1}).text == "2"


def test_a_blocking_tool_stalls_nothing_and_can_time_out(running):
    gate = running.folder / "gate"
    blocked = running.client.submit("mcp__py__block", {"path": str(gate)})
    until(gate.with_suffix(".started").exists)
    assert running.client.call("mcp__py__add", {"a": 1}).text == "2"
    with pytest.raises(toolq.Timeout):
        running.client.call("mcp__py__block", {"path": str(gate)}, timeout=0.2)
    gate.touch()
    assert blocked.result().text == "unblocked"


def test_hooks_wrap_and_change_a_result(running):
    assert running.client.call("mcp__p__echo").raw.items() >= {"wrapped": True, "seenBy": ["first"], "guard": 1}.items()
    assert running.client.call("mcp__p__echo", {"hook": "cached", "tag": "cached"}).text == "from the cache"
    assert running.runs("cached") == 0


def test_arguments_that_a_hook_changed_are_validated_again(running):
    changed = running.client.call("mcp__p__typed", {"count": 1, "hook": "rewrite", "to": 5})
    assert changed.structured["arguments"]["count"] == 5
    with pytest.raises(toolq.InvalidArguments, match="`count`"):
        running.client.call("mcp__p__typed", {"count": 1, "hook": "rewrite", "to": "five"})


@pytest.mark.parametrize(
    ("hook", "error", "words", "runs"),
    [
        ("deny", toolq.Denied, "Not for None", 0),
        ("raise", toolq.Denied, "ValueError: a bug", 0),
        ("exit", toolq.Denied, "SystemExit", 0),
        ("raise-after", toolq.ServerError, "a later bug", 1),
        ("twice", toolq.ServerError, "a second time", 1),
    ],
)
def test_a_hook_that_refuses_or_raises_fails_that_call_only(running, hook, error, words, runs):
    with pytest.raises(error, match=words) as caught:
        running.client.call("mcp__p__echo", {"hook": hook, "tag": hook})
    assert (running.runs(hook), caught.value.may_have_run) == (runs, bool(runs))
    assert running.audit(caught.value.call_id)[0]["remoteToolName"] == "echo"
    assert not running.client.call("mcp__p__echo").is_error


def test_no_call_slips_past_a_hook_while_it_is_replaced(fleet):
    def configure(**config):
        fleet.configure({"p": puppet()}, plugins=[{"use": "extensions:guard", "config": config}])

    with_extensions(fleet).start({"p": puppet()}, plugins=[{"use": "extensions:guard", "config": {"version": 1}}])
    configure(version=2)
    until(lambda: fleet.client.call("mcp__p__echo").raw["guard"] == 2)
    configure(version=3, broken=True)
    until(lambda: fleet.client.call("mcp__p__echo").raw["guard"] == 2 and "misconfigured" in fleet.workers[0].log)
    fleet.configure({"p": puppet()})
    until(lambda: "guard" not in fleet.client.call("mcp__p__echo").raw)
    assert len(fleet.journal("start")) == 1


def test_a_plugin_follows_the_provider_of_its_service(fleet):
    journal = fleet.folder / "plugins.txt"
    shell = {"use": "extensions:shell", "name": "shell", "config": {"journal": str(journal)}}

    def runner(place):
        return {"use": "extensions:runner", "config": {"journal": str(journal), "place": place}}

    with_extensions(fleet).start({}, plugins=[shell])
    until(lambda: "waits for the service 'runner'" in fleet.workers[0].log)
    fleet.configure({}, plugins=[shell, runner("local")])
    fleet.wait_for("shell")
    generation = fleet.client.tools().generation
    with under_load(fleet, "mcp__shell__where"):
        fleet.configure({}, plugins=[shell, runner("remote")])
        until(lambda: fleet.client.call("mcp__shell__where").text.startswith("remote"))
    assert fleet.client.tools().generation == generation
    fleet.client.call("mcp__shell__withdraw")
    until(lambda: [tool.name for tool in fleet.client.tools()] == ["mcp__shell__withdraw"])
    fleet.configure({}, plugins=[shell])
    until(lambda: len(fleet.client.tools()) == 0)
    closing = ["close shell, registered second", "close shell, registered first"]
    assert journal.read_text().splitlines() == [
        *("open local", "open shell", *closing, "close local"),
        *("open remote", "open shell", *closing, "close remote"),
    ]


def test_a_worker_doesnt_start_without_its_plugins(fleet):
    done = fleet.run("worker", fleet.configure({"p": puppet()}, plugins=[{"use": "no_such_module:setup"}]))
    assert done.returncode == 2
    assert "no_such_module" in done.stderr


def test_the_examples(fleet):
    configs = [ROOT / "examples/mcp.json", ROOT / "examples/extras.yaml"]
    fleet.spawn("worker", *configs, "--server", "words")
    fleet.spawn("registry", *configs)
    fleet.wait_for("words")
    result = fleet.client.call("mcp__words__most_common", {"text": "xoxb-0123456789 xoxb-0123456789 b", "count": 1})
    assert result.text == '{"[masked]":2}'


def hang_a_thread(fleet, gate, tool="block"):
    call = fleet.client.submit(f"mcp__py__{tool}", {"path": str(gate)})
    until(gate.with_suffix(".started").exists)
    call.cancel()


def hung_threads(fleet):
    return sum(int(warning.split()[0]) for warning in fleet.server("py")["warnings"] if "threads" in warning)


@pytest.mark.exhaustive
def test_hung_threads_count_against_concurrency_across_a_restart_and_a_reload(fleet):
    entry = {"python": "extensions", "concurrency": 2}
    with_extensions(fleet).start({"py": entry})
    hang_a_thread(fleet, fleet.folder / "first")
    fleet.run("restart", "py")
    until(lambda: fleet.server("py")["replicas"][0]["reconnects"])
    hang_a_thread(fleet, fleet.folder / "second")
    fleet.configure({"py": entry | {"excludeTools": ["misbehave"]}})
    until(lambda: "mcp__py__misbehave" not in [tool.name for tool in fleet.client.tools()])
    with pytest.raises(toolq.ServerUnavailable, match="2 of its threads still run") as caught:
        fleet.client.call("mcp__py__block", {"path": str(fleet.folder / "third")})
    assert not caught.value.may_have_run
    assert not (fleet.folder / "third.started").exists()
    assert "2 of its threads still run" in fleet.run("status").stdout


def test_a_call_waits_in_the_queue_for_a_hung_thread_to_return(fleet):
    with_extensions(fleet).start({"py": {"python": "extensions", "concurrency": 2}})
    hang_a_thread(fleet, hung := fleet.folder / "hung")
    until(lambda: hung_threads(fleet) == 1)
    fleet.client.submit("mcp__py__block", {"path": str(fleet.folder / "busy")})
    until((fleet.folder / "busy.started").exists)
    waiting = fleet.client.submit("mcp__py__add", {"a": 1})
    assert (hung_threads(fleet), waiting.state()) == (1, "queued")
    hung.touch()
    assert waiting.result().text == "2"
    until(lambda: hung_threads(fleet) == 0)


@pytest.mark.exhaustive
def test_a_worker_exits_though_threads_hang(fleet):
    with_extensions(fleet).start({"py": {"python": "extensions"}})
    hang_a_thread(fleet, fleet.folder / "never")
    hang_a_thread(fleet, fleet.folder / "nor-this", "block_elsewhere")
    until(lambda: hung_threads(fleet) == 1)
    assert fleet.workers[0].stop() == 0
