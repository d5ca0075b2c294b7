"""Skills, from their providers through the registry to clients, the command line and the gateway."""

import base64
import hashlib
from contextlib import ExitStack

import pytest

import toolq
from tests.support.harness import Fleet
from tests.support.mcp_over_http import MODERN
from tests.support.skill_files import LOGO, QUIRKS, names, put, start, wire_of, write
from tests.support.waiting import until
from toolq import Skill

AGENTS = {
    "base": {"allow": ["*"], "token": "token-of-base"},
    "child": {"extends": "base", "token": "token-of-child"},
    "other": {"allow": ["*"], "token": "token-of-other"},
}


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    """Its skills don't change."""
    folder = tmp_path_factory.mktemp("fleet")
    project, elsewhere = folder / "project", tmp_path_factory.mktemp("elsewhere")
    write(project, "notes", "Write notes.", files={"refs/my style.md": "Be brief.", "logo.png": LOGO, ".env": "KEY=1"})
    write(project / "deeper", "manual", "By hand.", head="disable-model-invocation: true\n")
    write(project, "background", head="user-invocable: false\n")
    write(project, "layered", "project")
    write(elsewhere, "layered", "elsewhere")
    write(elsewhere, "ranked", "elsewhere")
    write(folder / "first", "ranked", "first")
    write(folder / "base", "layered", "base")
    write(folder / "base", "private")
    sources = [
        {"path": str(elsewhere)},
        {"path": "project"},
        {"path": "first", "rank": 1},
        {"path": "base", "scope": "base", "rank": 999},
    ]
    with Fleet(folder, redis_server) as fleet:
        skills = start(fleet, "background", "layered", "manual", "notes", "ranked", skills=sources, agents=AGENTS)
        skills.publish(Skill("layered", "Pushed.", "pushed"))
        skills.publish(Skill("private", "The child's.", "child"), scope="child")
        until(lambda: sum(map(len, fleet.client_of("child").skills.snapshot().shadowed.values())) == 5)
        fleet.gateway = fleet.start_gateway()
        yield fleet
        fleet.check_logs()


@pytest.fixture
def client_of(running, backend):
    """A client for an agent, on each backend."""
    if backend == "redis":
        yield running.client_of
        return
    with ExitStack() as clients:
        yield lambda agent: clients.enter_context(toolq.Client(running.gateway.url, token=f"token-of-{agent}"))


@pytest.mark.parametrize("saved_on", ["unix", "windows"])
@pytest.mark.parametrize(("text", "name", "description", "warnings"), QUIRKS, ids=range(len(QUIRKS)))
def test_a_skill_that_bends_the_rules_loads(tmp_path, saved_on, text, name, description, warnings):
    put(tmp_path / "My Folder/SKILL.md", "\ufeff" + text.replace("\n", "\r\n") if saved_on == "windows" else text)
    skill = toolq.read_skill(tmp_path / "My Folder")
    assert (skill.name, skill.description, len(skill.warnings)) == (name, description, warnings)
    assert skill.body.endswith("Body\n")


def test_bodies_and_files_load_on_demand(client_of):
    skills = client_of("other").skills
    assert (skills.get("notes").body, skills.get("notes").files) == ("Write notes.", {})
    assert skills.get("notes", files=True).files == {"logo.png": LOGO, "refs/my style.md": b"Be brief."}
    assert skills.read_file("notes", "./logo.png") == LOGO
    for path in (".env", "../layered/SKILL.md", "refs"):
        with pytest.raises(toolq.InvalidArguments, match="has no file"):
            skills.read_file("notes", path)
    with pytest.raises(toolq.UnknownSkill, match=r"'nots'.*notes"):
        skills.get("nots")


@pytest.mark.parametrize(
    ("agent", "layered", "private"), [("other", "project", None), ("base", "base", "Body"), ("child", "base", "child")]
)
def test_the_nearest_layer_wins_and_within_it_the_lowest_rank(client_of, agent, layered, private):
    client = client_of(agent)
    bodies = {name: client.skills.get(name).body for name in names(client)}
    assert (bodies["layered"], bodies.get("private"), bodies["ranked"]) == (layered, private, "first")


