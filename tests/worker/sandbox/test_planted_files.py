"""What a server leaves in a writable path doesn't decide what its next start shows."""

import sys
from pathlib import Path

import pytest

from tests.support.harness import Fleet
from tests.support.sandboxes import EVALUATOR, confined, inside, read_inside
from tests.support.waiting import until

BASE_PYTHON = str(Path(sys.executable).resolve())
# By server, the files that it writes, or links with `->`. NOTES is a folder that isn't listed.
PLANTED = {
    "pth": {"lib/python3/site-packages/more.pth": "NOTES"},
    "venv": {"pyvenv.cfg": "", "bin/python": "#!NOTES/diary", "lib/python3/site-packages/more.pth": "NOTES"},
    "home": {"pyvenv.cfg": "home = OWN/base", "base/python3": "#!NOTES/diary"},
    "finder": {"lib/python3/site-packages/__editable___finder.py": "MAPPING = {'notes': 'NOTES'}"},
    "link": {"pyvenv.cfg": "", "bin/python": "-> NOTES/diary"},
    "script": {"later.sh": "#!NOTES/diary"},
}


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    folder, notes = tmp_path_factory.mktemp("planted"), tmp_path_factory.mktemp("notes")
    (notes / "diary").write_text("private")
    servers = {}
    for name in PLANTED:
        (program := folder / name / "bin/server").parent.mkdir(parents=True)
        program.write_text(f"#!{BASE_PYTHON}\n{EVALUATOR.read_text()}")
        program.chmod(0o755)
        servers[name] = confined({"write": [name]}, command=str(program), args=[f"{name}/later.sh"])
    with Fleet(folder, redis_server) as fleet:
        fleet.notes = notes
        yield fleet.start(servers)
        fleet.check_logs()


@pytest.mark.parametrize("server", PLANTED)
def test_a_planted_file_opens_nothing(running, server):
    own = running.folder / server
    for name, text in PLANTED[server].items():
        text = text.replace("NOTES", str(running.notes)).replace("OWN", str(own))
        inside(running, f"os.makedirs('{(own / name).parent}', exist_ok=True)", server)
        method = "symlink_to" if text.startswith("-> ") else "write_text"
        inside(running, f"Path('{own / name}').{method}({text.removeprefix('-> ')!r})", server)
        assert (own / name).exists()
    inside(running, "planted = True\nplanted", server)
    running.run("restart", server)
    until(lambda: inside(running, "'planted' in globals()", server) is False)
    assert read_inside(running, running.notes / "diary", server).startswith("FileNotFoundError")
