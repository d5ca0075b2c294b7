"""Unmodified servers from PyPI and npm, each in a sandbox."""

import json
import os
import subprocess

import pytest

import toolq
from tests.support.harness import Fleet
from tests.support.programs import NODE, PATH_WITH_NODE, debian_program
from tests.support.sandboxes import Site, confined, inside, processes_of
from tests.support.servers.remote import serving

NOBODY = 65534
NODE_CAP = 200 * 2**20


def start(fleet, **options):
    """The servers themselves allow everything, so that only their sandboxes can refuse."""
    debian_program("bwrap")
    fleet.site, fleet.other = (fleet.enter_context(serving(Site())) for _ in range(2))
    for name in ("work", "private"):
        subprocess.run(["git", "init", "--quiet", fleet.folder / name], check=True)
        (fleet.folder / name / "notes.txt").write_text(f"{name} notes")
    network = [f"127.0.0.1:{fleet.site.port}"]
    servers = {
        "files": {
            "command": "mcp-server-filesystem",
            "args": ["/"],
            "env": {"PATH": PATH_WITH_NODE},
            "sandbox": {"write": ["work"], "memoryBytes": NODE_CAP},
        },
        "git": {"command": "mcp-server-git", "sandbox": {"write": ["work"]}},
        "fetch": {"command": "mcp-server-fetch", "args": ["--allow-private-ips"], "sandbox": {"network": network}},
        "s": confined({"network": network, "read": [str(NODE.parents[1])], "memoryBytes": NODE_CAP}),
    }
    fleet.configure(servers)
    fleet.start_registry()
    if options:
        subprocess.run(
            ["chown", "-R", f"{NOBODY}:{NOBODY}", fleet.folder / "work", fleet.folder / "private"], check=True
        )
    fleet.start_worker(**options)
    for name in servers:
        fleet.wait_for(name)
    return fleet


@pytest.fixture(
    scope="module", params=["as whoever runs the tests", pytest.param("as nobody", marks=pytest.mark.exhaustive)]
)
def running(request, redis_server, folder_for_all):
    with Fleet(folder_for_all(), redis_server) as fleet:
        if request.param == "as nobody" and os.getuid() == 0:
            start(fleet, user=NOBODY, group=NOBODY, extra_groups=[], cwd="/", env={"HOME": "/nonexistent"})
            assert {process.uids().effective for process in processes_of(fleet, "git")} == {NOBODY}
        else:
            start(fleet)
        yield fleet
        fleet.check_logs()


def test_the_filesystem_server_works_in_its_folder(running):
    path = running.folder / "work/new.txt"
    running.client.call("mcp__files__write_file", {"path": str(path), "content": "héllo"})
    assert path.read_text() == "héllo"


@pytest.mark.parametrize("name", ["private/notes.txt", "toolq.json"])
def test_the_filesystem_server_finds_nothing_else(running, name):
    result = running.client.call("mcp__files__read_text_file", {"path": str(running.folder / name)})
    assert result.is_error
    assert "ENOENT" in result.text or "does not exist" in result.text


def test_the_git_server_commits_in_its_repository(running):
    repository = {"repo_path": str(running.folder / "work")}
    running.client.call("mcp__git__git_add", repository | {"files": ["notes.txt"]})
    running.client.call("mcp__git__git_commit", repository | {"message": "Add the notes"})
    assert "Add the notes" in running.client.call("mcp__git__git_log", repository).text


def test_the_git_server_finds_no_other_repository(running):
    assert running.client.call("mcp__git__git_status", {"repo_path": str(running.folder / "private")}).is_error


def test_the_fetch_server_reaches_its_listed_host(running):
    assert "hello from /page" in running.client.call("mcp__fetch__fetch", {"url": f"{running.site.url}/page"}).text


def test_the_fetch_server_reaches_no_other(running):
    assert "403" in running.client.call("mcp__fetch__fetch", {"url": f"{running.other.url}/page"}).text
    assert not running.other.requests


def node(fleet, script):
    return inside(fleet, f"subprocess.run([{str(NODE)!r}, '-e', {script!r}], capture_output=True, text=True).stdout")


def test_nodes_fetch_goes_through_the_proxy(running):
    script = f"fetch({json.dumps(running.site.url)}).then(reply => reply.text()).then(console.log)"
    assert node(running, script) == "hello from /\n"


def test_the_cap_on_memory_holds_for_node(running):
    with pytest.raises(toolq.Interrupted, match="memoryBytes"):
        node(running, f"globalThis.kept = Buffer.alloc({NODE_CAP}, 1); setInterval(() => {{}}, 1000)")
