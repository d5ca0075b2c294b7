import asyncio
import json
import signal
import subprocess

import pytest

from tests.support.harness import puppet
from tests.support.processes import clean_environment, toolq_command
from tests.support.waiting import PATIENCE, until


def test_call_types_values_by_the_schema(running):
    values = [
        "count=3",
        "label=007",
        "loud=True",
        "tags=1",
        "tags=b c",
        "note=12",
        "extra={}",
        "--args",
        '{"count": 1, "k": 2}',
    ]
    done = running.run("call", "mcp__p__typed", *values)
    assert json.loads(done.stdout) == {
        "count": 3,
        "label": "007",
        "loud": True,
        "tags": ["1", "b c"],
        "note": "12",
        "extra": {},
        "k": 2,
    }
    assert json.loads(running.run("call", "mcp__p__echo", "--args", "-", input='{"a": 1}').stdout) == {"a": 1}


def test_a_repeated_name_is_an_array_whatever_else_it_may_be(running):
    assert json.loads(running.run("call", "mcp__p__echo", "path=a", "path=2").stdout) == {"path": ["a", 2]}
    assert "`label`" in running.run("call", "mcp__p__typed", "count=1", "label=a", "label=b").stderr


def test_call_and_result_as_json(running):
    called = running.json("call", "mcp__p__echo", "a=b", "--key", "k", "--agent", "cli")
    assert (called["state"], called["error"], called["result"]["content"][0]["text"]) == (
        "completed",
        None,
        '{"a": "b"}',
    )
    assert running.json("result", called["id"]) == called
    failed = running.json("call", "mcp__p__typed", "count=three")
    assert (failed["state"], failed["result"], failed["error"]["code"]) == ("failed", None, "invalid_arguments")


