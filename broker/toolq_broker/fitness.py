"""Whether a Redis can keep toolq's promises."""

from collections.abc import Mapping

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import NoPermissionError, ResponseError

from toolq_broker.address import Address
from toolq_broker.keys import FORMAT
from toolq_core.errors import BrokerUnavailable

OLDEST_VERSION = (7, 0)


class Unfit(BrokerUnavailable):
    """Trying again won't help."""


def parse_info(reply: bytes) -> dict[str, str]:
    return dict(line.split(":", 1) for line in reply.decode(errors="replace").splitlines() if ":" in line)


async def check_server(connection: AbstractConnection, address: Address) -> None:
    try:
        await connection.send_command("INFO")
        info = parse_info(await connection.read_response())
    except ResponseError:
        return  # Hosted servers may hide INFO.
    if problem := _problem(info):
        raise Unfit(f"Redis at {address} {problem}")


async def check_format(connection: AbstractConnection, address: Address) -> None:
    try:
        await connection.send_command("GET", address.keys.format)
        stored = int(await connection.read_response() or FORMAT)
    except NoPermissionError as error:
        raise Unfit(f"Redis at {address} refused toolq's keys: {error}. Check its ACL and --namespace.") from None
    if stored > FORMAT:
        raise Unfit(
            f"Redis at {address} holds toolq format {stored}, and this toolq reads format {FORMAT}. Upgrade toolq."
        )


def _problem(info: Mapping[str, str]) -> str | None:
    version = info.get("redis_version")
    if version and tuple(map(int, version.split(".")[:2])) < OLDEST_VERSION:
        return f"is version {version}, and toolq needs 7.0 or later. Upgrade it."
    if info.get("cluster_enabled") == "1":
        return "is a Redis Cluster, for which Celery has no transport here. Use one server, or Sentinel."
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        return f"has maxmemory-policy {policy}, which would evict accepted calls. Set it to noeviction."
    return None
