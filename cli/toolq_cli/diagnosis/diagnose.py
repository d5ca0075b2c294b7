"""Runs the checks in turn, for as long as the earlier ones let the later ones run."""

from contextlib import aclosing, suppress

from toolq_broker.catalog.manifests import read_manifest
from toolq_broker.operate.status import read_status
from toolq_broker.redis import checks
from toolq_broker.redis.address import Address
from toolq_broker.redis.link import Link
from toolq_broker.redis.sender import REPLY_TIMEOUT
from toolq_broker.redis.server import survey
from toolq_cli.diagnosis import of_credentials, of_fleet, of_redis, of_search
from toolq_cli.diagnosis.finding import Finding
from toolq_core.errors import BrokerUnavailable


async def diagnose(address: Address) -> list[Finding]:
    try:
        infos: dict[object, of_redis.Info] = {address: await survey(address)}
    except BrokerUnavailable as error:
        remedy = "Check that it runs, and the address, user and password in its URL."
        return [Finding("fail", "redis", error.message, remedy)]
    findings = of_redis.settings(infos[address], address)
    try:
        async with aclosing(Link(address, outage_timeout=REPLY_TIMEOUT)) as link:
            findings += await of_redis.rights(link)
            if link.tag:
                infos = {f"{host}:{port}": await survey(address, (host, port)) for host, port in link.nodes.masters}
                findings += _of_others(infos, findings)
            if celery := address.celery:
                with suppress(BrokerUnavailable):  # `rights` has reported that
                    findings += _of_others({f"Celery's Redis, {celery}": await survey(celery)}, [])
            fleet, manifest = await read_status(link), await read_manifest(link)
            credentials, search = await of_credentials.check(link), await of_search.check(link, manifest)
    except BrokerUnavailable as error:
        if any(map(checks.defects, infos.values())):
            return [*findings, Finding("warn", "fleet", "It can't be checked on this Redis.", "Mend Redis first.")]
        return [*findings, Finding("fail", "fleet", "It can't be read.", error.message)]
    findings += [*of_redis.replicas(fleet.replication), *of_redis.memory(infos, fleet.storage)]
    return [*findings, *of_fleet.check(fleet, manifest.version), *credentials, *search]


def _of_others(infos: dict[object, of_redis.Info], known: list[Finding]) -> list[Finding]:
    """What is wrong with the settings of other nodes, unless it is `known` of the one that the URL names."""
    return [
        Finding(finding.level, finding.check, f"At {place}: {finding.message}", finding.remedy)
        for place, info in infos.items()
        for finding in of_redis.settings(info, place)
        if finding.level != "ok" and finding not in known
    ]
