"""Names: the public ones of tools, and those that callers and operators give."""

import difflib
import getpass
import hashlib
import os
import re
import socket
from collections.abc import Iterable, Sequence

from toolq_core.errors import InvalidArguments

SCRIPTS_SERVER = "scripts"
RUN_SCRIPT = "mcp__scripts__run"

LONGEST_NAME = 200
MAX_LENGTH = 64
SECRET_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
SECRET_NAME_RULE = "1 to 64 letters, digits, `_`, `.` and `-`"
VIA_FLOWER = " via Flower"  # follows the name of an operator who acts there
_KEPT_BEFORE_HASH = 51
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")


def public_name(server: str, tool: str) -> str:
    """The name that agents know a tool by. It depends only on the two names, so it is the same everywhere."""
    joined = f"mcp__{server}__{tool}"
    safe = _replace_unsafe(joined)
    if safe == joined and len(safe) <= MAX_LENGTH:
        return safe
    digest = hashlib.sha256(f"{server}\0{tool}".encode()).hexdigest()
    return f"{safe[:_KEPT_BEFORE_HASH]}_{digest[:12]}"


def public_prefix(server: str) -> str:
    """What the public names of a server's tools start with."""
    return _replace_unsafe(f"mcp__{server}__")[:_KEPT_BEFORE_HASH]


def could_belong_to(server: str, name: str) -> bool:
    """Whether a server whose tools aren't known might own `name`. Two servers might."""
    return name.startswith(public_prefix(server))


def suggest(wanted: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known names, or nothing."""
    wanted, known = wanted[:200], list(known)
    nearest = [name for name in known if name.endswith(f"__{wanted}")][:3]
    nearest = nearest or difflib.get_close_matches(wanted, known, n=3)
    return f" Did you mean {', '.join(nearest)}?" if nearest else ""


def first_few(names: Sequence[str], shown: int) -> str:
    """The first names of a list, and how many are left out."""
    more = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {more:,} more" if more > 0 else "")


def checked_name(what: str, name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= LONGEST_NAME or not name.isprintable():
        raise InvalidArguments(f"The {what} must be printable text of 1 to {LONGEST_NAME} characters.")
    return name


def caller_scope(agent: str | None, user: str | None) -> str:
    """What a digest starts with, so that it is one caller's alone. No checked name has a tab in it."""
    return (agent or "") if user is None else f"\t{checked_name('user', user)}\t{agent or ''}"


def operator_name(given: str | None = None) -> str:
    """The name for the audit trail, by default USER@HOST. Whoever has Redis's credentials is trusted to give it."""
    if given is not None:
        return checked_name("operator's name", given)
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = "unknown"
    return f"{user}@{socket.gethostname()}"


def agent_as_actor(agent: str | None) -> str:
    """The name under which the audit trail has what an agent did, where an operator's name would stand."""
    return f"agent {agent}" if agent else "a caller with no name"


def process_name() -> str:
    """Tells an operator which process this is."""
    return f"{os.getpid()}@{socket.gethostname()}"


def _replace_unsafe(name: str) -> str:
    # One underscore per UTF-16 code unit, so that a JavaScript program arrives at the same name.
    return _UNSAFE.sub(lambda found: "__" if ord(found[0]) > 0xFFFF else "_", name)


def folded(argument: str) -> str:
    """What the spellings of a name share. Some servers would read `ApiKey` or `apiKey` as their argument `api_key`."""
    return argument.casefold().replace("_", "").replace("-", "")