def test_no_wait_and_result(running):
    call_id = running.run("call", "mcp__p__wait", "tag=later", "--no-wait").stdout.strip()
    until(lambda: running.runs("later"))
    assert running.run("result", call_id, "--no-wait").stdout == "running\n"
    running.release("later")
    assert running.run("result", call_id).stdout == "released later\n"


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        (["call", "echo"], 1, "Did you mean mcp__p__echo?"),
        (["call", "mcp__p__typed", "count=0"], 1, "`count`"),
        (["events", "--after", "abc"], 2, "isn't an event's id"),
        (["call", "mcp__p__wait", "tag=x", "--timeout", "0.1"], 1, "timeout: "),
        (["call", "mcp__p__echo", "oops"], 2, "NAME=VALUE"),
        (["call", "mcp__p__echo", "--args", "[1]"], 2, "--args must be a JSON object"),
        (["result", "nothing"], 1, "unknown_call"),
        (["cancel"], 2, "a call's id, or filters"),
        (["calls", "--since", "whenever"], 2, "--since"),
        (["logs", "q"], 1, "no server named 'q'"),
        (["restart", "q"], 1, "no server named 'q'"),
        (["status", "--redis", "localhost:6379"], 2, "Redis URL is malformed"),
        (["status", "--namespace", "a b"], 2, "namespace"),
        (["worker", "absent.json"], 2, "Can't read absent.json"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_a_short_message(running, arguments, status, complaint):
    done = running.run(*arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (status, "", 1)
    assert complaint in done.stderr


def test_a_worker_for_a_server_that_isnt_configured(fleet):
    done = fleet.run("worker", fleet.configure({"git": puppet()}), "--server", "gti")
    assert (done.returncode, "Did you mean git?" in done.stderr) == (2, True)


def test_with_no_stack_and_no_url(tmp_path):
    done = toolq_command("tools", env=clean_environment(TOOLQ_DATA_DIR=str(tmp_path)))
    assert (done.returncode, "Start one with `toolq up CONFIG`" in done.stderr) == (1, True)


@pytest.mark.exhaustive
def test_a_call_with_no_worker_says_so_and_ends(fleet):
    fleet.start({"p": puppet()})
    assert fleet.run("health", "worker").returncode == 0
    fleet.workers[0].stop()
    assert fleet.run("health", "worker").returncode == 1
    done = fleet.run("call", "mcp__p__echo", "--queue-timeout", "0.3")
    assert (done.returncode, "no worker serves 'p'" in done.stderr, "expired" in done.stderr) == (1, True, True)


def test_a_tools_own_failure_is_printed_as_text_and_exits_with_1(running):
    raw = json.dumps({"content": [{"type": "text", "text": "\x1b[2J[bold]no"}], "isError": True})
    done = running.run("call", "mcp__p__act", "--args", json.dumps({"raw": raw}))
    assert (done.returncode, done.stdout) == (1, "\\x1b[2J[bold]no\n")


def test_ctrl_c_cancels_the_call(running):
    caller = running.spawn("call", "mcp__p__wait", "tag=ctrl-c", "--agent", "ctrl-c")
    until(lambda: running.runs("ctrl-c"))
    assert caller.stop(signal.SIGINT) != 0
    assert [info.state for info in running.client.calls(agent="ctrl-c")] == ["cancelled"]


@pytest.mark.cluster_too
def test_tools_and_status(running):
    listed = running.json("tools", "says")
    assert listed["generation"] == running.client.tools().generation
    [tool] = listed["tools"]
    assert (
        tool.items()
        >= {
            "name": "mcp__p__echo",
            "server": "p",
            "remoteName": "echo",
            "risk": "read",
            "inputSchema": {"type": "object"},
        }.items()
    )
    assert "mcp__p__echo          read (a guess)  Says its arguments back" in running.run("tools").stdout
    assert (
        running.json("status")["servers"][0].items()
        >= {"name": "p", "state": "connected", "tools": 7, "queued": 0}.items()
    )


def test_calls_are_found_cancelled_and_retried_by_filters(running):
    def ids(command, *filters):
        return [each["id"] for each in running.json(command, "--agent", "bulk", *filters)["calls"]]

    made = [
        running.run(
            "call", "mcp__p__wait", f"tag=bulk{n}", "--agent", "bulk", "--no-wait", "--timeout", seconds
        ).stdout.strip()
        for n, seconds in enumerate([0.1, 600, 600])
    ]
    until(lambda: running.runs("bulk2") and running.client.get(made[0]).state() == "failed")
    assert ids("calls", "--server", "p", "--since", "1h") == made[::-1]
    assert (ids("calls", "--state", "failed"), ids("calls", "--server", "q"), ids("calls", "--limit", 1)) == (
        made[:1],
        [],
        made[2:],
    )
    assert ids("cancel", "--dry-run") == ids("cancel") == made[1:]
    assert ids("retry", "--dry-run") == made[:1]
    [again] = running.json("retry", "--agent", "bulk")["calls"]
    assert (again["retryOf"], again["agent"]) == (made[0], "bulk")
    until(lambda: running.runs("bulk0") == 2)
    assert "it is failed already" in running.run("cancel", made[0]).stderr


async def test_cancelling_a_backlog_starts_none_of_it(fleet):
    fleet.start({"p": puppet(concurrency=2)})
    async with fleet.async_client() as client:
        await asyncio.gather(*(client.submit("mcp__p__wait", {"tag": "backlog"}) for _ in range(1200)))
    until(lambda: fleet.runs("backlog") == 2)
    assert (len(fleet.json("cancel", "--server", "p")["calls"]), fleet.runs("backlog")) == (1200, 2)
    assert len(fleet.audit(type="call_cancelled")) == 1200


def test_events_for_a_terminal_and_as_json_lines(running):
    call_id = running.client.call("mcp__p__act", {"progress": 1}).call_id
    readable, lines = (running.spawn("events", "--after", "0", *flags) for flags in ([], ["--json"]))
    until(lambda: readable.log.count(call_id) == 3 and lines.log.count(call_id) == 3)
    for process in (readable, lines):
        process.stop(signal.SIGINT)
    assert f"tool_progress  mcp__p__act  1/1  {call_id}" in readable.log
    kinds = {json.loads(line)["type"] for line in lines.log.splitlines() if line.startswith("{")}
    assert kinds - {"call_retried", "call_cancelled"} == {
        "server_state",
        "tools_changed",
        "tool_start",
        "tool_progress",
        "tool_result",
    }


def test_a_closed_pipe_is_no_error(running):
    events = running.spawn("events", "--after", "0", stdout=subprocess.PIPE)
    events.stdout.close()
    events.wait(PATIENCE)
    assert events.log == ""
