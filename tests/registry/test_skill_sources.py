"""Skills from pushes, folders, indexes and plugins."""

import hashlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import toolq
from tests.support.harness import ROOT, Fleet, RedisServer
from tests.support.mcp_over_http import Wire
from tests.support.skill_files import LOGO, QUIRKS, names, put, start, write
from tests.support.stored import redis_of
from tests.support.waiting import until
from toolq import Skill


@pytest.fixture(scope="module")
def pushable(tmp_path_factory, redis_server):
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        start(fleet, limits={"skillFiles": 5, "skillBytes": 10_000})
        fleet.gateway = fleet.start_gateway()
        yield fleet
        fleet.check_logs()


@pytest.fixture
def empty(pushable):
    """A registry and a gateway with no skills."""
    yield pushable
    for name in names(pushable.client):
        pushable.client.skills.remove(name)
    until(lambda: not names(pushable.client))


def test_a_skill_comes_back_as_it_was_published(empty):
    quirky = [Skill.parse(text.encode(), "folder") for text, *_ in QUIRKS]
    given = [
        Skill(f"s{n}", each.description, each.body, front_matter=each.front_matter) for n, each in enumerate(quirky)
    ]
    given.append(Skill("marks", 'It\'s "odd": a, &b\n---\n# c', "---\nBody", {"a/b.png": LOGO, "empty": b""}))
    empty.client.skills.publish(given)
    for skill in given:
        got = empty.client.skills.get(skill.name, files=True)
        assert (got.description, got.body, got.files) == (skill.description, skill.body, skill.files)


def test_the_gateway_announces_changes_and_lists_in_pages(empty):
    with Wire(f"{empty.gateway.url}/mcp") as wire:
        with wire.changes(toolsListChanged=True) as changes:
            empty.client.skills.publish([Skill(f"s{n:03}", "d", "b") for n in range(101)])
            assert next(changes)["method"] == "notifications/tools/list_changed"
        until(lambda: names(empty.client))
        first = wire.ask("skills/list")
        second = wire.ask("skills/list", cursor=first["nextCursor"])
    assert (len({each["uri"] for each in first["skills"] + second["skills"]}), "nextCursor" in second) == (101, False)
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(empty.client.skills.remove, names(empty.client)))


def test_push_show_and_remove(empty, tmp_path):
    write(tmp_path, "one", "First.", files={"run.sh": f"touch {tmp_path}/ran"})
    write(tmp_path / "team", "two")
    assert [each["name"] for each in empty.json("skills", "push", tmp_path)["skills"]] == ["one", "two"]
    assert empty.run("skills", "show", "one").stdout == "First.\n"
    assert empty.run("skills", "remove", "one").returncode == 0
    again = empty.run("skills", "remove", "one")
    assert (again.returncode, "unknown_skill" in again.stderr) == (1, True)
    assert (names(empty.client), (tmp_path / "ran").exists()) == (["two"], False)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda skill: (skill / "link").symlink_to("../good/SKILL.md"), toolq.InvalidArguments, "bad.*link leaves"),
        (lambda skill: (skill / "link").symlink_to(".."), toolq.InvalidArguments, "bad.*link leaves"),
        (lambda skill: [put(skill / str(n), "") for n in range(5)], toolq.TooLarge, "bad has over 5 files"),
        (lambda skill: put(skill / "big", "x" * 10_000), toolq.TooLarge, "bad takes over 10,000 bytes"),
        (lambda skill: put(skill / "SKILL.md", b"\xff\x00\xfe"), toolq.InvalidArguments, "bad.*UTF-8"),
        (lambda skill: write(skill.parent / "again", "bad"), toolq.InvalidArguments, "2 of these skills are named bad"),
    ],
)
def test_one_bad_skill_refuses_the_whole_push(empty, tmp_path, spoil, error, message):
    write(tmp_path, "good")
    spoil(write(tmp_path, "bad"))
    with pytest.raises(error, match=message):
        empty.client.skills.publish(tmp_path)
    empty.client.skills.publish(Skill("later", "d", "b"))
    assert until(lambda: names(empty.client)) == ["later"]


@pytest.mark.parametrize("path", ["../up", "/root", "a/../../b", "a\\..\\b", "a//b", "", "a\nb"])
def test_a_path_that_leaves_the_skill_is_refused(empty, path):
    with pytest.raises(toolq.InvalidArguments, match="inside the skill bad"):
        empty.client.skills.publish([Skill("good", "d", "b"), Skill("bad", "d", "b", {path: b""})])
    assert names(empty.client) == []


