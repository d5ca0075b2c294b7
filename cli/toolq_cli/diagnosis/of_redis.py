"""Checks Redis: its settings, its memory, and what it lets toolq do."""

from collections.abc import Iterator, Mapping

from toolq_broker.operate.replication import Replication
from toolq_broker.redis import checks, probes
from toolq_broker.redis.link import Link
from toolq_broker.storage.usage import Usage, megabytes
from toolq_cli.diagnosis.finding import Finding
from toolq_core.errors import BrokerUnavailable

Info = Mapping[str, str]

_NEARLY_FULL = 0.85
_ESSENTIAL: tuple[probes.Need, ...] = ("keys", "ping", "scripts")
# For each need: what Redis refuses, what follows from that, and what the ACL lacks.
_WITHOUT: dict[probes.Need, tuple[str, str, str]] = {
    "keys": ("toolq's keys", "no call can be made", "+@read +@write ~{prefix}*"),
    "ping": ("PING", "workers and the registry can't start", "+ping"),
    "info": ("INFO", "toolq can't check its version, its eviction policy or its replicas", "+info"),
    "scripts": ("toolq's scripts", "no call can be made", "+eval +evalsha +time ~{prefix}*"),
    "channels": ("toolq's channels", "toolq polls, and progress and commands don't arrive", "+@pubsub &{prefix}*"),
    "tracking": ("client tracking", "workers look for calls only every 100 ms", "+client"),
    "script load": ("SCRIPT LOAD", "Celery's chords hang, and Flower lists no tasks", "+script|load +script|exists"),
    "transactions": ("MULTI", "Celery's chords hang", "+@transaction"),
    "events": ("Celery's events", "Flower lists no tasks", "&{events}"),
    "wait": ("WAIT", "a failover can lose or repeat calls", "+wait"),
}


def settings(info: Info, place: object) -> list[Finding]:
    return [_version(info, place), _eviction(info), _persistence(info), *_coverage(info)]


async def rights(link: Link) -> list[Finding]:
    """Celery's needs are tried on the Redis that it uses."""
    refused = await probes.refusals(link, *_ESSENTIAL, "info", "channels", "tracking", "wait")
    findings = []
    if not (celery := link.celery):
        problem = "Celery can't use a Cluster, so Celery's producers and Flower don't work."
        findings.append(Finding("warn", "celery", problem, "Set TOOLQ_CELERY_URL to a plain Redis, in every process."))
    else:
        try:
            refused |= await probes.refusals(celery, "script load", "transactions", "events")
        except BrokerUnavailable as outage:
            findings.append(Finding("fail", "celery", outage.message, "Check that it runs, and TOOLQ_CELERY_URL."))
        if celery.tag:
            findings.append(Finding("fail", "celery", "TOOLQ_CELERY_URL names a Cluster.", "Name a plain Redis."))
    for need, error in refused.items():
        what, effect, rules = _WITHOUT[need]
        rules = rules.format(prefix=link.address.namespace, events=probes.events_pattern(celery or link))
        remedy = f"Add `{rules}` to its user's ACL."
        if not error.startswith("NOPERM") and "can't run this command" not in error:
            remedy = "See docs/cluster.md for the services that offer it."
        problem = f"Redis refuses {what}, so {effect}: {error}"
        findings.append(Finding("fail" if need in _ESSENTIAL else "warn", "rights", problem, remedy))
    return findings if refused else [Finding("ok", "rights", "Redis allows all that toolq uses."), *findings]


def replicas(masters: list[Replication]) -> list[Finding]:
    if problems := [Finding("warn", "replicas", *problem) for master in masters if (problem := master.problem())]:
        return problems
    bare = [master.node for master in masters if not master.healthy and master.min_replicas is None]
    if bare and any(master.healthy for master in masters):
        message = f"Other shards have replicas, but {', '.join(bare)} has none. Its calls are lost if it fails."
        return [Finding("warn", "replicas", message, "Give it one, or bring its own back.")]
    if not (least := min(master.healthy for master in masters)):
        return [Finding("ok", "replicas", "None is expected, so no step waits for one.")]
    return [
        Finding("ok", "replicas", f"Each master has at least {least} that {'is' if least == 1 else 'are'} healthy.")
    ]


