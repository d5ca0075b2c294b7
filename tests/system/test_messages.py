"""An error names its real cause, and no secret."""

import json
from urllib.parse import quote

import pytest

import toolq
from tests.cli.test_doctor import examine
from tests.support.harness import RedisServer, puppet
from tests.support.servers.remote import Handler, Local, serving
from tests.support.skill_files import write
from tests.support.stored import redis_of
from tests.support.waiting import until


class Quoting(Handler):
    """Refuses each request, and says what it was."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        error = {"code": -32600, "message": f"Refused {self.path} with {self.headers['Authorization']}"}
        self.reply(200, json.dumps({"jsonrpc": "2.0", "id": request.get("id"), "error": error}).encode())


def test_a_server_that_quotes_its_request_leaks_no_secret(fleet):
    with serving(Local(Quoting)) as server:
        url = server.url.replace("//", "//ann:hunter2@") + "/mcp?api_key=a%2Bb%3D%3D"
        fleet.configure({"s": {"url": url, "reconnect": {"enabled": False}}})
        worker = fleet.start_worker()
        fleet.wait_for_state("s", "disabled")
    events = redis_of(fleet).xrange(f"{fleet.namespace}toolq:events")
    for shown in (fleet.run("status").stdout, worker.log, repr(events)):
        assert "Refused /mcp?api_key=*** with Basic ***" in shown
        assert "a%2Bb" not in shown


@pytest.mark.parametrize(
    ("url", "character"),
    [
        ("redis://:hunter#2@127.0.0.1:1/0", "#"),
        ("redis://:1#hunter@127.0.0.1:1", "#"),
        ("redis://127.0.0.1:1/0?password=hunter#2", "#"),
        ("unix://:hunter#2@/absent.sock", "#"),
        ("rediss://ann:hunter?2=x@127.0.0.1:1", "?"),
        ("sentinel://:hunter/2@127.0.0.1:1/master", "/"),
        ("redis://:hunter[2@127.0.0.1:1", "["),
    ],
)
def test_a_character_that_cuts_a_redis_password_short_is_named(url, character):
    with pytest.raises(ValueError, match="in its user or password") as refusal:
        toolq.Client(url)
    assert f"`{character}`" in str(refusal.value)
    assert quote(character, safe="") in str(refusal.value)
    assert "hunter" not in str(refusal.value)


@pytest.mark.parametrize("form", ["redis://:a%23%2F%3F%40@127.0.0.1:{}", "redis://127.0.0.1:{}/0?password=a%23/?@"])
def test_such_a_password_works_once_it_is_escaped(tmp_path, form):
    with RedisServer(tmp_path, "--requirepass", "a#/?@") as server, toolq.Client(form.format(server.port)) as client:
        assert client.calls() == []


def test_doctor_takes_an_unset_variable_for_no_upgrade(fleet):
    fleet.configure({"p": puppet(), "unset": puppet(env={"A": "${NOT_SET_ANYWHERE}"})})
    fleet.start_worker()
    fleet.start_registry()
    fleet.wait_for("p")
    fleet.wait_for_state("unset", "disabled")
    findings = examine(fleet.run)
    assert findings["versions"].startswith("ok")
    assert "NOT_SET_ANYWHERE" in findings["servers"]
    assert "start the worker again" in findings["servers"]


def test_a_push_of_skills_that_share_a_name_gives_their_paths(fleet, tmp_path):
    first, second = (write(tmp_path / "skills" / team, "review") for team in ("a", "b"))
    with pytest.raises(toolq.InvalidArguments, match=f"named review: {first}, {second}"):
        fleet.client.skills.publish(tmp_path / "skills")


def test_a_folder_of_skills_that_share_a_name_gives_their_paths(fleet, tmp_path):
    for team in ("a", "b"):
        write(tmp_path / "skills" / team, "review")
    fleet.configure({}, skills=[{"path": "skills"}])
    fleet.start_registry()
    [info] = until(fleet.client.skills.list)
    assert info.warnings == ("2 skills in skills have this name, and only one is used: a/review, b/review",)
