"""Published skills: which of them an agent sees, and how they are described to a model."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol

import msgspec

from toolq_core.errors import UnknownSkill
from toolq_core.names import suggest
from toolq_core.ranking import NAME_WEIGHT, Document, Index, Similarities
from toolq_core.skills import Skill
from toolq_core.tools import Tool

PROJECT_RANK, RUNTIME_RANK, FOLDER_RANK, REMOTE_RANK, USER_RANK = 100, 250, 300, 350, 400
SKILL_TOOL = "skill"

_LONGEST_TOOL_LISTING = 16_000


class SkillRef(msgspec.Struct, frozen=True):
    """One entry in a `SkillProvider`'s list. It stands for a skill without holding its content.

    The name and the description that get published are those of the `Skill` that the provider's `get` returns.

    Attributes:
        name: Identifies the entry from one list to the next, and in reports of problems.
        description: What the skill is for.
        locator: What the registry passes to `get`. It can be any hashable value that changes when the skill's
            content does, such as a path and a commit hash.
        rank: Among skills with one name in one layer, the lowest rank wins.
        model_invocable: False hides the skill from models, whatever the skill itself says.
        user_invocable: False hides the skill from the gateway's prompts, whatever the skill itself says.
    """

    name: str
    description: str
    locator: Any
    rank: int = RUNTIME_RANK
    model_invocable: bool = True
    user_invocable: bool = True


class SkillProvider(Protocol):
    """A source of skills, which a plugin registers with `PluginScope.skills`. It runs in the registry.

    A provider whose skills change also needs `async watch(changed)`. That method runs until it is cancelled, and
    calls `changed()` whenever the list may have changed. `list` and `get` each have 120 seconds.

    Example:
        class Handbook:
            async def list(self):
                return [toolq.SkillRef("style", "Our house style.", locator="v1")]

            async def get(self, locator):
                return toolq.Skill("style", "Our house style.", "Write short sentences.")
    """

    async def list(self) -> Iterable[SkillRef]:
        """Returns a `SkillRef` for each skill that the provider has now.

        If it raises, the registry keeps the last good list, reports the problem, and tries again in 2 seconds.
        """

    async def get(self, locator: Any) -> Skill:
        """Loads one skill. The registry calls it for each `SkillRef` that is new or has changed.

        If it raises, the registry keeps the skill's last good version, reports the problem, and tries again.

        Args:
            locator: The `locator` of that `SkillRef`.
        """


class SkillInfo(msgspec.Struct, frozen=True, rename="camel"):
    """A published skill, without its content. `fleet.skills.get(name)` loads the content.

    Attributes:
        name: The skill's name.
        description: What it is for. A model chooses skills by this.
        digest: A SHA-256 that changes whenever its SKILL.md or a bundled file does.
        source: Where it came from: a folder, an index, a plugin or a push.
        rank: Among skills with one name in one layer, the lowest rank wins.
        scope: The agent whose layer it is in, or None for the global layer.
        model_invocable: Whether it is in a model's prompt and in the `skill` tool.
        user_invocable: Whether the gateway offers it as a prompt.
        warnings: What had to be repaired when its SKILL.md was read.
    """

    name: str
    description: str
    digest: str
    source: str
    rank: int
    scope: str | None = None
    model_invocable: bool = True
    user_invocable: bool = True
    warnings: tuple[str, ...] = ()


class SkillManifest(msgspec.Struct, frozen=True, rename="camel"):
    generation: int = 0
    parts: tuple[str, ...] = ()
    layers: dict[str, tuple[str, ...]] = {}  # for each agent: its own name, then the agents that it extends
    problems: dict[str, str] = {}  # by source, or by source and skill

    def layers_for(self, agent: str | None) -> tuple[str, ...]:
        return self.layers.get(agent or "") or (*filter(None, [agent]), *self.layers.get("default", ()))


class SkillSnapshot:
    """The skills that one agent sees at one moment, as `fleet.skills.snapshot()` returns them.

    Iterating gives each `SkillInfo` in order of name, and `in` takes a name. When several skills share a name, the
    nearest layer wins, and within a layer the lowest rank.

    Example:
        before = fleet.skills.snapshot()
        messages = [before.prompt]
        ...
        if update := fleet.skills.snapshot().update_since(before):
            messages.append(update)

    Args:
        published: All of the fleet's skills, in every layer.
        layers: The agents whose layers are visible, the nearest first. The global layer always follows them.
        problems: What went wrong with the skills' sources.

    Attributes:
        layers: The agents whose layers are visible, the nearest first.
        problems: Why skills are stale or missing, by source, or by source and skill.
        shadowed: The skills that lost to another with the same name, by that name.
    """

    def __init__(self, published: Iterable[SkillInfo], layers: Sequence[str], problems: dict[str, str]) -> None:
        self.problems = problems
        self.layers = tuple(layers)
        self.shadowed: dict[str, list[SkillInfo]] = {}
        self._skills: dict[str, SkillInfo] = {}
        distance = {scope: place for place, scope in enumerate([*layers, None])}
        visible = (info for info in published if info.scope in distance)
        for info in sorted(visible, key=lambda each: (each.name, distance[each.scope], each.rank, each.source)):
            if self._skills.setdefault(info.name, info) is not info:
                self.shadowed.setdefault(info.name, []).append(info)

    def __iter__(self) -> Iterator[SkillInfo]:
        return iter(self._skills.values())

    def __len__(self) -> int:
        return len(self._skills)

    def __contains__(self, name: object) -> bool:
        return name in self._skills

    @property
    def complete(self) -> bool:
        """Whether every source was read without a problem. If not, `problems` says what is stale or missing."""
        return not self.problems

    @cached_property
    def digest(self) -> str:
        """A SHA-256 that changes whenever one of these skills is added, removed or edited."""
        return hashlib.sha256(" ".join(info.digest for info in self).encode()).hexdigest()

    def find(self, name: str, *, for_model: bool = False) -> SkillInfo:
        """Looks a skill up.

        Args:
            name: The skill's name.
            for_model: Whether to treat the skills that a model may not use as missing.

        Raises:
            UnknownSkill: There is no such skill. The message suggests the nearest names.
        """
        info = self._skills.get(name)
        if info is None or (for_model and not info.model_invocable):
            known = (each.name for each in self if each.model_invocable or not for_model)
            raise UnknownSkill(f"No skill is named {name[:200]!r}.{suggest(name, known)}")
        return info

    def search(
        self, query: str, limit: int | None = 10, *, for_model: bool = False, similarities: Similarities | None = None
    ) -> list[SkillInfo]:
        """Finds skills by keywords in their names and descriptions, the best first.

        It never asks the fleet. `fleet.skills.search()` ranks in the same way, and adds the fleet's embedding model.

        Args:
            query: A few words, such as `"release notes"`.
            limit: The most skills to return, or None for all that match.
            for_model: Whether to leave out the skills that a model may not use.
            similarities: What the embedding model says of this query. toolq uses this internally.
        """
        among = bytes(info.model_invocable for info in self) if for_model else None
        return self._index.search(query, limit, among, similarities)

    @cached_property
    def _index(self) -> Index[SkillInfo]:
        return skill_index(self)

    @cached_property
    def prompt(self) -> str:
        """Text for a model's prompt, with a line for each skill that a model may use. Empty if there is none."""
        heading = f"Load a skill with the `{SKILL_TOOL}` tool when a task fits it:"
        return "\n".join([heading, *self._lines.values()]) if self._lines else ""

    def update_since(self, earlier: "SkillSnapshot") -> str | None:
        """Describes what has changed, for a model that was given an earlier snapshot's `prompt`.

        Args:
            earlier: The snapshot that the model last heard about.

        Returns:
            Text that names the new, changed and removed skills, or None if nothing that a model sees has changed.
        """
        known = {name: earlier._skills[name].digest for name in earlier._lines}
        changed = [line for name, line in self._lines.items() if known.get(name) != self._skills[name].digest]
        gone = [name for name in known if name not in self._lines]
        parts = ["These skills are new or have changed:", *changed] if changed else []
        return "\n".join(parts + ([f"These skills are gone: {', '.join(gone)}"] if gone else [])) or None

    @cached_property
    def tool(self) -> Tool | None:
        """The built-in `skill` tool, whose description lists these skills. None if a model may use none of them."""
        if not (listing := self.prompt.partition("\n")[2]):
            return None
        if len(listing) > _LONGEST_TOOL_LISTING:
            whole_lines = listing[:_LONGEST_TOOL_LISTING].rpartition("\n")[0]
            listing = f"{whole_lines}\nThere are more. A wrong name gets the nearest ones."
        definition = {
            "name": SKILL_TOOL,
            "description": f"Loads a skill's instructions, or with `path` one of its files. The skills:\n{listing}",
            "inputSchema": {
                "type": "object",
                "properties": {"name": {"type": "string"}, "path": {"type": "string", "description": "A bundled file"}},
                "required": ["name"],
            },
            "annotations": {"readOnlyHint": True},
        }
        return Tool(SKILL_TOOL, "toolq", "builtin", "read", "annotations", True, definition)

    @cached_property
    def _lines(self) -> dict[str, str]:
        return {
            info.name: f"- {info.name}: {' '.join(info.description.split())}" for info in self if info.model_invocable
        }


def skill_index(infos: Iterable[SkillInfo]) -> Index[SkillInfo]:
    return Index(map(_as_document, infos))


def _as_document(info: SkillInfo) -> Document[SkillInfo]:
    texts = [(info.name, NAME_WEIGHT), (info.description, 1), (info.scope or "", 1)]
    return Document(info, info.digest, [info.name], texts, is_counted=info.model_invocable)
