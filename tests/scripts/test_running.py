"""What a script can do, what its caller is told, and its limits."""

import pytest

import toolq
from tests.support.harness import Fleet, puppet
from tests.support.producers import USES_CELERY, producer
from tests.support.scripts import failure_of, run, start_with_scripts, step_of, submit, value_of, waiting_at
from tests.support.stored import delete_keys
from tests.support.waiting import PATIENCE, until
from toolq_broker.calls.record import read_record
from toolq_config.documents import ConfigError
from toolq_config.loading import load
from toolq_core.names import RUN_SCRIPT

pytestmark = USES_CELERY

LIMITS = {
    "concurrency": 1,
    "cpuMs": 400,
    "memoryBytes": 32_000_000,
    "maxSteps": 30,
    "maxStepsAtOnce": 10,
    "stateBytes": 1_000_000,
    "outputBytes": 10_000,
}
AGENTS = {
    "default": {"allow": ["*"]},
    "careful": {"allow": ["*"], "deny": ["mcp__p__crash"], "requireApproval": ["mcp__p__act"]},
    "single": {"allow": ["*"], "maxPending": 1},
    "per-user": {"allow": ["*"], "perUser": {"maxPending": 1}},
    "paced": {"allow": ["*"], "rate": "3/s"},
}
# With a timeout under cpuMs, it always meets the timeout first.
NEVER_WAITS = "import asyncio\nawait call('mcp__p__echo')\nwhile True: await asyncio.sleep(0)"
HOOKS = """
from pathlib import Path

def note(when, call):
    if call.agent == "hooked":
        with Path(__file__).with_name("hooked").open("a") as file:
            print(f"{when}-{call.tool.remote_name}", file=file)

async def around(call, proceed):
    try:
        return await proceed()
    except Exception:
        note("failed", call)
        raise

def setup(scope, config):
    scope.before(lambda call: note("before", call))
    scope.around(around)
    scope.after(lambda call, result: note("after", call))
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    servers = {
        "p": puppet(),
        "fragile": puppet(),
        "stateful": puppet(sessions=True),
        "brief": puppet(maxOutputBytes=20),
    }
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as shared:
        (shared.folder / "noting.py").write_text(HOOKS)
        yield start_with_scripts(shared, servers, scripts=LIMITS, agents=AGENTS, plugins=[{"use": "noting:setup"}])
        shared.check_logs()


def gathering(tags):
    return f"""
        import asyncio
        replies = await asyncio.gather(*[call("mcp__p__echo", {{"tag": tag}}) for tag in {tags}])
        [reply["structured"]["arguments"]["tag"] for reply in replies]
    """


@pytest.mark.cluster_too
def test_the_last_expression_is_the_result(running):
    code = """
        total = 0
        for order in [17, 18]:
            reply = await call("mcp__p__echo", {"order": order})
            total += reply["structured"]["arguments"]["order"]
        {"total": total, "failed": reply["is_error"]}
    """
    result = run(running.client, code)
    assert result.text == '{"total":35,"failed":false}'
    assert result.structured == {"result": {"total": 35, "failed": False}}


def test_what_it_prints_follows_its_result(running):
    assert run(running.client, "print('so far', 1)\n2").text == "2\nPrinted:\nso far 1"


@pytest.mark.parametrize("code", ["```python\nx = 1\n1 / 0\n```\n", "\n    x = 1\n    1 / 0\n  "])
def test_a_fenced_or_indented_script_runs_and_keeps_its_line_numbers(running, code):
    assert running.client.run(code).text.startswith("Line 3: ZeroDivisionError")


@pytest.mark.parametrize(
    ("code", "steps"),
    [
        ("async def main(): await call('mcp__p__echo')", "No step had run."),
        ("result = await call('mcp__p__echo')", "1 mcp__p__echo, line 1: completed"),
    ],
)
def test_a_script_that_says_nothing_is_told_what_ran(running, code, steps):
    result = run(running.client, code)
    value, advice, *_, last = result.text.splitlines()
    assert (value_of(result), value, "end it with an expression" in advice, last) == (None, "null", True, steps)


def test_a_script_that_ignores_a_failed_step_is_told_of_it(running):
    result = run(running.client, "await call('mcp__p__echo')\nawait try_call('mcp__p__' + 'missing')\n'all done'")
    assert result.text.splitlines() == [
        '"all done"',
        "Steps that failed: 1 of 2. The first was mcp__p__missing, line 2: unknown_tool, and did not run.",
    ]


def test_a_script_that_never_awaits_its_own_functions_is_told_that_it_made_no_call(running):
    result = run(running.client, "async def one(): await call('mcp__p__echo')\nlen([one() for _ in range(3)])")
    assert result.text == "3\nIt made no call."


def test_a_call_inside_map_is_told_what_to_use(running):
    result = run(running.client, "list(map(lambda _: call('mcp__p__echo'), [1]))")
    assert "Use a comprehension" in failure_of(result)["error"]


def test_exceptions_and_odd_keys_in_a_result_become_text(running):
    result = run(running.client, "{None: [ValueError('bad')], ('a', 1): 2, 3: 4}")
    assert value_of(result) == {"null": ["ValueError: bad"], '["a",1]': 2, "3": 4}


def test_keys_that_are_the_same_as_text_are_an_error(running):
    assert "two keys" in failure_of(run(running.client, "{None: 1, 'null': 2}"))["error"]


def test_a_script_reads_a_text_that_is_cut_for_models(running):
    code = "len((await call('mcp__brief__echo', {'word': 'x' * 500}))['text'])"
    assert value_of(run(running.client, code)) > 500


def test_a_step_is_a_call_of_the_same_agent_and_user(running):
    script = submit(running.client_of("careful"), "await call('mcp__p__echo')", user="ana")
    script.result()
    [entry] = running.audit(parent=script.id)
    assert (entry["agent"], entry["user"], entry["tool"]) == ("careful", "ana", "mcp__p__echo")
    assert step_of(running, script, 1).info().parent == script.id


def test_a_step_is_in_the_session_of_its_script(running):
    with running.client.session() as session:
        session.call("mcp__stateful__echo", {"tag": "outside"})
        value_of(run(session, "await call('mcp__stateful__echo', {'tag': 'inside'})"))
    calls = [entry for entry in running.journal("tools/call") if entry["params"]["arguments"].get("tag")]
    pids = {entry["params"]["arguments"]["tag"]: entry["pid"] for entry in calls}
    assert pids["inside"] == pids["outside"]


def test_gathered_steps_run_side_by_side(running):
    code = """
        import asyncio
        replies = await asyncio.gather(call("mcp__p__wait", {"tag": "left"}), call("mcp__p__wait", {"tag": "right"}))
        [reply["text"] for reply in replies]
    """
    script = submit(running.client, code)
    until(lambda: running.runs("left") and running.runs("right"))
    running.release("right")
    running.release("left")
    assert value_of(script.result()) == ["released left", "released right"]


def test_try_call_gathers_with_partial_failures(running):
    code = """
        import asyncio
        replies = await asyncio.gather(*[try_call("mcp__p__" + name) for name in ["echo", "crash"]])
        [reply["error"] and [reply["error"]["code"], reply["error"]["may_have_run"]] for reply in replies]
    """
    assert value_of(run(running.client_of("careful"), code)) == [None, ["denied", False]]


def test_a_denied_step_raises_and_is_audited(running):
    script = submit(running.client_of("careful"), "await call('mcp__p__' + 'crash')")
    assert failure_of(script.result())["error"].startswith("RuntimeError: denied: ")
    assert [entry["code"] for entry in running.audit(parent=script.id)] == ["denied"]


def test_an_interrupted_step_raises_and_is_not_retried(running):
    result = run(running.client, "await call('mcp__fragile__crash', {'tag': 'crashed'})")
    assert failure_of(result)["error"].startswith("RuntimeError: interrupted: ")
    assert "1 mcp__fragile__crash, line 1: interrupted, and may have run" in result.text
    assert running.runs("crashed") == 1


def test_an_error_gives_the_line_the_steps_and_what_was_printed(running):
    code = """
        for number in range(3):
            await call("mcp__p__echo")
            print("did", number)
        1 / (number - 2)
    """
    assert run(running.client, code).text.splitlines() == [
        "Line 4: ZeroDivisionError: division by zero",
        *("Steps:", "1-3 mcp__p__echo, line 2: completed"),
        *("Printed:", "did 0", "did 1", "did 2"),
    ]


def test_a_call_that_is_never_awaited_is_an_error(running):
    result = run(running.client, "forgotten = [call('mcp__p__echo', {'tag': 'forgotten'})]\n1")
    assert "never awaited" in failure_of(result)["error"]
    assert not running.runs("forgotten")


@pytest.mark.cluster_too
def test_a_script_that_waits_for_an_approval_holds_no_slot(running):
    script = submit(running.client_of("careful"), "await call('mcp__p__act', {'tag': 'approved'})\n'done'")
    until(lambda: script.state() == "waiting" and step_of(running, script, 1).state() == "held")
    assert value_of(run(running.client, "1 + 1")) == 2  # the worker has one slot
    step_of(running, script, 1).approve()
    assert value_of(script.result()) == "done"
    assert script.info().attempt == 1


def test_waiting_does_not_count_towards_the_timeout(running):
    assert value_of(run(running.client, "await call('mcp__p__act', {'sleep': 1.2})\n1", timeout=1)) == 1


def test_a_sleeping_script_is_woken(running):
    code = "import asyncio, time\nbefore = time.time()\nawait asyncio.sleep(0.3)\ntime.time() - before"
    assert value_of(run(running.client, code)) >= 0.3


def test_sleeping_does_not_count_towards_the_timeout(running):
    assert value_of(run(running.client, "import asyncio\nawait asyncio.sleep(1.2)\n1", timeout=1)) == 1


def test_a_timeout_names_the_steps(running):
    with pytest.raises(toolq.Timeout, match="1 mcp__p__echo, line 2: completed") as raised:
        run(running.client, NEVER_WAITS, timeout=0.35)
    assert raised.value.may_have_run


def test_a_timeout_before_any_step_says_that_nothing_ran(running):
    with pytest.raises(toolq.Timeout, match=r"No step had run\.$") as raised:
        run(running.client, "while True: pass", timeout=0.05)
    assert not raised.value.may_have_run


def test_a_retry_does_not_repeat_steps(running):
    script = submit(running.client, NEVER_WAITS, timeout=0.35)
    until(lambda: script.state() == "failed")
    with pytest.raises(toolq.InvalidArguments, match="would repeat the steps"):
        script.retry()


def test_a_key_runs_a_script_once(running):
    for _ in range(2):
        value_of(run(running.client, "await call('mcp__p__echo', {'tag': 'keyed'})", key="once"))
    assert running.runs("keyed") == 1


@pytest.mark.cluster_too
def test_cancelling_a_script_cancels_its_open_steps(running):
    script = waiting_at(running, "cancelled", "await call('mcp__p__wait', {'tag': 'cancelled'})")
    script.cancel()
    assert step_of(running, script, 1).state() == "cancelled"
    running.release("cancelled")


def test_cancelling_a_script_that_computes_frees_its_sandbox(running):
    script = submit(running.client, "await call('mcp__p__echo', {'tag': 'computing'})\nwhile True: pass")
    until(lambda: running.runs("computing"))
    script.cancel()
    assert value_of(run(running.client, "1", timeout=10)) == 1


def test_a_large_state_outlasts_a_wait(running):
    assert (
        value_of(run(running.client, "held = 'x' * 600_000\nawait call('mcp__p__act', {'sleep': 0.1})\nlen(held)"))
        == 600_000
    )


def test_hooks_see_each_step_and_the_end_of_a_script(running):
    run(running.client_of("hooked"), "await call('mcp__p__act', {'sleep': 0.1})")
    assert (running.folder / "hooked").read_text().split() == ["before-run", "before-act", "after-act", "after-run"]


def test_a_script_that_fails_cancels_its_open_steps(running):
    code = """
        import asyncio
        await asyncio.gather(call("mcp__p__wait", {"tag": "orphan"}), call("mcp__p__" + "missing"))
    """
    script = submit(running.client, code)
    assert [step["status"] for step in failure_of(script.result())["steps"]] == ["open", "unknown_tool"]
    until(lambda: step_of(running, script, 1).state() == "cancelled")
    running.release("orphan")


def test_a_script_goes_on_after_a_gather_that_raised(running):
    code = """
        import asyncio
        try:
            await asyncio.gather(call("mcp__p__act", {"sleep": 0.1}), call("mcp__p__" + "missing"))
        except RuntimeError:
            await call("mcp__p__act", {"sleep": 0.3})
        "done"
    """
    assert value_of(run(running.client, code)) == "done"


@pytest.mark.cluster_too
@pytest.mark.parametrize("agent", ["single", "per-user", "paced"])
def test_steps_wait_for_the_limits_of_their_agent(running, agent):
    tags = [f"{agent}-{number}" for number in range(4)]
    script = submit(running.client_of(agent), gathering(tags), user="ana")
    assert value_of(script.result()) == tags
    assert [entry["state"] for entry in running.audit(parent=script.id)] == ["completed"] * 4


def test_max_pending_holds_for_steps(running):
    code = "import asyncio\nawait asyncio.gather(*[call('mcp__p__wait', {'tag': tag}) for tag in ['first', 'second']])"
    script = waiting_at(running, "first", code, running.client_of("single"))
    with pytest.raises(toolq.UnknownCall):
        step_of(running, script, 2).state()
    running.release("first")
    running.release("second")
    value_of(script.result())


def test_a_script_cannot_start_a_script(running):
    result = run(running.client, "await call('mcp__scripts__' + 'run', {'code': '1'})")
    assert "denied: A script can't start a script" in failure_of(result)["error"]


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("open('/etc/hostname').read()", "PermissionError"),
        ("import os\nos.environ['TOOLQ_SECRET_KEY']", "not supported"),
        ("import socket", "socket"),
    ],
)
def test_a_script_has_no_files_environment_or_network(running, code, error):
    assert error in run(running.client, code).text


@pytest.mark.parametrize(
    ("code", "setting"),
    [
        ("while True: pass", "cpuMs"),
        ("while True:\n  sum([i for i in range(400_000)])\n  await call('mcp__p__act', {'sleep': 0.06})", "cpuMs"),
        ("import asyncio\nawait asyncio.sleep(0.01)\nawait asyncio.sleep(3600)", "sleepMs"),
        ("'x' * 10**9", "memoryBytes"),
        ("[0] * 1_500_000", "memoryBytes"),  # it fits until it is copied out
        ("while True: await call('mcp__p__echo')", "maxSteps"),
        (gathering(list(range(11))), "maxStepsAtOnce"),
        ("held = 'x' * 2_000_000\nawait call('mcp__p__echo')", "stateBytes"),
        ("x = [1]\nfor _ in range(60): x = [x, x]\nawait call('mcp__p__echo', {'x': x})", "stateBytes"),
        ("while True: print('x' * 100)", "outputBytes"),
        ("x = [1]\nfor _ in range(60): x = [x, x]\nx", "outputBytes"),
    ],
)
def test_a_limit_gives_a_clear_error_and_costs_no_other_script(running, code, setting):
    assert f"(scripts.{setting})" in failure_of(run(running.client, code))["error"]
    assert value_of(run(running.client, "1")) == 1


def test_a_celery_producer_runs_a_script_that_waits(running):
    with producer(running) as celery:
        arguments = {"code": "await call('mcp__p__act', {'sleep': 0.2})\n'done'"}
        task = celery.send_task("toolq.call", [RUN_SCRIPT, arguments], queue="toolq.scripts")
        assert task.get(timeout=PATIENCE)["structuredContent"] == {"result": "done"}


def test_a_script_with_the_id_of_a_forgotten_one_makes_its_own_steps(running):
    with producer(running) as celery:
        for tag in ("monday", "tuesday"):
            delete_keys(running.redis, f"{running.namespace}*daily")
            arguments = {"code": f"await call('mcp__p__echo', {{'tag': '{tag}'}})"}
            celery.send_task("toolq.call", [RUN_SCRIPT, arguments], queue="toolq.scripts", task_id="daily")
            until(
                lambda: (record := running.on_link(read_record, "daily")) and record.finished and not record.kept_steps
            )
            assert running.runs(tag) == 1


def test_check_compares_a_rule_with_the_tool_that_runs_scripts(fleet):
    rule = {"tools": [RUN_SCRIPT], "when": {"properties": {"source": {"pattern": "refund"}}}, "then": "deny"}
    config = fleet.configure({}, scripts={}, agents={"default": {"allow": ["*"], "rules": [rule]}})
    checked = fleet.run("check", "--connect", config)
    assert "source" in (said := checked.stdout + checked.stderr)
    assert "couldn't be listed" not in said


def test_no_other_server_may_have_the_name(tmp_path):
    (path := tmp_path / "toolq.json").write_text('{"mcpServers": {"scripts": {"command": "x"}}, "scripts": {}}')
    with pytest.raises(ConfigError, match="adds a server named 'scripts'"):
        load([path])
