"""Checks the fleet itself: its storage, its registry, its servers and its pauses."""

import shlex
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from importlib.metadata import version

from toolq_broker.operate.refused_configs import describe_refusals
from toolq_broker.operate.status import UNREACHABLE, FleetStatus, ServerStatus
from toolq_cli.diagnosis.finding import Finding
from toolq_cli.output import clock
from toolq_core.fleet import NO_SANDBOX, SANDBOXED_PROCESS, ServerState
from toolq_core.names import first_few

_NAMES_SHOWN = 5


def check(fleet: FleetStatus, registrys_version: str | None) -> list[Finding]:
    findings = [*_damage(fleet), _registry(fleet), *_configs(fleet), *_servers(fleet), *_webhooks(fleet)]
    return [*findings, _versions(fleet, registrys_version), *_pauses_and_pins(fleet), *_history(fleet)]


def _damage(fleet: FleetStatus) -> Iterator[Finding]:
    remedy = "Find out what else writes to toolq's keys. A damaged call is listed by `toolq calls --state interrupted`."
    for each in fleet.damage[-_NAMES_SHOWN:]:
        yield Finding("warn", "damage", f"At {clock(each.time)}, in {each.subject}: {each.reason}", remedy)


def _registry(fleet: FleetStatus) -> Finding:
    if fleet.registry:
        return Finding("ok", "registry", f"One leads, at generation {fleet.generation}.")
    problem = "None is running, so no tools, skills or policy are published."
    return Finding("fail", "registry", problem, "Start `toolq registry CONFIG`.")


def _configs(fleet: FleetStatus) -> Iterator[Finding]:
    remedy = "Mend the file, which is then reloaded. `toolq check CONFIG` tries it first."
    for sentence in describe_refusals(fleet.refused_configs)[:_NAMES_SHOWN]:
        yield Finding("fail", "config", sentence, remedy)


def _servers(fleet: FleetStatus) -> list[Finding]:
    if not fleet.servers:
        return [Finding("fail", "servers", "There are none.", "Start `toolq worker CONFIG`, or check --namespace.")]
    problems = [problem for server in fleet.servers if (problem := _problem_with(server))]
    return problems or [Finding("ok", "servers", f"Ready: {_first_names([server.name for server in fleet.servers])}.")]


def _problem_with(server: ServerStatus) -> Finding | None:
    name = server.name
    if server.state == UNREACHABLE:
        problem = f"The shard that has {name}, {server.node}, doesn't answer for its slot, so its calls wait."
        remedy = "If it is down, bring it back or promote its replica. If the slot is half moved, run `--cluster fix`."
        return Finding("fail", "servers", problem, remedy)
    if not server.replicas:
        problem = f"No worker serves {name}. Calls that wait: {server.queued}."
        remedy = f"Start `toolq worker CONFIG --server {name}`, or take it out of the registry's config."
        return Finding("fail", "servers", problem, remedy)
    down = [replica for replica in server.replicas if not replica.state.is_ready]
    if failing := [replica for replica in down if replica.last_error and replica.state is not ServerState.DRAINING]:
        problem = f"{name} is down on {_first_names([each.worker for each in failing])}: {failing[0].last_error}"
        remedy = f"Read `toolq logs {name}`, mend the cause, and run `toolq restart {name}`."
        if SANDBOXED_PROCESS in problem:
            remedy += " If it misses a file or a host, list that under `sandbox.read`, `write` or `network`."
        if not failing[0].identity:  # it was never started, so it has no log, and nothing to restart
            remedy = "Mend its config, which the worker reloads. After a change of variables, start the worker again."
        if failing[0].state is ServerState.LOGIN_REQUIRED:
            problem, _, command = problem.rpartition(" Run ")
            remedy = f"Run {command}"
        subject = "sandbox" if NO_SANDBOX in problem else "servers"
        if subject == "sandbox":
            remedy = f"Mend that on its machine, try it with `toolq check CONFIG`, and run `toolq restart {name}`."
        return Finding("fail" if down == server.replicas else "warn", subject, problem, remedy)
    if down == server.replicas:
        return Finding("warn", "servers", f"{name} is {server.state}, so its calls wait.", "Check again in a moment.")
    if server.unavailable:
        return Finding("warn", "servers", f"{name} publishes no tools: {server.unavailable}.", "See `toolq status`.")
    return None


def _webhooks(fleet: FleetStatus) -> list[Finding]:
    return [Finding("warn", "webhooks", *problem) for each in fleet.webhooks if (problem := each.problem())]


def _versions(fleet: FleetStatus, of_registry: str | None) -> Finding:
    parts: dict[str, set[str]] = defaultdict(set)
    if fleet.registry:  # otherwise the manifest's version is that of a registry which has stopped
        parts[of_registry or "unknown"].add("the registry")
    for server in fleet.servers:
        for replica in server.replicas:
            if replica.version:  # a worker gives none for a server whose config it can't use
                parts[replica.version].add(replica.worker)
    fleet_is_mixed, own = len(parts) > 1, version("toolq")
    parts[own].add("this command")
    if len(parts) == 1:
        return Finding("ok", "versions", f"All run toolq {own}.")
    problem = f"toolq {'; '.join(f'{each}: {_first_names(names)}' for each, names in sorted(parts.items()))}."
    if fleet_is_mixed:
        return Finding("fail", "versions", problem, "Finish the upgrade: restart the older ones on the newest version.")
    return Finding("warn", "versions", problem, "Install the fleet's version here.")


def _pauses_and_pins(fleet: FleetStatus) -> Iterator[Finding]:
    """Warns of pauses and withheld tools. They are deliberate, but easy to forget."""
    for server in fleet.servers:
        if server.paused:
            problem = f"The server {server.name} is paused. Calls that wait: {server.queued}."
            yield Finding("warn", "pauses", problem, f"Run `toolq resume {server.name}`.")
        if server.withheld:
            problem = f"Tools of {server.name} differ from its pin, and are withheld: {_first_names(server.withheld)}."
            yield Finding("warn", "pins", problem, f"Review them with `toolq accept {server.name}`.")
    for agent in fleet.paused_agents:
        remedy = f"Run `toolq resume --agent {shlex.quote(agent)}`."
        yield Finding("warn", "pauses", f"The agent {agent} is paused.", remedy)


def _history(fleet: FleetStatus) -> Iterator[Finding]:
    if not (history := fleet.history):
        return
    if problem := history.problem():
        yield Finding("fail" if history.error else "warn", "history", *problem)
    else:
        size = f"about {history.bytes / 2**20:,.0f} of {history.max_bytes / 2**20:,.0f} MiB"
        yield Finding("ok", "history", f"It is up to date, at {history.url}, and takes {size}.")
    if time.time() - history.last_gap / 1000 < 86_400:
        missed = f"It missed entries of the audit trail at {clock(history.last_gap / 1000)}."
        remedy = "See `toolq audit --type gap`. A larger retention.auditEntries bridges a longer outage."
        yield Finding("warn", "history", missed, remedy)


def _first_names(names: Collection[str]) -> str:
    return first_few(sorted(names), _NAMES_SHOWN)
