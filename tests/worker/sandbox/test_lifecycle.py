"""Starting, capping and ending a sandboxed server, and never running it bare."""

import json
import os
import signal

import pytest

import toolq
from tests.support.harness import Fleet, puppet
from tests.support.matrix import exhaustive
from tests.support.processes import SCRIPTS, is_alive, toolq_command
from tests.support.sandboxes import confined, error_of, inside, processes_of
from tests.support.users import set_secret
from tests.support.waiting import until

CAP = 100 * 2**20
STUBBORN = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
at_end_of_input = lambda: time.sleep(600)
subprocess.Popen(["/bin/sleep", "600"], env={}, start_new_session=True).pid"""
WAIT = "Path('out/began').touch()\nwhile not Path('out/release').exists(): time.sleep(0.02)\n'released'"


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    servers = {
        "s": confined({"write": ["out"]}),
        "capped": confined({"memoryBytes": CAP}),
        "stateful": confined(sessions=True),
        "own": confined(env={"TOKEN": "${user:token}"}),
    }
    with Fleet(tmp_path_factory.mktemp("lifecycle"), redis_server) as fleet:
        for user in ("ann", "bob"):
            set_secret(fleet, user, "token", f"token-of-{user}")
        yield fleet.start(servers)
        fleet.check_logs()


def hold(fleet):
    call = fleet.client.submit("mcp__s__run", {"code": WAIT})
    until((fleet.folder / "out/began").exists)
    return call


def test_the_status_says_which_servers_are_sandboxed(fleet):
    fleet.start({"s": confined(), "p": puppet()})
    heads, bare, sandboxed = (line.split() for line in fleet.run("status").stdout.splitlines()[2:5])
    column = heads.index("SANDBOXED") - len(heads)  # from the right, since an empty cell shifts those on the left
    assert {row[0]: row[column] for row in (bare, sandboxed)} == {"p": "no", "s": "yes"}


def test_a_server_that_dies_takes_its_children_along_and_is_started_again(running):
    inside(running, STUBBORN)
    before = processes_of(running)
    with pytest.raises(toolq.Interrupted, match="status 7"):
        inside(running, "os._exit(7)")
    assert inside(running, "1 + 1") == 2
    assert not [process for process in before if is_alive(process.pid)]


def test_a_server_gets_the_time_to_handle_sigterm(running):
    code = """
at_end_of_input = lambda: time.sleep(600)
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.2), Path("out/goodbye").touch(), os._exit(0)))"""
    inside(running, code)
    running.run("restart", "s")
    until((running.folder / "out/goodbye").exists)


def test_each_session_has_a_sandbox_of_its_own(running):
    def run(session, code):
        return json.loads(session.call("mcp__stateful__run", {"code": code}).text)

    with running.client.session() as mine, running.client.session() as other:
        run(mine, "Path('/tmp/state').touch()")
        assert [run(each, "Path('/tmp/state').exists()") for each in (mine, other)] == [True, False]


def test_each_user_has_a_sandbox_with_only_their_secret(running):
    code = "''.join(path.read_text() for path in Path('/proc').glob('[0-9]*/environ'))"
    assert "token-of-ann" in inside(running, code, "own", user="ann")
    assert "token-of-ann" not in inside(running, code, "own", user="bob")


def test_memory_under_the_cap_is_left_alone_however_many_forks_share_it(running):
    code = """
kept = b"x" * 30 * 2**20
for _ in range(4):
    if not os.fork():
        time.sleep(0.4)
        os._exit(0)
