"""The fleet's condition, as any machine can read it from Redis."""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress

import msgspec

from toolq_broker.catalog.manifests import has_registry, read_manifest
from toolq_broker.catalog.reports import read_reports
from toolq_broker.delivery.lease import inbox_of
from toolq_broker.notices.progress import WebhookProgress, read_progress
from toolq_broker.operate import logs
from toolq_broker.operate.history import HistoryStatus, read_history_status
from toolq_broker.operate.refused_configs import RefusedConfig, read_refused_configs
from toolq_broker.operate.replication import Replication, read_replication
from toolq_broker.partitions import logs as partition_logs
from toolq_broker.partitions import placement
from toolq_broker.redis.keys import QUEUE_PREFIX
from toolq_broker.redis.link import Link
from toolq_broker.storage.usage import Damage, Usage, read_damage, read_usage
from toolq_core.errors import BrokerUnavailable, ServerUnavailable
from toolq_core.fleet import Manifest, Replica, ServerState
from toolq_core.names import suggest

UNREACHABLE = "unreachable"
NO_WORKER = "no_worker"

_CELERY_SECONDS = 0.5
_STDERR_LINES = 10
_MALFORMED_SHOWN = 5


class ServerStatus(msgspec.Struct, rename="camel"):
    name: str
    state: str  # that of its best replica
    queue: str
    queued: int
    oldest_wait_ms: int
    paused: bool
    withheld: tuple[str, ...]
    tools: int
    unavailable: str | None
    attempt: int
    next_retry: float | None
    last_error: str | None
    stderr: list[str]
    warnings: list[str]
    replicas: list[Replica]
    partition: int | None = None  # on a Cluster, with the master that has it
    node: str | None = None

    @property
    def is_up(self) -> bool:
        """Whether a worker can run its calls."""
        return self.state != UNREACHABLE and any(replica.state.is_ready for replica in self.replicas)


class WorkerStatus(msgspec.Struct, rename="camel"):
    name: str
    servers: list[str]
    running: int


class FleetStatus(msgspec.Struct, rename="camel"):
    generation: int
    registry: bool
    servers: list[ServerStatus]
    workers: list[WorkerStatus]
    held: int
    waiting: int  # scripts, for their steps
    paused_agents: list[str]
    malformed: int
    last_malformed: list[dict[str, str]]
    storage: Usage
    damage: list[Damage]
    replication: list[Replication]
    refused_configs: list[RefusedConfig]
    history: HistoryStatus | None
    webhooks: list[WebhookProgress]
    rule_warnings: tuple[str, ...]

    def warnings(self) -> list[str]:
        """What is wrong with the storage, Redis's replicas, the history, a webhook or a rule."""
        problems = [*self.storage.shortages(), *(master.problem() for master in self.replication)]
        problems += [self.history.problem() if self.history else None, *(each.problem() for each in self.webhooks)]
        return [" ".join(problem) for problem in problems if problem] + list(self.rule_warnings)


async def read_status(link: Link) -> FleetStatus:
    keys = link.keys
    _, reports = await read_reports(link)
    manifest = await read_manifest(link)
    by_server: dict[str, list[Replica]] = defaultdict(list)
    by_lease: dict[str, list[Replica]] = defaultdict(list)
    for replica in sorted(reports, key=lambda each: (each.state.rank, each.worker, each.server)):
        if replica.state is not ServerState.REMOVED:
            by_server[replica.server].append(replica)
            by_lease[replica.lease].append(replica)
    names = _server_names(manifest, reports)
    links, workers = await placement.probe(link), []
    running = sum(await asyncio.gather(*map(_count_taken, links)), Counter[str]())
    if link.tag:
        await link.nodes.refresh()
    for lease, own in by_lease.items():
        workers.append(WorkerStatus(own[0].worker, sorted(each.server for each in own), running[inbox_of(lease)]))
    return FleetStatus(
        manifest.generation,
        registry=await has_registry(link),
        servers=await asyncio.gather(*(_server_status(link, name, by_server[name], manifest) for name in names)),
        workers=workers,
        held=sum([await each.command("ZCARD", keys.held) for each in links]),
        waiting=sum([int(await each.command("HGET", keys.open_counts, "waiting") or 0) for each in links]),
        paused_agents=await read_paused_agents(link),
        malformed=sum([await each.command("XLEN", keys.malformed) for each in links]),
        last_malformed=[
            {"server": entry.fields.get("server", ""), "reason": entry.fields["reason"]}
            for entry in await partition_logs.latest(links, keys.malformed, _MALFORMED_SHOWN)
        ],
        storage=await read_usage(link, links),
        damage=await read_damage(link, links),
        replication=await read_replication(links),
        refused_configs=await read_refused_configs(link),
        history=await read_history_status(link, links),
        webhooks=sorted((await read_progress(link)).values(), key=lambda each: each.receiver),
        rule_warnings=manifest.rule_warnings,
    )


