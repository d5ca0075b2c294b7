"""A skill, and a forgiving parser for its SKILL.md."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from toolq_core.errors import InvalidArguments, TooLarge
from toolq_core.limits import Limits
from toolq_core.names import first_few

MANIFEST = "SKILL.md"

_LONGEST_NAME, _LONGEST_DESCRIPTION, _LONGEST_PATH = 64, 1024, 512
_LONGEST_FRONT_MATTER = 32_768
_DEEPEST_FRONT_MATTER = 32
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)
_ENTRY = re.compile(r"^([\w-]+):(.*(?:\n[ \t].*)*)", re.MULTILINE)
_BLOCK_MARK = re.compile(r"^[|>][+-]? ")


@dataclass(frozen=True)
class Skill:
    """Instructions that a model can load when a task calls for them, with any files that go with them.

    Make one directly, or read one with `read_skill`. Its fields are checked when it is published.

    Example:
        fleet.skills.publish(toolq.Skill("timestamps", "Write a timestamp.", "Give the datetime in UTC."))

    Attributes:
        name: Up to 64 lowercase letters, digits and hyphens.
        description: What it is for, in up to 1,024 characters. A model chooses skills by this.
        body: The instructions: the Markdown that follows the front matter in SKILL.md.
        files: The bundled files, by relative path. `fleet.skills.get` loads them only with `files=True`.
        model_invocable: Whether it is in a model's prompt and in the `skill` tool.
        user_invocable: Whether the gateway offers it as a prompt.
        front_matter: All keys of the front matter as they were read, with every scalar as text.
        warnings: What `parse` had to repair.
    """

    name: str
    description: str
    body: str
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    model_invocable: bool = True
    user_invocable: bool = True
    front_matter: Mapping[str, Any] = field(default_factory=dict, repr=False)
    warnings: tuple[str, ...] = ()

    @classmethod
    def parse(cls, document: bytes, folder_name: str, files: Mapping[str, bytes] | None = None) -> Self:
        """Makes a skill from a SKILL.md, repairing what it can and noting each repair in `warnings`.

        It repairs a missing or invalid name, a missing or overlong description, and front matter that isn't YAML.

        Args:
            document: The bytes of the SKILL.md.
            folder_name: The name of the skill's folder, which names the skill if the front matter doesn't.
            files: The bundled files, by relative path.

        Raises:
            InvalidArguments: The document isn't UTF-8.
        """
        try:
            text = re.sub(r"\r\n?", "\n", document.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise InvalidArguments(f"The {MANIFEST} of {folder_name!r} isn't UTF-8 text. Save it as UTF-8.") from None
        warnings: list[str] = []
        head = _FRONT_MATTER.match(text[:_LONGEST_FRONT_MATTER])
        fields = _read_front_matter(head[1], warnings) if head else {}
        body = text[head.end() if head else 0 :].lstrip("\n")
        given = _text(fields.get("name"))
        if not (name := _slug(given) or _slug(folder_name)):
            name = f"skill-{hashlib.sha256(ascii(given or folder_name).encode()).hexdigest()[:8]}"
        if name != given:
            warnings.append(f"its name is {'invalid' if given else 'missing'}, so it is called {name}")
        if not (description := _text(fields.get("description"))):
            description = _first_paragraph(body) or name
            warnings.append("it has no description, so its first paragraph is used")
        if len(description) > _LONGEST_DESCRIPTION:
            warnings.append(f"its description is cut at {_LONGEST_DESCRIPTION} characters")
        return cls(
            name,
            description[:_LONGEST_DESCRIPTION],
            body,
            files or {},
            model_invocable=_text(fields.get("disable-model-invocation")).lower() not in ("true", "yes"),
            user_invocable=_text(fields.get("user-invocable")).lower() not in ("false", "no"),
            front_matter=fields,
            warnings=tuple(warnings),
        )

    @property
    def valid_front_matter(self) -> dict[str, Any]:
        """The front matter as it is published: `front_matter`, with this skill's name, description and flags."""
        flags = {"disable-model-invocation": not self.model_invocable, "user-invocable": self.user_invocable}
        defaults = {"disable-model-invocation": False, "user-invocable": True}
        stated = {flag: value for flag, value in flags.items() if flag in self.front_matter or value != defaults[flag]}
        required = {"name": self.name, "description": self.description}
        return {**required, **self.front_matter, **stated, **required}  # listed first, and never overridden

    def to_files(self, limits: Limits) -> dict[str, bytes]:
        """Checks that the skill can be published, and renders it as files.

        Args:
            limits: The most files and bytes to accept.

        Returns:
            The bundled files and a valid SKILL.md, by relative path.

        Raises:
            InvalidArguments: The name, the description or a file's path is invalid.
            TooLarge: The skill is over the limits.
        """
        import yaml

        if _slug(self.name) != self.name or not self.name:
            raise InvalidArguments(
                f"A skill's name has up to 64 small letters, digits and hyphens; {self.name[:80]!r} doesn't."
            )
        if not 0 < len(self.description) <= _LONGEST_DESCRIPTION:
            raise InvalidArguments(
                f"The skill {self.name} needs a description of up to {_LONGEST_DESCRIPTION} characters."
            )
        for path in self.files:
            check_path(self.name, path)
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        head = yaml.dump(self.valid_front_matter, Dumper=dumper, allow_unicode=True, sort_keys=False, width=2**20)
        files = {**self.files, MANIFEST: f"---\n{head}---\n\n{self.body}".encode()}
        check_size(self.name, len(files), sum(map(len, files.values())), limits)
        return files


