"""A plugin that publishes the skills in a git repository, and follows its commits.

plugins:
  - {use: "plugins.git_skills:setup", config: {url: "https://git.example.com/skills.git", ref: main}}

Only `url` is needed. The others are `ref` (HEAD), `refreshMs` (60,000), `rank` (350) and `agent`.
"""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import anyio

import toolq

Locator = tuple[PurePosixPath, str]


class GitSkills:
    def __init__(self, checkout: Path, config: dict) -> None:
        self._checkout = checkout
        self._url = config["url"]
        self._ref = config.get("ref", "HEAD")
        self._rank = config.get("rank", 350)
        self._seconds = config.get("refreshMs", 60_000) / 1000

    async def list(self) -> list[toolq.SkillRef]:
        """A locator has the id of the skill's tree, so a commit reloads only the skills that it touches."""
        await self._git("init")
        await self._git("fetch", "--depth=1", "--", self._url, self._ref)
        await self._git("checkout", "--force", "--detach", "FETCH_HEAD")
        ids = {PurePosixPath(): await self._git("rev-parse", "HEAD^{tree}")}
        for entry in (await self._git("ls-tree", "-r", "-t", "-z", "HEAD")).split("\0")[:-1]:
            about, _, path = entry.partition("\t")
            ids[PurePosixPath(path)] = about.split()[2]
        folders = {path.parent for path in ids if path.name == "SKILL.md"}
        outermost = sorted(folder for folder in folders if folders.isdisjoint(folder.parents))
        return [toolq.SkillRef(str(folder), "", (folder, ids[folder]), self._rank) for folder in outermost]

    async def get(self, locator: Locator) -> toolq.Skill:
        return await anyio.to_thread.run_sync(toolq.read_skill, self._checkout / locator[0])

    async def watch(self, changed: Callable[[], None]) -> None:
        while True:
            await anyio.sleep(self._seconds)
            changed()

    async def _git(self, *arguments: str) -> str:
        command = ["git", f"--git-dir={self._checkout / '.git'}", f"--work-tree={self._checkout}", *arguments]
        environment = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
        done = await anyio.run_process(command, cwd=self._checkout, env=environment, check=False)
        if done.returncode:
            raise RuntimeError(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace')}")
        return os.fsdecode(done.stdout)


def setup(scope: toolq.PluginScope, config: dict) -> None:
    if scope.role == "registry":
        checkout = tempfile.TemporaryDirectory(prefix="toolq-skills-", ignore_cleanup_errors=True)
        scope.on_close(checkout.cleanup)
        scope.skills(GitSkills(Path(checkout.name), config), agent=config.get("agent"))
