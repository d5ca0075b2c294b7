"""The local stack, and the package as users install it."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import toolq
from tests.registry.test_webhooks import AGENTS, SECRET, receiving, told
from tests.support.harness import ROOT, puppet
from tests.support.matrix import exhaustive
from tests.support.mcp_over_http import Wire
from tests.support.postgres import FAST, Postgres
from tests.support.processes import SCRIPTS, Process, clean_environment, is_alive, kill_warden, toolq_command
from tests.support.waiting import PATIENCE, until
from toolq_cli.stack.child import STOP_SECONDS


class Stack:
    def __init__(self, folder):
        self.folder = folder
        self.env = clean_environment(TOOLQ_DATA_DIR=str(folder / "data dir"))
        self.config = folder / "mcp.json"
        self.config.write_text(json.dumps({"mcpServers": {"p": puppet(), "broken": {"command": "no-such-command"}}}))
        self.arguments = ["up", self.config, "--port", 0, "--flower-port", 0]

    def start(self):
        (log := self.folder / "up.log").write_text("")
        up = Process([SCRIPTS / "toolq", *self.arguments], log, env=self.env)
        until(lambda: "Ready." in up.log or up.poll() is not None)
        return up

    def run(self, *arguments):
        return toolq_command(*arguments, env=self.env)

    def client(self):
        return toolq.Client(data_dir=self.env["TOOLQ_DATA_DIR"])


@pytest.fixture
def stack(tmp_path):
    return Stack(tmp_path)


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def test_a_command_warns_if_the_variable_names_another_redis_than_its_data_folder_has(stack):
    command = 'toolq calls --data-dir "$TOOLQ_DATA_DIR"; echo Elsewhere: >&2; toolq calls --data-dir "$0"'
    done = stack.run(*stack.arguments, "--", "sh", "-c", command, stack.folder / "other")
    in_its_own, elsewhere = done.stderr.split("Elsewhere:")
    assert done.returncode == 0, done.stderr
    assert "warning: TOOLQ_REDIS_URL is set" not in in_its_own
    assert "warning: TOOLQ_REDIS_URL is set" in elsewhere


def test_the_stack_makes_a_key_that_its_commands_find(stack):
    stack.config.write_text(json.dumps({"mcpServers": {"p": puppet(env={"TOKEN": "${user:token}"})}}))
    with stack.start() as up, stack.client() as fleet:
        done = toolq_command("secret", "set", "token", "--user", "ann", env=stack.env, input="hers")
        key = stack.folder / "data dir/secret.key"
        assert done.returncode == 0, done.stderr
        assert fleet.call("mcp__p__echo", user="ann")
        assert key.stat().st_mode & 0o077 == 0
        assert key.read_text() not in up.log
        up.stop()


@pytest.mark.exhaustive
def test_commands_leave_the_folders_old_key_alone_once_the_stack_is_given_another(stack):
    assert stack.run(*stack.arguments, "--", "true").returncode == 0
    other_shell, stack.env = stack.env, stack.env | {"TOOLQ_SECRET_KEY": "0123456789abcdef" * 4}
    with stack.start() as up:
        done = toolq_command("secret", "set", "token", "--user", "ann", env=other_shell, input="hers")
        assert done.returncode != 0
        assert "TOOLQ_SECRET_KEY" in done.stderr
        up.stop()


def test_ctrl_c_drains_leaves_nothing_and_a_second_up_finds_the_calls(stack):
    with stack.start() as up, stack.client() as fleet:
        assert "p: connected, 7 tools" in up.log
        assert "'no-such-command' was not found" in up.log
        assert stack.run("redis-url").stdout.split(":")[2].split("@")[0] not in up.log
        second = stack.run(*stack.arguments)
        assert (second.returncode, "Another `toolq up` is running" in second.stderr) == (2, True)
        call = fleet.submit("mcp__p__wait", {"tag": "last"})
        until(lambda: call.state() == "running")
        family = descendants(up)
        up.send_signal(signal.SIGINT)
        until(lambda: "p: draining" in stack.run("status").stdout or "draining on" in stack.run("status").stdout)
        (stack.folder / "release-last").touch()
        assert up.wait(PATIENCE) == 0
        assert not [process for process in family if is_alive(process.pid)]
        assert "Traceback" not in up.log
    assert "No local stack is running" in stack.run("tools").stderr
    assert stack.run(*stack.arguments, "--", "toolq", "result", call.id).stdout == "released last\n"
    assert (stack.folder / "data dir").stat().st_mode & 0o077 == 0


def test_a_second_ctrl_c_waits_for_no_call_and_no_request(stack):
    with stack.start() as up, stack.client() as fleet, Wire(re.search(r"http\S+/mcp", up.log)[0]) as wire:
        call = fleet.submit("mcp__p__wait", {"tag": "never"})
        until(lambda: call.state() == "running")
        stack.run("pause", "p")
        with ThreadPoolExecutor() as threads:
            threads.submit(wire.call, "mcp__p__echo")
            until(lambda: fleet.calls(state="queued"))
            parts = psutil.Process(up.pid).children()
            worker, gateway = (next(each for each in parts if role in each.cmdline()) for role in ("worker", "gateway"))
            up.send_signal(signal.SIGINT)
            until(lambda: "Ctrl-C again" in up.log)
            up.send_signal(signal.SIGINT)
            until(lambda: not is_alive(worker.pid))
            # The stack would kill it after STOP_SECONDS.
            until(lambda: not is_alive(gateway.pid), patience=STOP_SECONDS - 1)
        assert (up.wait(PATIENCE), "Traceback" in up.log) == (0, False)


def test_a_terminals_ctrl_c_reaches_the_command_once(stack):
    counting = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("listening", flush=True)
signal.sigwait([signal.SIGINT])
raise SystemExit(2 if signal.sigtimedwait([signal.SIGINT], 1) else 1)
"""
    keyboard, terminal = os.openpty()
    command = ["setsid", "--ctty", "--wait", SCRIPTS / "toolq", *stack.arguments, "--", sys.executable, "-c", counting]
    with (
        os.fdopen(keyboard, "wb", buffering=0) as keys,
        Process(command, stack.folder / "log", env=stack.env, stdin=terminal) as up,
    ):
        os.close(terminal)
        until(lambda: "listening" in up.log)
        keys.write(b"\x03")
        assert up.wait(PATIENCE) == 1