async def read_paused_agents(link: Link) -> list[str]:
    paused = map(bytes.decode, await link.command("ZRANGE", link.keys.pauses, "+inf", "+inf", "BYSCORE"))
    return [subject.removeprefix("agent ") for subject in paused if subject.startswith("agent ")]


async def require_server(link: Link, name: str) -> None:
    manifest, (_, reports) = await read_manifest(link), await read_reports(link)
    if name not in (names := _server_names(manifest, reports)):
        raise ServerUnavailable(f"The fleet has no server named {name!r}.{suggest(name, names)} See `toolq status`.")


def _server_names(manifest: Manifest, reports: list[Replica]) -> list[str]:
    hosted = (replica.server for replica in reports if replica.state is not ServerState.REMOVED)
    return sorted({*hosted, *manifest.listed, *manifest.unavailable})


async def _count_taken(link: Link) -> Counter[str]:
    leases = [lease.decode() for lease in await link.command("ZRANGE", link.keys.leases, "(0", "+inf", "BYSCORE")]
    counts = await asyncio.gather(*(link.command("SCARD", link.keys.taken + each) for each in leases))
    taken = Counter[str]()
    for lease, count in zip(leases, counts, strict=True):
        taken[inbox_of(lease)] += count
    return taken


async def _count_messages(celery: Link, server: str) -> int:
    """While Celery's own Redis is down, its messages are left out."""
    with suppress(BrokerUnavailable, TimeoutError):
        async with asyncio.timeout(_CELERY_SECONDS):
            return int(
                sum(await asyncio.gather(*(celery.command("LLEN", each) for each in celery.keys.inlets(server))))
            )
    return 0


async def _server_status(link: Link, name: str, replicas: list[Replica], manifest: Manifest) -> ServerStatus:
    own = placement.last_known(link, name)
    is_up = placement.is_up(own)
    queued, oldest_wait_ms, is_paused = await (own if is_up else link).run("operate/read_backlog", server=name)
    if link.celery and link.celery is not own:
        queued += await _count_messages(link.celery, name)
    node = own.nodes.master_of(own.tag) if own.partition is not None else None
    stderr = await logs.latest(link, name, _STDERR_LINES)
    warnings = list(dict.fromkeys(problem for replica in replicas for problem in replica.problems))
    if len({replica.identity for replica in replicas} - {None}) > 1:
        warnings.append("its replicas have different commands or URLs")
    if len({replica.digest for replica in replicas} - {None}) > 1:
        warnings.append("its replicas list different tools; the newest list is published")
    if not is_up:
        warnings.append("the shard that has its partition doesn't answer, so its calls wait, and aren't counted")
    best = replicas[0] if replicas else Replica(name, "", ServerState.DISABLED)
    return ServerStatus(
        name,
        UNREACHABLE if not is_up else best.state if replicas else NO_WORKER,
        QUEUE_PREFIX + name,
        queued,
        oldest_wait_ms,
        bool(is_paused),
        manifest.listed[name].withheld if name in manifest.listed else (),
        best.tools,
        manifest.unavailable.get(name),
        best.attempt,
        best.next_retry,
        best.last_error,
        [entry.fields.get("line", "") for entry in stderr],
        warnings,
        replicas,
        own.partition,
        node and f"{node[0]}:{node[1]}",
    )
