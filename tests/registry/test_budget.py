"""Tools and skills count against the storage budget, and are refused rather than evicted."""

import os

import pytest

import toolq
from tests.support.harness import Fleet, RedisServer, puppet
from tests.support.skill_files import names, start, write
from tests.support.stored import budget_for
from tests.support.waiting import until
from toolq import Skill

BUDGET = 2_000_000
SMALL = {"maxBytes": BUDGET}


def skill_of(name, size):
    return Skill(name, "Takes room.", "Read the file.", {"file": os.urandom(size)})


def tools(count, description_bytes):
    return [{"name": f"t{n}", "description": "d" * description_bytes, "inputSchema": {}} for n in range(count)]


def stored(fleet):
    return sum(fleet.status()["storage"]["bytes"].values())


def test_a_push_past_three_quarters_of_the_budget_is_refused_whole(fleet):
    skills = start(fleet, retention=SMALL)
    skills.publish(skill_of("first", BUDGET // 2))

    with pytest.raises(toolq.Overloaded, match=r"three quarters of retention\.maxBytes \(2,000,000\)"):
        skills.publish([skill_of("small", 10), skill_of("large", BUDGET // 4)])

    skills.publish(skill_of("last", BUDGET // 5))
    assert names(fleet.client) == ["first", "last"]


@pytest.mark.exhaustive
def test_a_skill_in_a_folder_keeps_its_last_version_if_the_next_has_no_room(fleet):
    write(fleet.folder / "skills", "notes")
    skills = start(fleet, "notes", skills=[{"path": "skills"}], retention=SMALL)
    write(fleet.folder / "skills", "notes", files={"large": bytes(BUDGET)})

    until(lambda: "retention.maxBytes" in str(skills.snapshot().problems))
    assert skills.get("notes", files=True).files == {}


def test_removing_a_skill_makes_room(fleet):
    skills = start(fleet, retention=SMALL)
    skills.publish(skill_of("first", BUDGET // 2))
    skills.remove("first")
    until(lambda: stored(fleet) < BUDGET // 10)
    skills.publish(skill_of("second", BUDGET // 2))
    assert names(fleet.client) == ["second"]


def test_skills_outlast_a_budget_that_is_lowered_below_them(fleet):
    skill = skill_of("kept", BUDGET)
    skills = start(fleet)
    skills.publish(skill)
    fleet.configure({}, retention={"maxBytes": BUDGET // 2})
    until(lambda: fleet.status()["storage"]["budget"] == BUDGET // 2)

    skills.publish(skill)  # nothing in it is new
    assert skills.get("kept", files=True).files == skill.files


def test_a_tool_list_without_room_is_published_once_the_budget_is_raised(fleet):
    servers = {"p": puppet(script={"tools": tools(100, 1000)})}
    start(fleet, retention=SMALL).publish(skill_of("large", BUDGET * 72 // 100))
    fleet.configure(servers, retention=SMALL)
    fleet.start_worker()
    until(lambda: "retention.maxBytes" in fleet.client.tools().unavailable.get("p", ""))
    with pytest.raises(toolq.ServerUnavailable, match=r"retention\.maxBytes"):
        fleet.client.call("mcp__p__echo")

    fleet.configure(servers, retention={"maxBytes": budget_for(fleet, 2 * BUDGET)})
    until(lambda: "mcp__p__t0" in fleet.client.tools())


@pytest.mark.exhaustive
def test_a_server_keeps_its_tools_if_its_new_list_has_no_room(fleet):
    fleet.start({"p": puppet()}, retention={"maxBytes": budget_for(fleet, BUDGET)})
    fleet.client.skills.publish(skill_of("large", BUDGET * 72 // 100))
    fleet.client.call("mcp__p__act", {"tools": tools(100, 1000), "announce": 1})

    until(lambda: any("retention.maxBytes" in warning for warning in fleet.server("p")["warnings"]))
    assert "mcp__p__t0" not in fleet.client.tools()
    assert fleet.client.call("mcp__p__echo").text == "{}"


def test_the_count_of_a_catalog_and_skills_is_within_15_percent_of_redis(tmp_path):
    with RedisServer(tmp_path) as server, Fleet(tmp_path, server.url) as fleet:

        def used():
            memory = server.client.info("memory")
            return memory["used_memory"] - memory["mem_clients_normal"]

        skills = start(fleet)
        skills.publish(Skill("first", "Has Redis load the scripts.", "Nothing."))
        fleet.configure({"p": puppet()})
        fleet.start_worker()
        fleet.wait_for("p")
        counted_before, used_before = stored(fleet), used()

        fleet.client.call("mcp__p__act", {"tools": tools(2000, 300), "announce": 1})
        skills.publish(Skill(f"skill-{n}", "Helps. " * 20, "Do it. " * 100) for n in range(2000))
        skills.publish(skill_of("large", 1_000_000))
        until(lambda: len(names(fleet.client)) == 2002 and "mcp__p__t0" in fleet.client.tools())
        until(lambda: not server.client.zcount(f"{fleet.namespace}toolq:unmeasured", 0, 0))

        assert stored(fleet) - counted_before == pytest.approx(used() - used_before, rel=0.15)