@pytest.mark.exhaustive
def test_each_part_that_dies_is_started_again_and_none_outlives_a_killed_up(stack):
    def parts():
        return {
            child.pid
            for child in psutil.Process(up.pid).children()
            if "toolq_worker.process.warden_program" not in child.cmdline()
        }

    with stack.start() as up, stack.client() as fleet:
        fleet.tools()
        first = parts()
        assert len(first) == 5
        for pid in first:
            psutil.Process(pid).kill()
        until(lambda: up.log.count("starting it again") >= 5)
        assert fleet.call("mcp__p__echo").text == "{}"
        until(lambda: len(parts() - first) == 5)
        kill_warden(up)
        family = descendants(up)
        up.kill()
        until(lambda: not [process for process in family if is_alive(process.pid)])


def test_with_a_command_and_a_given_redis(stack, redis_server):
    script = 'echo "$TOOLQ_REDIS_URL"; toolq call mcp__p__echo a=1; exit 5'
    stack.env["PATH"] = f"{SCRIPTS}:{stack.env['PATH']}"
    done = stack.run(*stack.arguments, "--redis", redis_server.url, "--namespace", "up", "--", "sh", "-c", script)
    assert (done.returncode, done.stdout) == (5, f'{redis_server.url}\n{{"a": 1}}\n')
    assert not (stack.folder / "data dir/redis").exists()


@pytest.mark.exhaustive
def test_flowers_address_has_its_prefix_and_opens_the_fleet_tab(stack):
    stack.env |= {"FLOWER_URL_PREFIX": "/flower/"}
    with stack.start() as up:
        address = re.search(r"^Flower +(\S+)", up.log, re.MULTILINE)[1]
        with urllib.request.urlopen(address, timeout=PATIENCE) as page:
            assert (address.endswith("/flower"), page.url) == (True, f"{address}/fleet")
        assert up.stop() == 0


@pytest.mark.exhaustive
def test_a_webhook_links_to_the_stacks_own_pages(stack):
    with receiving() as receiver:
        settings = {"agents": {"default": AGENTS["support"]}, "webhooks": [{"url": receiver.url, "secret": SECRET}]}
        stack.config.write_text(json.dumps({"mcpServers": {"p": puppet()}, **settings}))
        with stack.start() as up, stack.client() as fleet:
            flower = re.search(r"^Flower +(\S+)", up.log, re.MULTILINE)[1]
            call = fleet.submit("mcp__p__echo")
            [message] = until(lambda: told(receiver.taken, "call_held"))
            assert message["data"]["url"] == f"{flower}/fleet/calls/{call.id}"
            assert up.stop() == 0


@pytest.mark.exhaustive
def test_what_keeps_it_from_starting(stack):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use" in stack.run(*stack.arguments, "--flower-port", port).stderr
    assert "'no-such-program' was not found" in stack.run(*stack.arguments, "--", "no-such-program").stderr
    assert "Can't reach Redis" in stack.run(*stack.arguments, "--redis", f"redis://127.0.0.1:{port}").stderr
    stack.config.write_text(json.dumps({"mcpServers": {"p": puppet(script={"exit": True}, failOnStartupError=True)}}))
    done = stack.run(*stack.arguments)
    assert (done.returncode, "Server 'p' didn't start" in done.stderr) == (1, True)
    (stack.folder / "data dir/stack.json").write_text('{"format": 2}')
    assert "has format 2" in stack.run(*stack.arguments).stderr


