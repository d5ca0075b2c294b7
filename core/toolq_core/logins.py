"""The words for a missing login, which are the same in a call's error, a worker's report and the catalog."""

import shlex

_OPENING = "The server needs a login"


def login_command(server: str, user: str | None = None) -> str:
    return shlex.join(["toolq", "login", server, *(["--user", user] if user else [])])


def needs_login(server: str, user: str | None, why: str | None = None) -> str:
    """`why` is a whole sentence."""
    sentences = [f"{_OPENING} for {user}." if user else f"{_OPENING}.", why, f"Run `{login_command(server, user)}`."]
    return " ".join(filter(None, sentences))


def is_about_login(reason: str) -> bool:
    """Whether a catalog's reason for a server's absence came from `needs_login`."""
    return reason.startswith(_OPENING)
