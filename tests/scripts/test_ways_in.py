"""Scripts as their callers, their operators and their approvers meet them."""

import ast
import json
import re

import httpx2
import mcp
import pytest
from anyio.from_thread import start_blocking_portal
from mcp.client.streamable_http import streamable_http_client
from playwright.sync_api import expect

import toolq
import toolq.celery
from tests.dashboard.test_call_pages import fact, panel
from tests.dashboard.test_flower import Flower
from tests.gateway.test_approval_pages import open_with, url_of
from tests.support.browsing import begin, layout_faults, new_page, opened
from tests.support.browsing import browser as browser
from tests.support.harness import Fleet, puppet
from tests.support.histories import ask, caught_up
from tests.support.mcp_over_http import TASKS, Wire
from tests.support.producers import USES_CELERY, producer
from tests.support.scripts import start_with_scripts, step_of, submit, value_of, waiting_at
from tests.support.stored import delete_keys
from tests.support.waiting import PATIENCE, until
from toolq_broker.history.reader import HistoryReader
from toolq_broker.operate.metrics import exposition
from toolq_core.names import RUN_SCRIPT

pytestmark = USES_CELERY

AGENTS = {
    "default": {"allow": ["*"]},
    "coder": {"allow": ["*"], "deny": ["*__crash*"], "discovery": "code", "shortNames": True},
    "barred": {"allow": ["mcp__p__*"], "discovery": "code"},
    "clerk": {"allow": ["*"], "deny": ["*__crash"], "requireApproval": ["mcp__p__act"]},
    "staff": {"approves": ["mcp__p__act"]},
}
ECHO = 'reply = await call("mcp__p__echo", {"word": "café"})\nreply["structured"]["arguments"]["word"]'
HELD = '# <b>tidy\u202e</b>\nawait call("mcp__p__echo")\nawait call("mcp__p__act", {"size": 1})'
HELD_AS_SHOWN = '1 | # <b>tidy\\u202e</b>\n2 | await call("mcp__p__echo")\n3 | await call("mcp__p__act", {"size": 1})'


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    agents = {name: own | {"token": f"token-of-{name}"} for name, own in AGENTS.items()}
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        servers = {"p": puppet(), "stateful": puppet(sessions=True)}
        start_with_scripts(fleet, servers, agents=agents, history={"url": "sqlite:///history.db"})
        fleet.gateway = fleet.start_gateway()
        yield fleet
        fleet.check_logs()


@pytest.fixture
def held(running):
    """A script, and its step that waits for approval."""
    script = submit(running.client_of("clerk"), HELD)
    until(lambda: script.state() == "waiting" and running.client.calls(parent=script.id, state="held"))
    yield script, step_of(running, script, 2)
    script.cancel()


def bearer(agent):
    return {"Authorization": f"Bearer token-of-{agent}"}


def over_http(fleet, agent):
    return toolq.Client(fleet.gateway.url, token=f"token-of-{agent}")


def over_mcp(fleet, agent, **options):
    return Wire(f"{fleet.gateway.url}/mcp", headers=bearer(agent), **options)


def searched(fleet, query, agent="coder"):
    with over_mcp(fleet, agent) as wire:
        return wire.call("search_tools", {"query": query})["content"][0]["text"]


def test_the_client_runs_a_script_once_for_a_key(running):
    first, second = (running.client.run(ECHO, key="once") for _ in range(2))
    assert (first.text, first.call_id) == ('"café"', second.call_id)


def test_the_client_runs_a_script_over_http_and_finds_its_steps(running):
    with over_http(running, "clerk") as client:
        result = client.run(ECHO)
        assert (value_of(result), [step.tool for step in client.calls(parent=result.call_id)]) == (
            "café",
            ["mcp__p__echo"],
        )


def test_a_session_runs_a_script_whose_steps_are_in_it(running):
    with running.client.session() as session:
        assert value_of(session.run(ECHO.replace("mcp__p__", "mcp__stateful__"))) == "café"


