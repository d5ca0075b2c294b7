"""Whom a request comes from: an agent, and the user that it acts for."""

from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from toolq_broker.backend.requests import audit_refusal
from toolq_core.api import USER_HEADER
from toolq_core.errors import Denied, InvalidArguments
from toolq_core.names import checked_name
from toolq_core.policy import Policy
from toolq_gateway.fleet import Fleet

_USER_HEADER = USER_HEADER.encode()


class Identity(NamedTuple):
    agent: str | None
    user: str | None = None  # once the token or the request has named one, it can't change
    server: str | None = None  # set if it is served only this server, as at /mcp/SERVER
    is_local: bool = False  # it comes by stdio, or to a gateway that is open to its whole machine

    def is_trusted(self, policy: Policy) -> bool:
        """Whether it may be anyone. A token never may, even in a fleet whose lack of `agents` allows it every tool."""
        return self.is_local and policy.agents is None

    def may_act_for(self, user: str | None, policy: Policy) -> bool:
        if user is None or self.user is not None:
            return user == self.user
        return self.is_trusted(policy) or policy.of(self.agent).may_act_for(user)

    def owns(self, agent: str | None, user: str | None, policy: Policy) -> bool:
        """Whether it may see and change what this agent began for this user."""
        return agent == self.agent and self.may_act_for(user, policy)


async def with_user(fleet: Fleet, identity: Identity, named: object, subject: str) -> Identity:
    """Returns the identity with the user that a request names, if it names one.

    A refusal is audited under `subject`, which is the tool's name, or else what was asked for.
    """
    if named is None:
        return identity
    user = checked_name("user", named)
    if not identity.may_act_for(user, fleet.manifest.policy):
        await fleet.catalog.fresh(recheck=True)
        if not identity.may_act_for(user, fleet.manifest.policy):
            refusal = _refusal(identity, user)
            await audit_refusal(fleet.catalog, identity.agent, subject, None, refusal, identity.user or user)
            raise refusal
    return identity._replace(user=user)


async def with_header_user(
    fleet: Fleet, identity: Identity, headers: Iterable[tuple[bytes, bytes]], subject: str
) -> Identity:
    """As `with_user`, for the Toolq-User header. A proxy may add one to the caller's, and then both count."""
    for name, value in headers:
        if name == _USER_HEADER:
            try:
                named = unquote_to_bytes(value.strip()).decode()
            except UnicodeDecodeError:
                raise InvalidArguments("The Toolq-User header must be percent-encoded UTF-8.") from None
            identity = await with_user(fleet, identity, named, subject)
    return identity


def _refusal(identity: Identity, user: str) -> Denied:
    if identity.user is not None:
        return Denied(f"The request is for the user {identity.user!r}, and so can't name {user!r}.")
    who = f"The agent {identity.agent!r}" if identity.agent else "A caller with no name"
    return Denied(f"{who} may not act for the user {user!r}, who matches nothing in its `actsFor`.")