statuses = [os.wait()[1] for _ in range(4)]
del kept
statuses"""
    assert inside(running, code, "capped") == [0] * 4


def test_one_allocation_far_past_the_cap_fails_at_once(running):
    assert inside(running, "len(b'x' * 2**29)", "capped").startswith("MemoryError")


@pytest.mark.parametrize(
    "code",
    [
        "[subprocess.Popen([sys.executable, '-c', 'kept = b\"x\" * 50 * 2**20; input()'], stdin=-1) for _ in range(3)]",
        "Path('/tmp/big').write_bytes(kept := b'x' * 60 * 2**20)",
    ],
    ids=["processes", "temporary files"],
)
def test_the_cap_counts_everything_in_the_sandbox(running, code):
    with pytest.raises(toolq.Interrupted, match=r"over its sandbox\.memoryBytes of 100 MiB"):
        inside(running, f"held = {code}\ntime.sleep(600)", "capped")
    assert inside(running, "Path('/tmp/big').exists()", "capped") is False


@pytest.mark.exhaustive
def test_a_draining_worker_finishes_its_call_and_leaves_no_process(fleet):
    inside(fleet.start({"s": confined({"write": ["out"], "network": ["localhost"], "memoryBytes": CAP})}), STUBBORN)
    call, processes = hold(fleet), processes_of(fleet)
    fleet.workers[0].send_signal(signal.SIGTERM)
    until(lambda: "Draining" in fleet.workers[0].log)
    (fleet.folder / "out/release").touch()
    assert call.result().text == '"released"'
    assert fleet.workers[0].wait() == 0
    assert not [process for process in processes if is_alive(process.pid)]


@pytest.mark.cluster_too
def test_a_killed_workers_sandbox_is_gone_before_its_call_is_settled(fleet):
    inside(fleet.start({"s": confined({"write": ["out"]})}, leaseMs=3_600_000), STUBBORN)
    call, processes = hold(fleet), processes_of(fleet)
    fleet.workers[0].kill()
    until(lambda: call.state() == "interrupted")
    assert not [process for process in processes if is_alive(process.pid)]


@pytest.mark.exhaustive
def test_a_reload_applies_a_changed_sandbox(fleet):
    (fleet.folder / "notes.txt").touch()
    assert inside(fleet.start({"s": confined(False)}), "Path('notes.txt').exists()") is True
    fleet.configure({"s": confined()})
    until(lambda: inside(fleet, "Path('notes.txt').exists()") is False)


def test_a_reload_that_misspells_a_new_sandbox_stops_the_bare_server(fleet):
    [bare] = processes_of(fleet.start({"s": confined(False)}))
    fleet.configure({"s": confined(False, sandbx={"network": "none"})})
    assert "did you mean `sandbox`?" in error_of(fleet)
    until(lambda: not is_alive(bare.pid))


def test_doctor_points_at_the_sandbox_when_a_server_misses_an_unlisted_file(fleet):
    fleet.configure({"s": confined(command="/bin/cat", args=["notes.txt"])})
    (fleet.folder / "notes.txt").touch()
    fleet.start_worker()
    assert "sandboxed process exited" in error_of(fleet)
    assert "`sandbox.read`" in fleet.run("doctor", check=False).stdout


def leaves_a_mark(fleet, sandbox=True):
    return {"command": "/bin/sh", "args": ["-c", f"echo > {fleet.folder}/ran"], "sandbox": sandbox}


@pytest.mark.parametrize("env", [{}, *exhaustive({"TOKEN": "${user:token}"})], ids=["shared", "for each user"])
def test_without_bubblewrap_the_server_stays_down_and_doctor_says_why(fleet, env):
    fleet.env["PATH"] = str(SCRIPTS)
    fleet.configure({"s": leaves_a_mark(fleet) | {"env": env}})
    fleet.start_worker()
    error_of(fleet)
    [finding] = (each for each in fleet.json("doctor")["checks"] if each["check"] == "sandbox")
    assert finding["level"] == "fail"
    assert "bubblewrap isn't installed" in finding["message"]
    assert not (fleet.folder / "ran").exists()


@pytest.mark.exhaustive
def test_where_user_namespaces_are_forbidden_it_stays_down(fleet):
    forbidding = ["bwrap", "--unshare-user", "--disable-userns", "--dev-bind", "/", "/", "--die-with-parent"]
    fleet.configure({"s": leaves_a_mark(fleet)})
    fleet.start_worker(prefix=forbidding)
    assert "its sandbox can't be made: the worker's user must be allowed to make user namespaces" in error_of(fleet)
    assert not (fleet.folder / "ran").exists()


@pytest.mark.exhaustive
def test_check_connects_only_inside_the_sandbox(fleet):
    fleet.configure({"s": leaves_a_mark(fleet) | {"tools": {"run": {"as": "go"}}}})
    assert "its tools couldn't be listed" in fleet.run("check", fleet.config, "--connect").stdout
    assert not (fleet.folder / "ran").exists()


@pytest.mark.exhaustive
@pytest.mark.plain_only("the stack starts its own Redis")
def test_the_local_stack_hides_the_data_folder_that_it_was_given(fleet):
    (site := fleet.folder / "site").mkdir()
    fleet.configure({"s": confined({"read": ["site"]})})
    call = ["toolq", "call", "mcp__s__run", "code=[os.listdir('site'), os.listdir('site/data')]"]
    done = toolq_command("up", fleet.config, "--data-dir", site / "data", "--port", 0, "--flower-port", 0, "--", *call)
    assert '[["data"], []]' in done.stdout
    assert (site / "data/secret.key").exists()


def test_check_tries_each_sandbox_and_starts_no_server(fleet):
    (fleet.folder / "out").mkdir()
    (fleet.folder / "out/link").symlink_to(fleet.folder / "elsewhere")
    (fleet.folder / "elsewhere").mkdir()
    faults = {
        "doesn't exist": {"read": ["missing"]},
        "is a part of the config": {"read": ["toolq.json"]},
        "is in toolq's data folder": {"write": ["data/redis"]},
        "is the home folder": {"read": ["~"]},
        "a sandbox has its own": {"read": [f"/proc/{os.getpid()}"]},
        "a symlink that the server could replace": {"write": ["out"], "read": ["out/link"]},
        "can't add, rename or remove anything": {"write": ["."]},
    }
    servers = {f"s{number}": leaves_a_mark(fleet, sandbox) for number, sandbox in enumerate(faults.values())}
    fleet.configure(servers | {"sound": leaves_a_mark(fleet, {"write": ["new"]})})
    checked = fleet.run("check", fleet.config, "--json", "--data-dir", fleet.folder / "data")
    problems = json.loads(checked.stdout)["problems"]
    assert [problem["server"] for problem in problems] == list(servers)
    for fault, problem in zip(faults, problems, strict=True):
        assert fault in problem["message"]
    assert not {"ran", "new", "data"} & {path.name for path in fleet.folder.iterdir()}
