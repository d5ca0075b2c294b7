"""`AsyncSkills` without `await`, with the same docstrings."""

import builtins
from collections.abc import Iterable, Iterator
from pathlib import Path

from toolq._portal import Portal
from toolq._skills import AsyncSkills
from toolq_core.skill_catalog import SkillInfo, SkillSnapshot
from toolq_core.skills import Skill


class Skills:
    """The skills that a client's agent sees, as its `skills`. They come from the fleet, and need no files here.

    Every method raises `BrokerUnavailable` if Redis or the gateway can't be reached or used.
    """

    def __init__(self, skills: AsyncSkills, portal: Portal) -> None:
        self._skills = skills
        self._portal = portal

    def snapshot(self) -> SkillSnapshot:
        """Returns the agent's skills as they are now. If nothing has changed, the same object comes back."""
        return self._portal.run(self._skills.snapshot())

    def list(self) -> list[SkillInfo]:
        """Returns the name, the description and the source of each of the agent's skills, sorted by name."""
        return self._portal.run(self._skills.list())

    def search(self, query: str, limit: int | None = 10) -> builtins.list[SkillInfo]:
        """Finds the agent's skills that fit a query, the best first.

        It goes by words, and also by meaning if the fleet has an embedding model.

        Args:
            query: A few words, a sentence, or a skill's name.
            limit: The most skills to return, or None for all that match.
        """
        return self._portal.run(self._skills.search(query, limit))

    def watch(self) -> Iterator[SkillSnapshot]:
        """Yields the current snapshot, and then each one that differs from the last."""
        return self._portal.iterate(self._skills.watch())

    def get(self, name: str, *, files: bool = False) -> Skill:
        """Returns a skill with its body.

        Args:
            name: The skill's name.
            files: Whether to load its bundled files too. They are of the same version as the body.

        Raises:
            UnknownSkill: The agent sees no skill of that name.
        """
        return self._portal.run(self._skills.get(name, files=files))

    def read_file(self, name: str, path: str) -> bytes:
        """Returns the content of one of a skill's bundled files.

        Args:
            name: The skill's name.
            path: The file's path inside the skill's folder.

        Raises:
            UnknownSkill: The agent sees no skill of that name.
            InvalidArguments: The skill has no such file.
        """
        return self._portal.run(self._skills.read_file(name, path))

    def publish(
        self, skills: Skill | Iterable[Skill] | str | Path, *, scope: str | None = None
    ) -> builtins.list[SkillInfo]:
        """Pushes skills to the fleet, all or none. If a registry runs, this waits a moment for it to publish them.

        Args:
            skills: One skill or several, or the path of a folder that has one or a tree of them.
            scope: The agent whose layer gets them. By default every agent does.

        Returns:
            An entry for each skill, with any warnings about it.

        Raises:
            InvalidArguments: A skill is invalid or can't be read, or two have the same name.
            TooLarge: A skill is past the fleet's limits.
            Overloaded: The fleet has as many pushed skills as it can hold.
        """
        return self._portal.run(self._skills.publish(skills, scope=scope))

    def remove(self, name: str, *, scope: str | None = None) -> None:
        """Removes a pushed skill. One that comes from a folder or an index has to be removed there.

        Args:
            name: The skill's name.
            scope: The agent whose layer it was pushed to, if any.

        Raises:
            UnknownSkill: No such skill was pushed.
        """
        self._portal.run(self._skills.remove(name, scope=scope))
