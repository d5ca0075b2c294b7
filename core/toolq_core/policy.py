"""Who may use what. Lists, search, calls, resources and prompts all ask `Policy.decide`."""

import fnmatch
import re
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

import msgspec

from toolq_core.errors import Denied
from toolq_core.limits import Rate
from toolq_core.names import public_prefix
from toolq_core.risk import Risk
from toolq_core.schemas.reading import Schema
from toolq_core.tools import Tool

DEFAULT_AGENT = "default"
KNOWN_GUARDS = frozenset({"rules"})

Consequence = Literal["deny", "requireApproval"]


class Verdict(NamedTuple):
    is_allowed: bool
    reason: str
    needs_approval: bool = False


class Patterns:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        either = "|".join(f"(?P<p{index}>{fnmatch.translate(pattern)})" for index, pattern in enumerate(patterns))
        self._match = re.compile(either or "(?!)").match

    def matches(self, name: str) -> bool:
        return bool(self._match(name))

    def first_for(self, tool: Tool) -> str | None:
        """Returns the first pattern that matches the tool under either name, if the config has renamed it."""
        found = self.first_for_offered(tool)
        return found if found or not tool.reshaping else self.first_for_offered(tool.original)

    def first_for_offered(self, tool: Tool) -> str | None:
        """Returns the first pattern that matches the tool's public name, or else that name as it was spelled.

        Without the second check, a `deny` would miss a tool whose public name had to be hashed.
        """
        found = self._match(tool.name) or self._match(f"mcp__{tool.server}__{tool.short_name}")
        return self._patterns[int(str(found.lastgroup)[1:])] if found else None


class Rule(msgspec.Struct, frozen=True, dict=True, omit_defaults=True):
    """It applies to a call of one of its `tools` whose arguments match `when`, and don't match `unless`."""

    source: str  # its place in the config, such as agents.support.rules.0
    tools: tuple[str, ...]
    then: Consequence
    when: Schema | None = None
    unless: Schema | None = None
    reason: str | None = None

    @cached_property
    def conditions_json(self) -> bytes:
        """The same for rules that can share their compiled conditions, as those of agents that extend one do."""
        return msgspec.json.encode([self.when, self.unless])

    def __eq__(self, other: object) -> bool:
        """To Python, 1 equals true, and a change from one to the other wouldn't be published."""
        return isinstance(other, Rule) and self._json == other._json

    def __hash__(self) -> int:
        return hash(self._json)

    @cached_property
    def _json(self) -> bytes:
        return msgspec.json.encode(self, order="sorted")