def test_a_symlink_inside_the_skill_is_followed(tmp_path):
    folder = write(tmp_path, "linked", files={"real.md": "text"})
    (folder / "alias.md").symlink_to("real.md")
    (folder / "loop").symlink_to(".")
    assert toolq.read_skill(folder).files == {"alias.md": b"text", "real.md": b"text"}


def test_a_reader_never_sees_half_of_an_update(empty):
    def push(versions):
        for n in map(str, versions):
            skills.publish([Skill(name, n, n, {"a": n.encode(), "b": f"{n} ".encode()}) for name in "wxyz"])

    skills = empty.client.skills
    push([0])
    reader = empty.client_of(None)
    with ThreadPoolExecutor(1) as pool:
        until(reader.skills.list)
        pushing = pool.submit(push, range(1, 10))
        while not pushing.done():
            seen = [info.description for info in reader.skills.list()]
            assert seen == seen[:1] * 4
            skill = reader.skills.get("x", files=True)
            assert {int(part) for part in (skill.body, *skill.files.values())} == {int(skill.description)}
        pushing.result()


def test_the_feed_the_prompt_and_its_updates(empty):
    skills = empty.client.skills
    with closing(skills.watch()) as feed:
        nothing = next(feed)
        assert (nothing.prompt, "skill" in empty.client.tools()) == ("", False)
        skills.publish(
            [Skill("kept", "Stays\nput.", "b"), Skill("edited", "Changes.", "1"), Skill("old", "Goes.", "b")]
        )
        first = next(feed)
        assert first.prompt.splitlines()[1:] == ["- edited: Changes.", "- kept: Stays put.", "- old: Goes."]
        assert skills.snapshot() is first
        skills.publish(Skill("manual", "For people.", "b", model_invocable=False))
        assert next(feed).update_since(first) is None
        skills.publish(Skill("edited", "Changes.", "2"))
        assert next(feed).digest != first.digest
        skills.remove("old")
        update = next(feed).update_since(first)
    assert update == "These skills are new or have changed:\n- edited: Changes.\nThese skills are gone: old"


@pytest.mark.exhaustive
@pytest.mark.cluster_too
def test_content_is_stored_once_and_collected_with_its_last_user(fleet):
    def stored():
        return {key.rpartition(b":")[2] for key in redis_of(fleet).keys(f"{fleet.namespace}toolq:content*")}

    def expiry(content):
        return redis_of(fleet).pttl(f"{fleet.namespace}toolq:content:{hashlib.sha256(content).hexdigest()}")

    skills = start(fleet)
    skills.publish([Skill("a", "d", "b", {"x": b"shared", "y": b"own"}), Skill("b", "d", "b", {"z": b"shared"})])
    until(skills.list)
    assert len(stored()) == 2 + 2 + 2 + 2  # the files, the bodies, the skills, and the parts of the index
    skills.publish(Skill("a", "d", "b"))
    until(lambda: expiry(b"own") != -1)
    assert expiry(b"shared") == -1
    skills.remove("a")
    skills.remove("b")
    until(lambda: not stored())


def test_a_source_with_an_unset_variable_or_a_bad_header_is_a_problem_and_publishes_nothing(fleet):
    write(fleet.folder, "private")
    fleet.env["TOKEN"] = "sésame"
    index = {"url": "http://127.0.0.1:1/index.json", "headers": {"Authorization": "Bearer ${TOKEN}"}}
    skills = start(fleet, skills=[{"path": "${NOT_SET}"}, {"path": "${NOT_SET:-}"}, index])
    until(lambda: len(skills.snapshot().problems) == 3)
    problems = str(skills.snapshot().problems)
    assert all(cause in problems for cause in ("set the variable NOT_SET", "expands to nothing", "one line of ASCII"))
    assert (names(fleet.client), "sésame" in problems) == ([], False)


def test_skills_outlast_the_registry_and_redis(tmp_path):
    write(tmp_path / "skills", "local")
    with RedisServer(tmp_path, "--appendonly", "yes") as server, Fleet(tmp_path, server.url) as fleet:
        skills = start(fleet, "local", skills=[{"path": "skills"}])
        skills.publish(Skill("pushed", "d", "b", {"logo.png": LOGO}))
        until(lambda: "pushed" in skills.snapshot())
        assert fleet.registry.stop() == 0
        server.process.stop()
        server.start()
        skills.publish(Skill("waiting", "d", "b"))
        assert (names(fleet.client), skills.read_file("pushed", "logo.png")) == (["local", "pushed"], LOGO)
        with closing(skills.watch()) as feed:
            next(feed)
            registry = fleet.start_registry()
            assert [info.name for info in next(feed)] == ["local", "pushed", "waiting"]
        server.client.flushall()
        until(lambda: names(fleet.client) == ["local"])
        assert (skills.get("local").body, "Traceback" in registry.log) == ("Body", False)


