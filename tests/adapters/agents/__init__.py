"""An agent on each real framework, with a scripted model and a store on disk.

Each module has `converse`, which runs one turn. A framework takes seconds to import, so tests get them from `load`.
"""

import importlib
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

FRAMEWORKS = ["langchain", "pydantic_ai", "openai_agents", "adk"]


def load(framework):
    return importlib.import_module(f"{__name__}.on_{framework}")


class Seen(NamedTuple):
    """A tool's answer, as the model got it."""

    text: str
    images: list[tuple[str, bytes]]
    is_error: bool | None  # None if the framework has no such mark


@dataclass
class Turn:
    """What the model replies in one turn, how the agent is set up, and what the model was shown.

    Attributes:
        replies: Each is a list of calls, as (tool, arguments). After the last, the model says that it is done.
        conversation: With None, the run has no id and saves nothing.
        unless_seen: Text of a result that makes the model's first reply needless, for a resumed turn.
        user: The person that the run is for, which the adapter gets from the framework's own context.
        variant: One of the ways to set up or resume this framework that its module knows.
    """

    folder: Path
    conversation: str | None
    replies: list
    prompt: str | None = "Pay."
    unless_seen: str | None = None
    is_trimmed: bool = False
    reuses_ids: bool = False
    user: str | None = None
    variant: str | None = None
    seen: list[Seen] = field(default_factory=list)
    schemas: dict[str, Any] = field(default_factory=dict)
    structured: list = field(default_factory=list)

    def ask(self, seen, schemas):
        """Returns the next reply's calls as (id, tool, arguments). An id is new each time, unless `reuses_ids`."""
        self.seen += seen
        self.schemas = schemas
        if self.unless_seen and any(self.unless_seen in each.text for each in seen):
            self.replies = self.replies[1:]
        self.unless_seen = None
        calls, self.replies = (self.replies or [[]])[0], self.replies[1:]
        return [
            (f"call_{number if self.reuses_ids else secrets.token_hex(8)}", tool, arguments)
            for number, (tool, arguments) in enumerate(calls)
        ]

    @property
    def texts(self):
        return [each.text for each in self.seen]
