"""Takes a request through a worker's checks, on the published catalog and policy. It stores and sends nothing."""

from collections.abc import Collection
from typing import Any

import msgspec

from toolq_broker.backend.live_catalog import LiveCatalog
from toolq_broker.backend.requests import as_submission, require_tool
from toolq_broker.catalog.reports import read_reports
from toolq_core.calls import CallRequest
from toolq_core.errors import BrokerUnavailable, ToolqError
from toolq_core.fleet import Manifest, ServerState, ValidationMode
from toolq_core.forecast import Forecast
from toolq_core.policy import Rule
from toolq_core.rules.judging import conditions_of, judge
from toolq_core.tools import Tool
from toolq_core.validation.argument_check import ArgumentCheck

_HOOKS = "No hook was run. A plugin's hooks may refuse the call, or change its arguments before the rules judge them."
_LIMITS = "Rates, quotas and pauses weren't checked."


async def dry_run(catalog: LiveCatalog, request: CallRequest, *, shows_fixed: bool) -> Forecast:
    request.options.check()
    await catalog.fresh(recheck=True)
    caveats = ["If the key has been used, the earlier call is the answer."] if request.options.key else []
    try:
        tool = require_tool(catalog, request.agent, str(request.name))
        given = msgspec.json.decode(as_submission(catalog, request, tool).arguments.json)
        if tool.name not in catalog.current.tools:
            return Forecast("unknown", f"No user has connected {tool.server!r} yet, so its tools aren't known.")
        _, replicas = await read_reports(catalog.link, tool.server)
        modes = {each.validation for each in replicas if each.state is not ServerState.REMOVED}
        caveats += _caveats_about(tool.server, catalog.manifest, modes)
        arguments = await _as_sent(tool, given, request, min(modes, default="lenient"))
        caveats += [_HOOKS, _LIMITS]
        forecast = await _judged(tool, arguments, request.agent, catalog.manifest)
    except BrokerUnavailable:
        raise
    except ToolqError as refusal:
        return Forecast("refused", refusal.message, refusal.code, caveats=caveats)
    if tool.reshaping and not shows_fixed:
        arguments = tool.reshaping.without_fixed(arguments)
    return msgspec.structs.replace(forecast, arguments=arguments, caveats=caveats)


def _caveats_about(server: str, manifest: Manifest, modes: Collection[ValidationMode]) -> list[str]:
    caveats = []
    if not modes:
        caveats.append(f"No worker serves {server!r}, so the call would wait. Its `validate` was taken to be lenient.")
    if len(modes) > 1:
        caveats.append(f"The workers of {server!r} differ in `validate`, which was taken to be {min(modes)}.")
    if server in manifest.user_needs:
        caveats.append("The user's credentials weren't checked.")
    return caveats


async def _as_sent(tool: Tool, given: dict[str, Any], request: CallRequest, mode: ValidationMode) -> dict[str, Any]:
    agent, user = request.agent, request.options.user
    arguments = tool.arguments_to_send(given, agent, user)
    if not tool.reshaping or not tool.reshaping.hidden:
        return await ArgumentCheck(tool, mode).fit(arguments)
    # A placeholder may not fit the server's schema, so the others are checked against the one that callers see.
    check = ArgumentCheck(msgspec.structs.replace(tool, reshaping=None), mode)
    return tool.arguments_to_send(await check.fit(tool.reshaping.without_fixed(arguments)), agent, user)


async def _judged(tool: Tool, arguments: dict[str, Any], agent: str | None, manifest: Manifest) -> Forecast:
    rules, hidden = manifest.policy.of(agent).rules_for(tool), tool.reshaping.hidden if tool.reshaping else ()
    blind = [rule for rule in rules if _looks_at(rule, hidden)]
    ruling = await judge((rule for rule in rules if rule not in blind), arguments)
    ruling.raise_if_denied(tool.name)
    verdict = manifest.policy.decide(agent, tool)
    held = ruling.held_reason or (verdict.needs_approval and f"The tool needs approval: {verdict.reason}.")
    if any(rule.then == "deny" or not held for rule in blind):
        return Forecast("unknown", "A rule looks at a fixed argument whose value only a worker knows.")
    return Forecast("held", held) if held else Forecast("run")


def _looks_at(rule: Rule, names: Collection[str]) -> bool:
    reach = conditions_of(rule).reach
    return any(name in reach.named or reach.unnamed for name in names)