def test_a_folder_is_watched_and_its_troubles_hide_nothing(fleet):
    root = fleet.folder / "skills"
    write(root, "a")
    write(root, "b")
    skills = start(fleet, "a", "b", skills=[{"path": "skills"}])
    write(root, "a", "Edited", files={"new.md": "New"})
    until(lambda: (skill := skills.get("a", files=True)).body == "Edited" and skill.files == {"new.md": b"New"})

    root.rename(fleet.folder / "away")
    assert "last good list" in until(lambda: skills.snapshot().problems)["skills"]
    assert (names(fleet.client), skills.get("a").body) == (["a", "b"], "Edited")
    (fleet.folder / "away").rename(root)
    until(lambda: skills.snapshot().complete)

    put(fleet.folder / "outside", "Not the skill's.")
    (root / "a/link").symlink_to(fleet.folder / "outside")
    put(root / "binary/SKILL.md", b"\xff")
    write(root, "c")
    shutil.rmtree(root / "b")
    until(
        lambda: (
            names(fleet.client) == ["a", "c"] and skills.snapshot().problems.keys() == {"skills: a", "skills: binary"}
        )
    )
    assert list(skills.get("a", files=True).files) == ["new.md"]

    fleet.configure({})
    until(lambda: not skills.list() and skills.snapshot().complete)


class IndexHandler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.server.is_down or self.headers["X-Key"] != "key":
            self.send_error(503)
        else:
            super().do_GET()

    def log_message(self, *message):
        pass


@pytest.fixture
def index(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(IndexHandler, directory=tmp_path / "site")) as server:
        server.asked, server.is_down = [], False
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def test_an_index_is_followed_and_outlasted(index, fleet):
    def offer(*entries):
        put(site / "index.json", json.dumps({"skills": entries}))

    site, url = fleet.folder / "site", f"http://127.0.0.1:{index.server_port}/index.json"
    write(site, "a", files={"refs/a b.md": "Text"})
    write(site, "b")
    a = {"name": "a", "version": 1, "files": ["refs/a b.md"]}
    offer(a, {"name": "b", "version": "1"})
    skills = start(fleet, "a", "b", skills=[{"url": url, "headers": {"X-Key": "key"}, "refreshMs": 50}])
    assert (skills.read_file("a", "refs/a b.md"), skills.list()[0].rank) == (b"Text", 350)

    index.is_down = True
    assert "503" in until(lambda: skills.snapshot().problems)[url]
    assert names(fleet.client) == ["a", "b"]
    put(site / "index.json", "<html>")
    index.is_down = False
    until(lambda: "503" not in skills.snapshot().problems[url])
    assert names(fleet.client) == ["a", "b"]

    index.asked.clear()
    write(site, "b", "Second")
    offer(a, {"name": "b", "version": "2"}, {"name": "c", "files": ["../a/SKILL.md"]}, {"name": 5})
    until(lambda: skills.get("b").body == "Second")
    assert (names(fleet.client), len(skills.snapshot().problems)) == (["a", "b"], 2)
    assert set(index.asked) == {"/index.json", "/b/SKILL.md"}


def test_a_plugins_skills_live_as_long_as_it_does(fleet):
    def journal():
        return (fleet.folder / "journal").read_text().splitlines()

    shutil.copy(ROOT / "tests/support/servers/skill_plugins.py", fleet.folder)
    put(fleet.folder / "one.note", "1")
    put(fleet.folder / "two.note", "2")
    notes = {"use": "skill_plugins:notes", "config": {"folder": str(fleet.folder)}}
    single = {"use": "skill_plugins:single"}
    skills = start(fleet, "greeting", "one", "two", plugins=[{"use": "skill_plugins:broken"}, notes, single])
    assert list(skills.snapshot().problems) == ["plugins"]
    until(lambda: fleet.client_of("pirate").skills.get("greeting").body == "Ahoy.")
    assert skills.get("greeting").body == "Hello."

    put(fleet.folder / "two.note", "changed")
    until(lambda: skills.get("two").body == "changed")
    assert sorted(journal()) == ["get one", "get two", "get two"]

    fleet.configure({}, plugins=[single])
    until(lambda: names(fleet.client) == ["greeting"] and journal()[-1] == "cancelled")
    fleet.configure({})
    until(lambda: not skills.list())
