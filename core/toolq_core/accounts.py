"""A user's own accounts on servers, as an application and a model hear of them."""

import msgspec


class AccountInfo(msgspec.Struct, frozen=True, rename="camel"):
    """What a user has stored for a server that takes each user's own credentials.

    Attributes:
        server: The server's name.
        is_connected: Whether all that the server needs is stored. Only a call shows whether the server accepts it.
        lacks_login: Whether the user has yet to log in, or has lost their login.
        lacks_secrets: The names of the secrets that the user has yet to set.
    """

    server: str
    is_connected: bool
    lacks_login: bool
    lacks_secrets: tuple[str, ...]


def advice_to_models(url: str | None) -> str:
    """What a model can do about a call that lacks a credential of its user's."""
    if url:
        return f"Ask the user to connect their account at {url} and then make the call again."
    return "You can't connect an account. Ask the user to do so in their application, or through an operator."