def test_the_list_says_where_a_skill_came_from_and_what_it_shadows(running):
    listed = running.json("skills", "list", "--agent", "child")
    [layered] = [each for each in listed["skills"] if each["name"] == "layered"]
    assert (listed["complete"], layered["source"], layered["scope"]) == (True, "base", "base")
    assert [each["rank"] for each in layered["shadows"]] == [100, 250, 300]
    rows = running.run("skills", "list", "--agent", "child").stdout.splitlines()
    assert ["private", "child", "250", "pushed", "base"] in [row.split()[:5] for row in rows]


def test_a_caller_with_no_name_has_the_global_layer(running):
    assert (running.client.skills.get("layered").body, "private" in names(running.client)) == ("project", False)


def test_a_snapshot_is_the_same_on_every_backend(running, client_of):
    expected, snapshot = running.client_of("child").skills.snapshot(), next(client_of("child").skills.watch())
    assert (list(snapshot), snapshot.shadowed, snapshot.complete) == (list(expected), expected.shadowed, True)
    assert client_of("child").skills.get("notes", files=True) == running.client.skills.get("notes", files=True)


def test_the_skill_tool(client_of):
    client = client_of("other")
    tool = client.tools()["skill"]
    assert "- background: About background." in tool.description
    assert "manual" not in tool.description
    assert client.tools() is client.tools()
    loaded = client.call("skill", {"name": "notes"}).text
    assert (loaded.startswith("Write notes."), "- refs/my style.md" in loaded) == (True, True)
    assert client.call("skill", '{"name": "notes", "path": "refs/my style.md"}').text == "Be brief."
    for arguments in ({"name": "manual"}, {"name": "manual", "path": "SKILL.md"}, {"name": "private"}):
        with pytest.raises(toolq.UnknownSkill):
            client.call("skill", arguments)
    for arguments in ({}, {"name": 1}, {"name": "notes", "path": ["a"]}, "[]"):
        with pytest.raises(toolq.InvalidArguments):
            client.call("skill", arguments)


@pytest.mark.parametrize("revision", ["2025-06-18", MODERN])
def test_the_gateway_serves_the_tool_and_prompts(running, revision):
    with wire_of(running, "other", revision) as wire:
        assert [tool["name"] for tool in wire.ask("tools/list")["tools"]] == ["skill"]
        assert wire.call("skill", {"name": "layered"})["content"][0]["text"] == "project"
        [logo] = wire.call("skill", {"name": "notes", "path": "logo.png"})["content"]
        assert base64.b64decode(logo["resource"]["blob"]) == LOGO
        assert wire.call("skill", {"name": "manual"})["isError"]
        prompts = [prompt["name"] for prompt in wire.ask("prompts/list")["prompts"]]
        assert prompts == ["layered", "manual", "notes", "ranked"]
        assert wire.ask("prompts/get", name="manual")["messages"][0]["content"]["text"] == "By hand."
        assert "code" in wire.ask("prompts/get", name="background")


def test_the_gateway_serves_the_skills_extension(running):
    with wire_of(running, "other") as wire:
        entry = wire.ask("skills/get", uri="skill://notes/SKILL.md")["skill"]
        assert entry in wire.ask("skills/list")["skills"]
        assert (entry["frontmatter"], len(entry["resources"])) == ({"name": "notes", "description": "About notes."}, 3)
        for file in entry["resources"]:
            [read] = wire.ask("resources/read", uri=file["uri"])["contents"]
            content = read["text"].encode() if "text" in read else base64.b64decode(read["blob"])
            assert (f"sha256:{hashlib.sha256(content).hexdigest()}", len(content)) == (file["digest"], file["size"])
        inside = wire.ask("resources/directory/read", uri="skill://notes/refs")["resources"]
        assert [each["uri"] for each in inside] == ["skill://notes/refs/my%20style.md"]
        for uri in ("skill://notes/nothing", "skill://notes/../layered/SKILL.md", "skill://nobody/SKILL.md"):
            for method in ("skills/get", "resources/read", "resources/directory/read"):
                assert wire.ask(method, uri=uri)["code"] == -32602


def test_an_agents_layer_is_its_own_at_the_gateway(running):
    uri = "skill://private/SKILL.md"
    with wire_of(running, "child") as child, wire_of(running, "other") as other:
        assert child.ask("resources/read", uri=uri)["contents"][0]["text"].endswith("child")
        assert "code" in other.ask("resources/read", uri=uri)
        assert "code" in other.ask("skills/get", uri=uri)
        for method in ("skills/list", "tools/list", "prompts/list", "resources/list"):
            assert ("The child's." in str(child.ask(method)), "The child's." in str(other.ask(method))) == (True, False)