def memory(infos: Mapping[object, Info], usage: Usage) -> list[Finding]:
    findings = [Finding("warn", "memory", *shortage) for shortage in usage.shortages()]
    findings += (finding for place, info in infos.items() for finding in _fullness(info, place, usage))
    return findings or [Finding("ok", "memory", f"{usage}.")]


def _fullness(info: Info, place: object, usage: Usage) -> Iterator[Finding]:
    used, most = int(info.get("used_memory", 0)), int(info.get("maxmemory", 0))
    if most and used >= most * _NEARLY_FULL:
        effect = "so it refuses new calls" if used >= most else "and refuses new calls once it is full"
        problem = f"Redis at {place} uses {megabytes(used)} of its maxmemory of {megabytes(most)}, {effect}. {usage}."
        remedy = "Raise maxmemory. Half of it must hold the largest results, and whatever else is in this Redis."
        yield Finding("fail" if used >= most else "warn", "memory", problem, remedy)


def _refused(check: str, defect: checks.Defect) -> Finding:
    return Finding("fail", check, f"Redis {defect.problem}.", defect.remedy)


def _hidden(check: str, wanted: str) -> Finding:
    return Finding("warn", check, "Redis hides it from this user.", f"Check in its own settings that {wanted}.")


def _version(info: Info, place: object) -> Finding:
    if defect := checks.defects(info).get("redis_version"):
        return _refused("redis", defect)
    if "redis_version" not in info:
        return _hidden("redis", "it is version 7.0 or later")
    kind = ", in a Cluster" if info.get("cluster_enabled") == "1" else ""
    return Finding("ok", "redis", f"Version {info.get('valkey_version', info['redis_version'])}, at {place}{kind}.")


def _eviction(info: Info) -> Finding:
    if defect := checks.defects(info).get("maxmemory_policy"):
        return _refused("eviction", defect)
    if "maxmemory_policy" not in info:
        return _hidden("eviction", "maxmemory-policy is noeviction")
    return Finding("ok", "eviction", "Redis evicts nothing.")


def _coverage(info: Info) -> Iterator[Finding]:
    if info.get("cluster_enabled") != "1":
        return
    if "full_coverage" not in info:
        yield _hidden("coverage", "cluster-require-full-coverage is no")
    elif info["full_coverage"] == "no":
        yield Finding("ok", "coverage", "While one shard is down, the others go on.")
    else:
        remedy = "Set cluster-require-full-coverage to no, on every node."
        yield Finding("warn", "coverage", "While one shard is down, Redis stops the others too.", remedy)


def _persistence(info: Info) -> Finding:
    if "aof_enabled" not in info:
        return _hidden("persistence", "appendonly is yes")
    if info["aof_enabled"] == "0" and "appendfsync" not in info:  # it refuses CONFIG, as hosted services do
        remedy = "Turn on AOF in the service's own settings. If it has none, as ElastiCache hasn't, keep a replica in"
        remedy += " another zone, and run `toolq backup`."
        if int(info.get("connected_slaves", 0)):
            return Finding("warn", "persistence", "AOF is off, so only a replica keeps calls through a crash.", remedy)
        return Finding("fail", "persistence", "AOF is off, so a crash of Redis loses accepted calls.", remedy)
    if info["aof_enabled"] == "0":
        # CONFIG SET comes first: if only the file is changed, Redis restarts empty and ignores its snapshot.
        remedy = "Run `CONFIG SET appendonly yes`, and then put the same in its config."
        return Finding("fail", "persistence", "AOF is off, so a crash of Redis loses accepted calls.", remedy)
    if info.get("aof_last_write_status", "ok") != "ok":
        return Finding("fail", "persistence", "Redis can't write its AOF.", "Free its disk, and read its log.")
    if (policy := info.get("appendfsync")) == "no":
        problem = "AOF is never synced, so a crash of Redis's machine loses what its kernel still holds."
        return Finding("warn", "persistence", problem, "Set appendfsync to everysec, or to always.")
    return Finding("ok", "persistence", f"AOF is on, with appendfsync {policy}." if policy else "AOF is on.")