def shared_names(places: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Given each skill's name and where it is, returns the names that several have, each with their places."""
    by_name: dict[str, list[str]] = {}
    for name, place in places:
        by_name.setdefault(name, []).append(place)
    return {name: found for name, found in by_name.items() if len(found) > 1}


def refuse_shared_names(places: Iterable[tuple[str, str]]) -> None:
    for name, found in shared_names(places).items():
        listed = first_few(found, 5)
        raise InvalidArguments(f"{len(found)} of these skills are named {name}: {listed}. Rename all but one.")


def check_path(skill: str, path: str) -> None:
    if len(path) > _LONGEST_PATH or not path.isprintable() or "\\" in path or {"", ".", ".."} & set(path.split("/")):
        raise InvalidArguments(f"The path {path[:200]!r} isn't a plain one inside the skill {skill}.")


def check_size(skill: str, files: int, size: int, limits: Limits) -> None:
    if files > limits.skill_files:
        raise TooLarge(f"The skill {skill} has over {limits.skill_files:,} files. See limits.skillFiles.")
    if size > limits.skill_bytes:
        raise TooLarge(f"The skill {skill} takes over {limits.skill_bytes:,} bytes. See limits.skillBytes.")


def _read_front_matter(text: str, warnings: list[str]) -> dict[str, Any]:
    """Parses YAML with every scalar left as text, so that a value such as a date can still be stored as JSON."""
    import yaml

    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    with suppress(yaml.YAMLError):
        if _is_plain(yaml.parse(text, loader)) and isinstance(fields := yaml.load(text, loader) or {}, dict):
            return fields
    warnings.append("its front matter isn't plain YAML, so it is read line by line")
    return {key: _BLOCK_MARK.sub("", " ".join(value.split())).strip("\"'") for key, value in _ENTRY.findall(text)}


def _is_plain(events: Iterable[object]) -> bool:
    """Whether the YAML is safe to load. Aliases can expand without bound, and deep nesting overflows the stack."""
    import yaml

    depth = 0
    for event in events:
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _DEEPEST_FRONT_MATTER or isinstance(event, yaml.AliasEvent):
            return False
    return True


def _text(value: object) -> str:
    return value.strip() if isinstance(value, str) else ""


def _slug(name: str) -> str:
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    return "-".join(re.findall(r"[a-z0-9]+", plain))[:_LONGEST_NAME].rstrip("-")


def _first_paragraph(body: str) -> str:
    """Returns the first paragraph that isn't a heading, or the first heading if there is nothing else."""
    start = body[:_LONGEST_FRONT_MATTER]
    prose = re.sub(r"^#+ .*$", "", start, flags=re.MULTILINE).strip() or start.strip().lstrip("# ")
    return " ".join(re.split(r"\n\s*\n", prose)[0].split())
