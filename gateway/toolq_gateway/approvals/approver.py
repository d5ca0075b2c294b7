"""Who may decide on which held calls at the gateway."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from toolq_broker.calls.record import Record
from toolq_core.errors import Denied
from toolq_core.names import VIA_FLOWER
from toolq_core.policy import AgentPolicy, Policy
from toolq_core.tools import Tool


class Approver(NamedTuple):
    """Its names come from a token or a sign-in, and never from what a request says of itself."""

    agents: Mapping[str, AgentPolicy]  # those whose `approves` it has
    user: str | None

    @classmethod
    def with_token(cls, policy: Policy, agent: str | None, user: str | None) -> Self:
        if agent is None:
            raise Denied("A caller with no token can't approve or deny calls.")
        if not (own := policy.of(agent)).approves:
            raise Denied(f"The agent {agent!r} has no `approves`. An approver or an operator decides on calls.")
        if not own.has_approver(user):
            named = f"the user {user!r}" if user else "no user"
            raise Denied(f"Only the `approvers` of the agent {agent!r} decide on calls, and this token names {named}.")
        return cls({agent: own}, user)

    @classmethod
    def signed_in(cls, policy: Policy, user: str) -> Self:
        """Anyone at all may have an account at the issuer, so only the agents that list their `approvers` count."""
        agents = {name: own for name, own in (policy.agents or {}).items() if own.approvers and own.has_approver(user)}
        if not agents:
            raise Denied(f"{user} isn't among any agent's `approvers`.")
        return cls(agents, user)

    def name_for(self, tool: Tool) -> str | None:
        """The name under which it decides on this tool's calls, or None if it may not."""
        for agent, own in self.agents.items():
            if own.may_approve(tool):
                return f"{self.user} (agent {agent})" if self.user else f"agent {agent}"
        return None

    def may_have_made(self, call: Record) -> bool:
        """Whether the call could be its own. Where the names can't tell two people apart, they count as one."""
        if call.agent in self.agents and None in (call.user, self.user):
            return True
        if self.user is None and call.user and any(own.may_act_for(call.user) for own in self.agents.values()):
            return True
        # One person may be a user of one agent, and have a token of their own that names them as an agent.
        retrier = (call.retried_by or "").removesuffix(VIA_FLOWER)
        makers = {name.casefold() for name in (call.agent, call.user, retrier) if name}
        return any(name.casefold() in makers for name in ([self.user] if self.user else self.agents))
