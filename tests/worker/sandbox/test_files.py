"""What a sandboxed server sees of the machine."""

import socket
import sys

import pytest

from tests.support.harness import SECRET_KEY, Fleet
from tests.support.sandboxes import confined, inside, processes_of, read_inside

SECRET = "a-secret-of-this-server"
PRIVATE = ["toolq.json", "toolq.json.bak", ".env", "keys/other.vars", "data/secret.key", "home/.ssh/id"]


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    folder = tmp_path_factory.mktemp("site") / "apps/toolq"
    for name in (*PRIVATE, "catalog/items.txt", "notes.txt", "hooks.py", "home/shared/list.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"TEXT={name}")
    (folder / "catalog/link").symlink_to(folder / "notes.txt")
    own = confined({"read": ["./catalog", "~/shared"], "write": ["./out"], "tmpBytes": 2**20}, env={"TOKEN": SECRET})
    own["args"] += ["--token", SECRET]
    servers = {
        "s": own,
        "reader": confined({"read": ["../.."]}),
        "writer": confined({"write": ["../.."]}),
        "here": confined({"write": ["."]}),
        "sockets": confined({"read": ["./catalog"], "unixSockets": True}),
        "other": confined(envFile="keys/other.vars"),
    }
    with Fleet(folder, redis_server) as fleet:
        fleet.env |= {"HOME": str(folder / "home"), "HTTPS_PROXY": "http://ann:her-password@127.0.0.1:1"}
        fleet.configure(servers)
        fleet.workers = [fleet.start_worker("--data-dir", folder / "data")]
        fleet.start_registry()
        for name in servers:
            fleet.wait_for(name)
        yield fleet
        fleet.check_logs()


@pytest.fixture
def listener(running):
    def listen(kind):
        (path := running.folder / "catalog/socket").unlink(missing_ok=True)
        server = running.enter_context(socket.socket(socket.AF_UNIX, kind))
        server.bind(str(path))
        if kind == socket.SOCK_STREAM:
            server.listen()

    return listen


def test_it_reads_a_listed_path(running):
    assert read_inside(running, "catalog/items.txt") == "TEXT=catalog/items.txt"


def test_it_reads_a_listed_path_in_the_home_folder(running):
    assert read_inside(running, running.folder / "home/shared/list.txt") == "TEXT=home/shared/list.txt"


def test_it_writes_to_a_folder_that_was_made_for_it(running):
    inside(running, "Path('out/report').write_text('done')")
    assert (running.folder / "out/report").read_text() == "done"


@pytest.mark.parametrize("path", ["catalog/items.txt", "catalog/new", "/new", "/dev/new", f"{sys.prefix}/lib/new"])
def test_it_writes_nowhere_else(running, path):
    assert "Read-only file system" in inside(running, f"Path({path!r}).write_text('x')")


@pytest.mark.parametrize("path", ["notes.txt", "catalog/link", *PRIVATE])
def test_what_isnt_listed_isnt_there(running, path):
    assert read_inside(running, path).startswith("FileNotFoundError")


@pytest.mark.parametrize("server", ["reader", "writer"])
@pytest.mark.parametrize("path", PRIVATE)
def test_private_files_stay_hidden_in_a_listed_path(running, server, path):
    assert read_inside(running, "notes.txt", server) == "TEXT=notes.txt"
    assert read_inside(running, path, server).startswith("FileNotFoundError")


@pytest.mark.parametrize("server", ["reader", "writer"])
def test_the_config_stays_hidden_when_it_is_saved_by_a_rename(running, server):
    (draft := running.folder / "draft").write_bytes(running.config.read_bytes())
    draft.replace(running.config)
    assert read_inside(running, "toolq.json", server).startswith("FileNotFoundError")


@pytest.mark.parametrize(
    "code", ["Path('toolq.json').write_text('{}')", "os.rename('../toolq', '../old')", "os.rename('..', '../../old')"]
)
def test_the_config_cant_be_replaced_from_a_writable_path(running, code):
    assert inside(running, code, "writer").startswith("OSError")
    assert inside(running, "Path('catalog/added').write_text('x')", "writer") == 1


@pytest.mark.parametrize("server", ["writer", "here"])
def test_a_new_file_beside_the_config_is_refused_and_not_silently_lost(running, server):
    assert "Read-only file system" in inside(running, "Path('report').write_text('x')", server)


def test_a_plugin_beside_the_config_cant_be_changed_from_a_writable_path(running):
    assert "Read-only file system" in inside(running, "Path('hooks.py').write_text('')", "writer")


def test_its_temporary_folder_is_its_own(running):
    assert inside(running, "Path(os.environ['HOME'], 'mine').write_text('x')") == 1
    assert inside(running, "Path(os.environ['HOME'], 'mine').exists()", "other") is False


@pytest.mark.parametrize("folder", ["/tmp", "/dev/shm"])
def test_its_temporary_folders_are_bounded(running, folder):
    assert "No space left" in inside(running, f"Path('{folder}/big').write_bytes(bytes(2**21))")
    inside(running, f"os.remove('{folder}/big')")


def test_it_sees_no_other_process(running):
    assert inside(running, "sorted(filter(str.isdigit, os.listdir('/proc')))") == ["1", "2"]


def test_it_has_no_privilege_and_can_get_none(running):
    status = read_inside(running, "/proc/self/status")
    assert "CapEff:\t0000000000000000" in status
    assert "NoNewPrivs:\t1" in status
    assert inside(running, "subprocess.run(['unshare', '--user', 'true']).returncode") == 1


def test_it_gets_its_own_variables_and_none_of_the_workers_secrets(running):
    seen = read_inside(running, "/proc/self/environ") + read_inside(running, "/proc/1/environ")
    assert f"TOKEN={SECRET}" in seen
    assert not [secret for secret in (SECRET_KEY, running.url, "her-password") if secret in seen]


def test_it_inherits_no_descriptor_but_its_pipes(running):
    assert inside(running, "[fd for fd in range(1024) if os.path.exists(f'/proc/self/fd/{fd}')]") == [0, 1, 2]
    of_init = inside(running, "[os.readlink(each) for each in Path('/proc/1/fd').iterdir() if int(each.name) > 2]")
    assert of_init == ["anon_inode:[eventfd]"]


def test_bubblewrap_is_given_no_secret(running):
    *wrappers, server = processes_of(running)
    assert SECRET in server.cmdline()
    assert [process.name() for process in wrappers] == ["bwrap", "bwrap"]
    assert SECRET not in str([(process.cmdline(), process.environ()) for process in wrappers])


def test_a_unix_socket_in_a_listed_path_is_out_of_reach(running, listener):
    listener(socket.SOCK_STREAM)
    connect = "socket.socket(socket.AF_UNIX).connect('catalog/socket')"
    assert inside(running, connect).startswith("PermissionError")
    assert inside(running, connect, "sockets") is None


def test_a_pair_of_sockets_doesnt_reach_one_either(running, listener):
    listener(socket.SOCK_DGRAM)
    send = "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', 'catalog/socket')"
    assert inside(running, send).startswith("PermissionError")
    assert inside(running, send, "sockets") == 1
