"""Public tool names: a pure function of the server's name and the tool's own."""

import difflib
import hashlib
import re
from collections.abc import Iterable

MAX_LENGTH = 64
_KEPT_BEFORE_HASH = 51
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")


def public_name(server: str, tool: str) -> str:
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
    """Whether a server whose tools aren't known might own `name`. It words errors, and never routes."""
    return name.startswith(public_prefix(server))


def suggest(wanted: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known names, or nothing."""
    wanted, known = wanted[:200], list(known)
    nearest = [name for name in known if name.endswith(f"__{wanted}")][:3]
    nearest = nearest or difflib.get_close_matches(wanted, known, n=3)
    return f" Did you mean {', '.join(nearest)}?" if nearest else ""


def _replace_unsafe(name: str) -> str:
    # One underscore per UTF-16 code unit, so that a JavaScript program arrives at the same name.
    return _UNSAFE.sub(lambda found: "__" if ord(found[0]) > 0xFFFF else "_", name)