def test_a_plain_post_runs_a_script(running):
    body, url = {"tool": RUN_SCRIPT, "arguments": {"code": ECHO}}, f"{running.gateway.url}/v1/calls?wait={PATIENCE}"
    call = httpx2.post(url, json=body, headers=bearer("clerk"), timeout=2 * PATIENCE).json()
    assert (call["state"], call["result"]["structuredContent"]) == ("completed", {"result": "café"})


def test_a_celery_producer_runs_a_script(running):
    with producer(running) as app:
        task = app.send_task("toolq.call", [RUN_SCRIPT, {"code": ECHO}], queue="toolq.scripts")
        assert task.get(PATIENCE)["structuredContent"] == {"result": "café"}


def test_a_waiting_script_is_a_working_task(running):
    with over_mcp(running, "clerk", capabilities=TASKS) as wire:
        task_id = wire.call(RUN_SCRIPT, {"code": '(await call("mcp__p__wait", {"tag": "task"}))["text"]'})["taskId"]
        until(lambda: running.client.get(task_id).state() == "waiting")
        task = wire.ask("tasks/get", taskId=task_id)
        assert (task["status"], task["statusMessage"]) == ("working", "The script waits for its steps.")
        running.release("task")
        result = until(lambda: wire.ask("tasks/get", taskId=task_id).get("result"))
    assert result["structuredContent"] == {"result": "released task"}


async def search_and_run(running):
    async with (
        httpx2.AsyncClient(headers=bearer("coder"), timeout=PATIENCE) as http,
        mcp.Client(streamable_http_client(f"{running.gateway.url}/mcp", http_client=http)) as client,
    ):
        search, run = (await client.list_tools()).tools
        assert (search.name, run.name, run.name in search.description) == ("search_tools", "scripts__run", True)
        signature = (await client.call_tool(search.name, {"query": "mcp__p__typed"})).content[0].text
        filled = re.sub(r".*NotRequired.*\n", "", signature).replace(": int,", ": 3,")
        return await client.call_tool(run.name, {"code": f'{filled}\nreply["is_error"]'})


def test_a_model_fills_in_a_signature_and_runs_it(running):
    with start_blocking_portal() as portal:  # the module's browser may have this thread's event loop
        result = portal.call(search_and_run, running)
    assert result.structured_content == {"result": False}
    assert running.journal("tools/call")[-1]["params"]["arguments"] == {"count": 3}


def test_a_search_gives_only_the_tools_that_a_script_of_the_agent_may_call(running):
    found = ast.parse(searched(running, "crash run script echo"))
    assert {line.value.value.args[0].value for line in found.body} == {"mcp__p__echo", "mcp__stateful__echo"}


def test_a_hidden_tools_whole_name_finds_nothing_of_it(running):
    assert "crash" not in searched(running, "mcp__p__crash")


def test_an_agent_that_may_not_run_scripts_is_told_so(running):
    with over_mcp(running, "barred") as wire:
        [search] = wire.ask("tools/list")["tools"]
    assert searched(running, "echo", "barred") == search["description"]
    assert re.search(f"`discovery: code`, which needs {RUN_SCRIPT}.*`allow`", search["description"])


@pytest.mark.parametrize(
    ("settings", "told"), [({}, "`code` needs `scripts: {}`"), ({"scripts": {}}, "it matches nothing in `allow`")]
)
def test_a_config_in_which_code_cant_work_gets_a_warning(fleet, settings, told):
    checked = fleet.run("check", fleet.configure({"p": puppet()}, agents={"barred": AGENTS["barred"]}, **settings))
    assert told in checked.stdout + checked.stderr


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + ECHO.replace("\n", "\r\n").encode(),
        pytest.param(b"# coding: latin-1\n" + ECHO.encode("latin-1"), marks=pytest.mark.exhaustive),
    ],
    ids=["from Windows", "declared"],
)
def test_the_command_runs_a_file(running, tmp_path, content):
    (file := tmp_path / "script.py").write_bytes(content)
    assert running.run("run", file).stdout == '"café"\n'


