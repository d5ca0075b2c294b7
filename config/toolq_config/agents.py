"""Turns the `agents` block into the policy that the registry publishes."""

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic.alias_generators import to_camel

from toolq_config import dialects
from toolq_config.fleet_settings import AgentSettings, FleetSettings, PerUserSettings
from toolq_config.values import parse_rate
from toolq_core.names import RUN_SCRIPT, SCRIPTS_SERVER
from toolq_core.policy import AgentPolicy, Disclosure, Policy, Rule, UserLimits, could_match
from toolq_core.tools import Tool

_TOOL_PATTERNS = {"allow": "allow", "deny": "deny", "requireApproval": "require_approval", "approves": "approves"}
_PATTERNS = _TOOL_PATTERNS | {"actsFor": "acts_for", "approvers": "approvers"}
_RUN_TOOL = Tool(RUN_SCRIPT, SCRIPTS_SERVER, "python", "execute", "config", True, {"name": "run"})
_OUR_KEYS = set(map(to_camel, AgentSettings.model_fields))


def are_ours(block: object) -> bool:
    """Whether an `agents` block is meant for toolq. Other MCP clients' configs use that key too."""
    if not isinstance(block, dict):
        return block is None
    return not block or any(isinstance(each, dict) and _OUR_KEYS & each.keys() for each in block.values())


def checked(block: dict[str, Any], path: Path) -> dict[str, Any]:
    """Returns a copy of the `agents` block, and raises if it repeats a key.

    The second value would silently replace the first, which may be a `deny`.
    """
    _refuse_repeated_keys(block, path)
    # Copy each agent's mapping, because a YAML alias can make two agents share one.
    return {name: dict(each or {}) if isinstance(each, dict | None) else each for name, each in block.items()}


def _refuse_repeated_keys(value: object, path: Path) -> None:
    if isinstance(value, dict):
        for key, inner in value.items():
            dialects.refuse_repeated(value, key, path)
            _refuse_repeated_keys(inner, path)
    elif isinstance(value, list):
        for inner in value:
            _refuse_repeated_keys(inner, path)


def add_earlier_patterns(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Puts each agent's patterns and rules from earlier files in front of those in `later`, and returns `later`.

    Merging files replaces lists, and without this a later file would drop an earlier `deny`.
    """
    for name, before in earlier.get("agents", {}).items():
        match later:
            case {"agents": dict(block)} if isinstance(after := block.get(name), dict):
                for key in (*_PATTERNS, "rules"):
                    if key in before and isinstance(after.get(key), list):
                        after[key] = before[key] + after[key]
    return later


def lineages(agents: Mapping[str, AgentSettings]) -> dict[str, tuple[str, ...]]:
    """Maps each agent to its chain of `extends`: itself, its parent, and so on."""
    found = {}
    for agent in agents:
        names = [agent]
        while (parent := agents[names[-1]].extends) is not None:
            if parent not in agents or parent in names:
                raise ValueError(f"agents.{names[-1]}.extends: {parent!r} is unknown, or extends it in turn")
            names.append(parent)
        found[agent] = tuple(names)
    return found


def policy_of(fleet: FleetSettings) -> Policy:
    agents = fleet.agents or {}
    own_rules = {
        agent: [rule.as_rule(f"agents.{agent}.rules.{index}") for index, rule in enumerate(settings.rules)]
        for agent, settings in agents.items()
    }
    resolved = {
        agent: _resolve([agents[name] for name in names], tuple(rule for name in names for rule in own_rules[name]))
        for agent, names in sorted(lineages(agents).items())
    }
    return Policy(
        None if fleet.agents is None else resolved,
        audit=Disclosure(fleet.audit.arguments, fleet.audit.results),
        flower=Disclosure(bool(fleet.flower.arguments), fleet.flower.results),
        flower_dialogs=fleet.flower.arguments is not False,
        flower_events_per_second=fleet.flower.events_per_second,
        min_replicas=fleet.min_replicas,
    )


def _resolve(nearest_first: list[AgentSettings], rules: tuple[Rule, ...]) -> AgentPolicy:
    fields = set(AgentPolicy.__struct_fields__) - {"rules"}
    stated = dict(ChainMap(*(layer.model_dump(include=fields, exclude_unset=True) for layer in nearest_first)))
    for name in _PATTERNS.values():
        stated[name] = tuple(dict.fromkeys(pattern for layer in nearest_first for pattern in getattr(layer, name)))
    if not any("approvers" in layer.model_fields_set for layer in nearest_first):
        stated["approvers"] = None  # an empty list means nobody
    if stated.get("risks") is not None:
        stated["risks"] = tuple(stated["risks"])
    if stated.get("rate"):
        stated["rate"] = parse_rate(stated["rate"])
    stated["per_user"] = _user_limits([layer.per_user for layer in nearest_first])
    return AgentPolicy(**stated, rules=rules)


def _user_limits(nearest_first: list[PerUserSettings]) -> UserLimits | None:
    stated = ChainMap(*(layer.model_dump(exclude_unset=True) for layer in nearest_first))
    rate, max_pending = stated.get("rate"), stated.get("max_pending")
    return UserLimits(parse_rate(rate) if rate else None, max_pending) if rate or max_pending else None


def doubts(fleet: FleetSettings, policy: Policy, servers: Collection[str]) -> Iterator[str]:
    """Yields a warning for each pattern that is unlikely to do what its author meant."""
    if fleet.agents == {}:
        yield "`agents` is empty, so every call is refused"
    for agent, settings in (fleet.agents or {}).items():
        lists = {key: getattr(settings, name) for key, name in _TOOL_PATTERNS.items()}
        lists |= {f"rules.{index}.tools": rule.tools for index, rule in enumerate(settings.rules)}
        for key, patterns in lists.items():
            for pattern in patterns:
                for warning in _pattern_warnings(pattern, servers, fleet):
                    yield f"agents.{agent}.{key}: `{pattern}` {warning}"
        if settings.approvers and not ((fleet.jwt and fleet.jwt.user_claim) or fleet.connect.sign_in):
            yield f"agents.{agent}.approvers: nobody can prove such a name without `jwt.userClaim` or `connect.signIn`"
    for agent, own in (policy.agents or {}).items():
        if own.discovery == "code" and fleet.scripts is None:
            yield f"agents.{agent}.discovery: `code` needs `scripts: {{}}` at the top of the config"
        elif own.discovery == "code" and not (verdict := own.decide(_RUN_TOOL)).is_allowed:
            yield f"agents.{agent}.discovery: `code` needs {RUN_SCRIPT}, which it may not use: {verdict.reason}"


def _pattern_warnings(pattern: str, servers: Collection[str], fleet: FleetSettings) -> Iterator[str]:
    is_literal = not {"*", "?", "["} & set(pattern)
    if "(" in pattern or not pattern.startswith(("mcp__", "*", "mcp*")) or (is_literal and pattern.count("__") < 2):
        yield "matches no tool; names look like mcp__SERVER__TOOL, and a whole server like mcp__SERVER__*"
    elif servers and not fleet.plugins and not any(could_match(pattern, server) for server in servers):
        yield "matches no server of this config"
    for server in servers if pattern.endswith("__*") and pattern != "mcp__*" else ():
        if f"mcp__{server}".startswith(pattern[:-1]):
            yield f"also matches the tools of server {server!r}"