@pytest.mark.exhaustive
def test_with_no_redis_on_path_it_installs_one_once(stack):
    stack.env |= {"PATH": str(SCRIPTS), "XDG_CACHE_HOME": str(stack.folder / "cache")}
    runs = [stack.run(*stack.arguments, "--", "toolq", "call", "mcp__p__echo") for _ in range(2)]
    assert [(done.stdout, "conda-forge" in done.stderr) for done in runs] == [("{}\n", True), ("{}\n", False)]


@pytest.mark.parametrize("source", ["wheel", *exhaustive("git")])
def test_installed_outside_the_checkout(stack, source):
    def run(*command, cwd=stack.folder):
        return subprocess.run(command, cwd=cwd, env=stack.env, check=True, stdout=subprocess.PIPE, text=True).stdout

    uv, copy, venv = SCRIPTS / "uv", stack.folder / "copy", stack.folder / "venv"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    if source == "wheel":
        run(uv, "build", "--quiet", copy)
        [package] = copy.glob("dist/*.whl")
    else:
        run("git", "init", "--quiet", cwd=copy)
        run("git", "add", ".", cwd=copy)
        run(
            "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "--quiet", "-m", "All", cwd=copy
        )
        package = f"git+file://{copy}"
    run(uv, "venv", "--quiet", "--python", sys.executable, venv)
    run(uv, "pip", "install", "--quiet", "--python", venv, "--constraint", ROOT / "requirements.lock", package)
    shutil.rmtree(copy)
    assert (
        run(venv / "bin/toolq", *map(str, stack.arguments), "--", "toolq", "call", "mcp__p__echo", "a=1")
        == '{"a": 1}\n'
    )


@pytest.mark.exhaustive
def test_the_example_agent_resumes_a_failed_run_and_charges_once(stack):
    program = f"""
import contextlib, os, runpy, toolq
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

def pays_and_fails(messages, info):
    if len(messages) > 1:
        raise ConnectionError
    return ModelResponse([ToolCallPart("mcp__shop__charge", dict(order="17", euros=40))])

def answers(messages, info):
    return ModelResponse([TextPart(messages[-1].parts[0].content)])

os.chdir({str(stack.folder)!r})
ask = runpy.run_path({str(ROOT / "examples/agent.py")!r})["ask"]
with contextlib.suppress(ConnectionError):
    ask(FunctionModel(pays_and_fails), "Pay for order 17.")
with toolq.Client() as fleet:
    print(ask(FunctionModel(answers)), fleet.call("mcp__shop__count_charges", dict(order="17")).text)
"""
    stack.arguments[1] = ROOT / "examples/shop.yaml"
    assert stack.run(*stack.arguments, "--", sys.executable, "-c", program).stdout.endswith("Charged 40 euros. 1\n")


def test_the_demo(stack):
    stack.arguments[1] = ROOT / "examples/mcp.json"
    done = stack.run(*stack.arguments, "--", sys.executable, ROOT / "examples/demo.py")
    assert done.returncode == 0
    assert all(part in done.stdout for part in ("14 tools", "Asia/Tokyo", "notes.txt", "required property"))


@pytest.mark.exhaustive
def test_a_stack_keeps_a_history_that_commands_find_even_once_it_has_stopped(stack):
    call_id = json.loads(stack.run(*stack.arguments, "--", "toolq", "call", "mcp__p__echo", "--json").stdout)["id"]
    shown = stack.run("show", call_id[:8])
    assert (shown.returncode, call_id in shown.stdout, "completed" in shown.stdout) == (0, True, True)
    assert "No local stack is running" in shown.stderr


@pytest.mark.exhaustive
def test_the_stacks_flower_reads_a_history_that_needs_a_password(stack):
    def warnings():
        with urllib.request.urlopen(f"{address}/fleet/data/calls?agent=-", timeout=PATIENCE) as page:
            calls = json.load(page)
        return calls["warnings"] if calls["items"] else ["no call yet"]

    with Postgres(*FAST) as postgres:
        history = {"url": postgres.new_database()}
        stack.config.write_text(json.dumps({"mcpServers": {"p": puppet()}, "history": history}))
        with stack.start() as up, stack.client() as fleet:
            address = re.search(r"^Flower +(\S+)", up.log, re.MULTILINE)[1]
            with pytest.raises(toolq.UnknownTool):  # only the history lists a refused call
                fleet.call("mcp__p__missing")
            until(lambda: warnings() == [])
            assert up.stop() == 0
