"""What is too large for one step in Redis is written and read in several, and still arrives whole."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import toolq
from tests.support.harness import puppet
from tests.support.skill_files import names, start
from tests.support.waiting import until
from toolq import Skill

MANY = 1000


def many_skills(description):
    return [Skill(f"skill-{n}", description, "Do it.") for n in range(MANY)]


def test_a_skill_with_many_files_and_a_large_one(fleet):
    files = {f"file-{n}": b"%d" % n for n in range(MANY)} | {"large": os.urandom(600_000)}
    skills = start(fleet)
    skills.publish(Skill("large", "Is large.", "Read it all.", files))
    assert until(lambda: names(fleet.client)) == ["large"]
    assert skills.get("large", files=True).files == files


@pytest.mark.exhaustive
def test_a_large_push_with_no_registry_takes_effect_when_one_starts(fleet):
    fleet.client.skills.publish(many_skills("Old."))
    fleet.client.skills.remove("skill-999")
    start(fleet, *(f"skill-{n}" for n in range(MANY - 1)))
    assert fleet.client.skills.get("skill-998").body == "Do it."


def test_nobody_sees_half_of_a_large_push(fleet):
    skills, seen = start(fleet), set()

    def push_versions():
        for version in "ABC":
            skills.publish(many_skills(version))

    with ThreadPoolExecutor() as threads:
        pushing = threads.submit(push_versions)
        for snapshot in skills.watch():
            descriptions = frozenset(info.description for info in snapshot)
            seen.add((len(snapshot), len(descriptions)))
            if "C" in descriptions:
                break
        pushing.result()
    assert seen - {(0, 0)} == {(MANY, 1)}


def test_a_large_policy_is_enforced_and_audited_whole(fleet):
    agents = {f"agent-{n}": {"allow": ["*"], "deny": ["x" * 100], "maxPending": 1} for n in range(2500)}
    fleet.start({"p": puppet()}, agents=agents)
    last = fleet.client_of("agent-2499")
    last.submit("mcp__p__wait", {"tag": "first"})
    with pytest.raises(toolq.RateLimited):
        last.submit("mcp__p__echo")

    def audited():
        return {name for entry in fleet.audit(type="policy_changed") for name in entry["changes"]}

    until(lambda: audited() >= {f"agents.{name}" for name in agents})
