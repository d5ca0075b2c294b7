"""Where the history is, and how much it keeps."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import parse_qsl, unquote, urlencode

from toolq_core.errors import UsageError

URL_VARIABLE = "TOOLQ_HISTORY_URL"
NO_HISTORY = "none"  # in place of a URL
KEEP_MS = 30 * 86_400_000
MAX_BYTES = 4 * 1024**3

_SQLITE = re.compile(r"sqlite(?:\+\w+)?:///([^?]+)")
_POSTGRESQL = re.compile(r"postgres(?:ql)?(?:\+\w+)?://(?:([^:/?@]*)(?::([^?@]*))?@)?([^?@]*)(?:\?([^@]*))?")
_PLACE = re.compile(r"(?:\[[0-9A-Fa-f:.]+\]|[\w.%-]*)(?::[0-9]{1,5})?(?:/.*)?")
# Any other parameter may be a secret.
_PUBLIC_PARAMETERS = {"host", "port", "user", "dbname", "options", "sslmode", "sslrootcert", "target_session_attrs"}


class HistoryUnavailable(Exception):
    """The history's database can't be reached or used. The message has no secret."""


class Overtaken(Exception):
    """Another registry has written to the history since this one last did."""


@dataclass(frozen=True)
class HistoryUrl:
    """As text, it is the URL without its secrets."""

    public: str
    whole: str = field(repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)
    file: Path | None = None  # of a SQLite database

    @classmethod
    def parse(cls, text: str, folder: Path | None = None) -> Self:
        """A relative path starts at `folder`. Whichever driver the URL names, toolq uses its own."""
        if (found := _SQLITE.fullmatch(text)) and found[1] != ":memory:":
            path = Path(unquote(found[1]))
            return cls.of_file(path.expanduser() if found[1].startswith("~/") else (folder or Path()) / path)
        if not (found := _POSTGRESQL.fullmatch(text)) or not _PLACE.fullmatch(found[3]):
            raise UsageError(
                "The history's URL must look like sqlite:///history.db or postgresql://USER:PASSWORD@HOST/DATABASE. "
                "In a password, write @ as %40 and ? as %3F."
            )
        user, password, place, query = found.groups("")
        parameters = parse_qsl(query)
        shown = urlencode([pair for pair in parameters if pair[0] in _PUBLIC_PARAMETERS], safe="/:")
        secrets = (password, unquote(password), *(value for name, value in parameters if "password" in name))
        public = f"postgresql://{user}{'@' * bool(user)}{place}{'?' * bool(shown)}{shown}"
        return cls(public, f"postgresql+psycopg://{text.partition('://')[2]}", secrets)

    @classmethod
    def of_file(cls, path: Path) -> Self:
        url = "sqlite:///" + str(path.absolute()).replace("%", "%25").replace("?", "%3F")
        return cls(url, url, file=path.absolute())

    def __str__(self) -> str:
        return self.public


class HistorySettings(NamedTuple):
    url: HistoryUrl
    keep_ms: int = KEEP_MS
    max_bytes: int = MAX_BYTES