def test_the_command_fails_with_a_script_from_stdin(running):
    done = running.run("run", "-", input="x = 1\nx / 0")
    assert (done.returncode, done.stdout.startswith("Line 2: ZeroDivisionError")) == (1, True)


@pytest.mark.parametrize(("content", "told"), [(ECHO.encode("utf-16"), "isn't text in UTF-8"), (b"", "is empty")])
def test_the_command_refuses_a_file_that_is_no_script(running, tmp_path, content, told):
    (file := tmp_path / "script.py").write_bytes(content)
    done = running.run("run", file)
    assert (done.returncode, told in done.stderr) == (2, True)


@pytest.mark.exhaustive
def test_the_command_escapes_what_its_locale_cant_print(running):
    assert running.run("run", "-", input=ECHO, env={"PYTHONIOENCODING": "ascii"}, cwd=".").stdout == '"caf\\xe9"\n'


@pytest.mark.cluster_too
def test_a_waiting_script_is_counted_until_it_ends(running):
    script = waiting_at(running, "counted", 'await call("mcp__p__wait", {"tag": "counted"})')
    assert "Scripts that wait for their steps: 1." in running.run("status").stdout
    assert b"toolq_waiting_scripts 1.0" in running.on_link(exposition)
    running.release("counted")
    script.result()
    assert running.status()["waiting"] == 0


@pytest.mark.cluster_too
def test_a_scripts_steps_are_in_its_order_while_redis_has_them_and_after(running):
    tools = [f"mcp__p__{name}" for name in ["echo", "crash", "typed"] * 3]
    code = f"import asyncio\nawait asyncio.gather(*[try_call(tool) for tool in {tools}])"
    script_id = running.client_of("clerk").run(code).call_id
    expected = list(zip(tools, [None, "denied", "invalid_arguments"] * 3, strict=True))
    caught_up(running)
    for forgotten in (None, "steps", "script"):
        story = ask(running, None, HistoryReader.show, script_id)
        assert [(step.tool, step.code) for step in story.steps] == expected, forgotten
        for each in [story.info] if forgotten else story.steps:
            delete_keys(running.redis, f"*record:{each.id}")
    assert not story.is_in_redis


def test_show_leads_from_a_script_to_its_steps_and_back(running, held):
    script, step = held
    shown = running.run("show", script.id).stdout
    assert re.search(rf"State +waiting\n.*{re.escape(HELD_AS_SHOWN)}.*{step.id}[^\n]* held ", shown, re.DOTALL)
    assert f"Step of      {script.id}" in running.run("show", step.id).stdout


@pytest.mark.parametrize("agent", ["staff", "clerk"])
def test_the_approver_and_the_agent_get_a_held_steps_script(running, held, agent):
    with over_http(running, agent) as client:
        assert client.get(held[1].id).script() == held[1].script() == HELD


def test_no_one_else_gets_a_held_steps_script(running, held):
    with over_http(running, "coder") as client:
        assert client.get(held[1].id).script() is None


def test_the_approve_command_shows_the_script(running, held):
    script, step = held
    assert HELD_AS_SHOWN in running.run("approve", step.id).stdout
    assert json.loads(script.result().text)["text"] == "x"


def test_the_approvers_page_shows_the_script(running, held, browser):
    with new_page(browser, running.gateway.port) as page:
        open_with(page, url_of(running.gateway, held[1]))
        assert page.locator("pre").last.inner_text() == HELD_AS_SHOWN


def test_flower_leads_from_a_waiting_script_to_the_approval_of_its_step(running, held, browser):
    script, step = held
    with opened(browser, Flower(running, login="ada:secret")) as page:
        page.get_by_role("link", name="1 waiting for steps").click()
        page.get_by_role("link", name=script.id).click()
        expect(fact(page, "State")).to_contain_text("It waits for its steps")
        expect(panel(page, "Steps").locator(".badge")).to_have_text(["completed", "held"])
        assert not layout_faults(page)
        page.get_by_role("link", name=step.id).click()
        expect(fact(page, "Step of")).to_have_text(script.id)
        assert begin(page.locator("#call"), "Approve").locator("pre").last.inner_text() == HELD_AS_SHOWN
