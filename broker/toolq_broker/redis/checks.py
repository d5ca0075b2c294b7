"""Whether a Redis can keep toolq's promises."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from toolq_broker.redis.address import Address
from toolq_broker.redis.protocol import RedisProtocol, ReplyError, as_fields
from toolq_core.errors import BrokerUnavailable

OLDEST_VERSION = (7, 0)

_INFO_FIELDS = {
    "maxmemory-policy": "maxmemory_policy",
    "appendonly": "aof_enabled",
    "appendfsync": "appendfsync",
    "cluster-require-full-coverage": "full_coverage",
}


class UnsuitableRedis(BrokerUnavailable):
    """Trying again won't help."""


class Defect(NamedTuple):
    problem: str  # completes a sentence that starts with "Redis"
    remedy: str


def parse_info(reply: bytes) -> dict[str, str]:
    return dict(line.split(":", 1) for line in reply.decode(errors="replace").splitlines() if ":" in line)


def defects(info: Mapping[str, str]) -> dict[str, Defect]:
    """Returns the reasons to refuse a server, by the field of INFO that shows each. A missing field passes."""
    found = {}
    version = info.get("redis_version")
    if version and tuple(map(int, version.split(".")[:2])) < OLDEST_VERSION:
        found["redis_version"] = Defect(f"is version {version}, and toolq needs 7.0 or later", "Upgrade it.")
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        problem = f"has maxmemory-policy {policy}, which would evict accepted calls"
        found["maxmemory_policy"] = Defect(problem, "Set it to noeviction.")
    return found


async def check_server(connection: RedisProtocol, address: Address) -> None:
    for defect in defects(parse_info(await _ask(connection, "INFO") or b"")).values():
        raise UnsuitableRedis(f"Redis at {address} {defect.problem}. {defect.remedy}")


async def survey(connection: RedisProtocol) -> dict[str, str]:
    """Returns INFO's fields and `_INFO_FIELDS`. If the server hides INFO, HELLO and CONFIG supply some of them."""
    info: dict[str, str] = {}
    hello = as_fields(await _ask(connection, "HELLO"))
    if "version" in hello:
        info |= {"redis_version": hello["version"], "cluster_enabled": str(int(hello.get("mode") == "cluster"))}
    for setting, field in _INFO_FIELDS.items():
        if value := as_fields(await _ask(connection, "CONFIG", "GET", setting)).get(setting):
            info[field] = str(int(value == "yes")) if setting == "appendonly" else value
    return info | parse_info(await _ask(connection, "INFO") or b"")


async def _ask(connection: RedisProtocol, *words: str) -> Any:
    """Returns None if Redis refuses the command, as hosted servers do with some."""
    try:
        return await connection.ask(*words)
    except ReplyError:
        return None