class UserLimits(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """What each of an agent's users may do, within the agent's own limits."""

    rate: Rate | None = None
    max_pending: int | None = None


class AgentPolicy(msgspec.Struct, frozen=True, dict=True, rename="camel", omit_defaults=True):
    """One agent's settings, including those that it inherits. Its token is left out, since this goes to Redis."""

    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    risks: tuple[Risk, ...] | None = None
    require_approval: tuple[str, ...] = ()
    approval_timeout_ms: int = 3_600_000
    rate: Rate | None = None
    max_pending: int | None = None
    per_user: UserLimits | None = None
    weight: float = 1
    discovery: str = "list"
    short_names: bool = False
    max_output_bytes: int | None = None
    keys_from_call_ids: bool = False
    resumable_streams: bool = True
    default_session: str | None = None
    acts_for: tuple[str, ...] = ()
    approves: tuple[str, ...] = ()
    approvers: tuple[str, ...] | None = None  # None if the config doesn't say, and then each of its tokens approves
    rules: tuple[Rule, ...] = ()  # they judge calls, so `decide` and the lists know nothing of them

    def decide(self, tool: Tool) -> Verdict:
        allow, deny, require_approval = self._patterns
        if pattern := deny.first_for(tool):
            return Verdict(False, f"it matches `{pattern}` in `deny`")
        if not (granted := allow.first_for_offered(tool)):
            return Verdict(False, "it matches nothing in `allow`")
        # `read` is also the guess when nothing hints at a risk, and such a tool could do anything.
        is_guessed_read = (tool.risk, tool.risk_source) == ("read", "guess")
        if self.risks is not None and ("execute" if is_guessed_read else tool.risk) not in self.risks:
            risk = "`read` only by a guess, which counts as `execute`" if is_guessed_read else f"`{tool.risk}`"
            return Verdict(False, f"its risk is {risk}, and `risks` is [{', '.join(self.risks)}]")
        if pattern := require_approval.first_for(tool):
            return Verdict(True, f"it matches `{granted}` in `allow`, and `{pattern}` in `requireApproval`", True)
        return Verdict(True, f"it matches `{granted}` in `allow`")

    def rules_for(self, tool: Tool) -> list[Rule]:
        return [rule for rule, tools in self._rules if tools.first_for(tool)] if self.rules else []

    def may_reach(self, server: str) -> bool:
        """Whether the agent could be allowed anything on this server. If not, it isn't told that the server exists."""
        return _may_reach(self.allow, self.deny, server)

    def may_act_for(self, user: str) -> bool:
        return self._users.matches(user)

    def has_approver(self, user: str | None) -> bool:
        """Whether this agent's token may decide on held calls, if it names this user or none."""
        is_named = self.approvers is None or (user is not None and self._approvers.matches(user))
        return bool(self.approves) and is_named

    def may_approve(self, tool: Tool) -> bool:
        return self._approves.first_for(tool) is not None

    @property
    def permissions(self) -> Hashable:
        """A value that two agents have in common only if they are allowed the same tools."""
        return self.allow, self.deny, self.risks

    def permissions_on(self, server: str) -> Hashable:
        """Like `permissions`, but for the tools of one server."""
        allow, deny = (tuple(each for each in part if could_match(each, server)) for part in (self.allow, self.deny))
        return (allow, deny, self.risks) if allow else None

    @cached_property
    def _patterns(self) -> tuple[Patterns, Patterns, Patterns]:
        return Patterns(self.allow), Patterns(self.deny), Patterns(self.require_approval)

    @cached_property
    def _rules(self) -> list[tuple[Rule, Patterns]]:
        return [(rule, Patterns(rule.tools)) for rule in self.rules]

    @cached_property
    def _users(self) -> Patterns:
        return Patterns(self.acts_for)

    @cached_property
    def _approves(self) -> Patterns:
        return Patterns(self.approves)

    @cached_property
    def _approvers(self) -> Patterns:
        return Patterns(self.approvers or ())


def could_match(pattern: str, server: str) -> bool:
    """Whether the pattern could match a name on this server, judging by the text before its first wildcard."""
    head, (own, public) = _head(pattern), _prefixes(server)
    return head.startswith((own, public)) or own.startswith(head) or public.startswith(head)


@lru_cache(maxsize=4096)
def _head(pattern: str) -> str:
    return re.split(r"[*?\[]", pattern, maxsplit=1)[0]


@lru_cache(maxsize=1024)
def _may_reach(allow: tuple[str, ...], deny: tuple[str, ...], server: str) -> bool:
    prefix_denials = (pattern for pattern in deny if pattern.endswith("*"))
    if any(fnmatch.fnmatchcase(prefix, pattern) for pattern in prefix_denials for prefix in _prefixes(server)):
        return False
    return any(could_match(pattern, server) for pattern in allow)


@lru_cache(maxsize=4096)
def _prefixes(server: str) -> tuple[str, str]:
    return f"mcp__{server}__", public_prefix(server)


_ANYONE, _NOBODY = AgentPolicy(allow=("*",)), AgentPolicy()
_NO_BLOCK = Verdict(True, "the config has no `agents` block")


class Disclosure(msgspec.Struct, frozen=True):
    """Whether the operator has chosen to show calls' arguments and results."""

    arguments: bool = False
    results: bool = False


class Policy(msgspec.Struct, frozen=True, rename="camel"):
    """What the registry publishes and the workers enforce."""

    agents: dict[str, AgentPolicy] | None = None  # None if the config has no `agents`, which allows everything
    pins: dict[str, str] = {}  # each pinned server's accepted tool list, by digest
    stateful: tuple[str, ...] = ()  # the servers for which any worker has `sessions`
    audit: Disclosure = Disclosure()
    flower: Disclosure = Disclosure()
    flower_events_per_second: int = 1000
    min_replicas: int | None = None  # of Redis; None is all the healthy ones
    flower_dialogs: bool = True  # whether an operator sees the arguments of a call that they are about to decide on

    @property
    def guards(self) -> list[str]:
        """The features that it uses and that a worker of an earlier release would ignore, and so run calls without."""
        return ["rules"] if any(own.rules for own in (self.agents or {}).values()) else []

    def admits(self, agent: str | None) -> bool:
        return self.of(agent) is not _NOBODY

    def of(self, agent: str | None) -> AgentPolicy:
        if self.agents is None:
            return _ANYONE
        return self.agents.get(agent or "") or self.agents.get(DEFAULT_AGENT, _NOBODY)

    def decide(self, agent: str | None, tool: Tool) -> Verdict:
        if self.agents is None:
            return _NO_BLOCK
        own = self.of(agent)
        return Verdict(False, _why_unknown(agent)) if own is _NOBODY else own.decide(tool)

    def require_agent(self, agent: str | None) -> None:
        if not self.admits(agent):
            raise Denied(f"The call is refused: {_why_unknown(agent)}. Give the name of an agent that is.")

    def require(self, agent: str | None, tool: Tool) -> Verdict:
        if (verdict := self.decide(agent, tool)).is_allowed:
            return verdict
        self.require_agent(agent)
        who = f"The agent {agent!r}" if agent else "A caller with no name"
        raise Denied(f"{who} may not use {tool.name}: {verdict.reason}. See `toolq tools --explain`.")

    def require_method(self, agent: str | None, server: str, method: str, params: Mapping[str, Any]) -> Verdict:
        """Like `require`, for a request for a resource, a prompt or a list of them."""
        if subject := Tool.for_permission(server, method, params):
            return self.require(agent, subject)
        if not self.of(agent).may_reach(server):
            raise Denied(f"The agent may use nothing of server {server!r}.")
        return Verdict(True, "it may use some of the server")

    def unlisted_tool(self, agent: str | None, server: str, name: str) -> Tool:
        """A stand-in for a tool whose definition isn't known yet. Only its name can be refused, and not its risk."""
        definition = {"name": name.removeprefix(public_prefix(server))}
        return Tool(name, server, "", (self.of(agent).risks or ("execute",))[0], "config", False, definition)

    def changes_since(self, earlier: "Policy") -> dict[str, Any]:
        """Returns each changed setting with its old and new value, for the audit trail. Pins are audited apart."""
        before, after = earlier._settings(), self._settings()
        return {
            name: {"before": before.get(name), "after": after.get(name)}
            for name in sorted({*before, *after})
            if before.get(name) != after.get(name)
        }

    def _settings(self) -> dict[str, object]:
        agents = {f"agents.{name}": own for name, own in (self.agents or {}).items()}
        others = {"audit": self.audit, "flower": self.flower, "minReplicas": self.min_replicas}
        others |= {} if self.flower_dialogs else {"flower.arguments": False}
        return {"agents": self.agents is not None, **agents, **others}


def _why_unknown(agent: str | None) -> str:
    subject = f"the agent {agent!r}" if agent else "a caller with no name"
    return f"{subject} isn't in the config's `agents`, which has no `{DEFAULT_AGENT}`"


def pinned_part(definition: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a tool's definition that a pin covers: everything that a model reads or that decides its risk."""
    return {name: value for name, value in definition.items() if name != "_meta"}


def by_remote_name(tools: Mapping[str, Tool]) -> dict[str, Tool]:
    """A list's tools as their server defines them. A pin guards those, whatever the config makes of them."""
    return {tool.remote_name: tool.original for tool in tools.values()}


def is_withheld(tool: Tool, accepted: Mapping[str, Tool]) -> bool:
    """Whether the tool is new or has changed, compared with its server's pinned tools `by_remote_name`."""
    pinned = accepted.get(tool.remote_name)
    return not pinned or pinned_part(tool.original.definition) != pinned_part(pinned.definition)


def withheld_error(name: str, server: str) -> Denied:
    return Denied(f"{name} is new or has changed, and its server is pinned. An operator can `toolq accept {server}`.")
