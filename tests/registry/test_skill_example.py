"""The example plugin that publishes a git repository's skills."""

import os
import shutil
import subprocess

import pytest

from tests.support.harness import ROOT
from tests.support.waiting import until


class Repository:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.git("init", "--initial-branch=main")

    def git(self, *arguments):
        command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *arguments]
        environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        subprocess.run(command, cwd=self.folder, env=environment, check=True, capture_output=True)

    def commit(self, files):
        for path, text in files.items():
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / path).write_text(text)
        self.git("add", "--all")
        self.git("commit", "--message=Change skills")


def document(name, body):
    return f"---\nname: {name}\ndescription: How to {name}.\n---\n{body}"


@pytest.fixture
def repository(tmp_path):
    made = Repository(tmp_path / "repository")
    made.commit(
        {
            "README.md": "Not a skill.",
            "team/deploy/SKILL.md": document("deploy", "Ship it."),
            "team/deploy/templates/SKILL.md": document("template", "A bundled file."),
            "review/SKILL.md": document("review", "Read it."),
        }
    )
    return made


@pytest.fixture
def skills(fleet, repository, tmp_path):
    shutil.copy(ROOT / "examples/plugins/git_skills.py", tmp_path)
    (tmp_path / "temporary").mkdir()
    config = {"url": repository.folder.as_uri(), "refreshMs": 100}
    fleet.configure({}, plugins=[{"use": "git_skills:setup", "config": config}])
    fleet.spawn("registry", fleet.config, env={"TMPDIR": str(tmp_path / "temporary")})
    until(fleet.client.skills.list)
    return fleet.client.skills


def test_it_follows_commits(repository, skills):
    assert [(info.name, info.description, info.source, info.rank) for info in skills.list()] == [
        ("deploy", "How to deploy.", "plugin git_skills", 350),
        ("review", "How to review.", "plugin git_skills", 350),
    ]
    assert list(skills.get("deploy", files=True).files) == ["templates/SKILL.md"]

    repository.git("rm", "-r", "review")
    repository.commit({"team/deploy/checklist.txt": "Tag first."})
    until(lambda: "review" not in skills.snapshot())
    assert skills.read_file("deploy", "checklist.txt") == b"Tag first."


@pytest.mark.exhaustive
def test_a_repository_may_be_one_skill(repository, skills):
    repository.commit({"SKILL.md": document("whole", "All of it.")})
    until(lambda: [info.name for info in skills.list()] == ["whole"])


def test_a_repository_that_is_away_keeps_its_skills(repository, skills, tmp_path):
    repository.folder.rename(tmp_path / "away")
    assert "git fetch failed" in until(lambda: skills.snapshot().problems)["plugin git_skills"]
    assert skills.get("review").body == "Read it."

    (tmp_path / "away").rename(repository.folder)
    until(lambda: skills.snapshot().complete)


def test_a_symlink_out_of_a_skill_is_refused(repository, skills):
    (repository.folder / "leaky").mkdir()
    (repository.folder / "leaky/readme").symlink_to("../README.md")
    repository.commit({"leaky/SKILL.md": document("leaky", "Look outside.")})
    assert "leaves its folder" in until(lambda: skills.snapshot().problems)["plugin git_skills: leaky"]
    assert [info.name for info in skills.list()] == ["deploy", "review"]


@pytest.mark.exhaustive
def test_unloading_withdraws_its_skills_and_its_checkout(fleet, skills, tmp_path):
    assert list((tmp_path / "temporary").glob("toolq-skills-*/review"))
    fleet.configure({})
    until(lambda: not skills.list())
    until(lambda: not list((tmp_path / "temporary").glob("toolq-skills-*/review")))
