"""For fleets that search by meaning. The registry downloads the model once, into the hub's cache."""

from tests.support.waiting import until
from toolq_broker.catalog.manifests import read_manifest
from toolq_cli.diagnosis import of_search

MODEL = "Xenova/all-MiniLM-L6-v2"


def state_of_search(fleet):
    """What `toolq doctor` would say of search, without the cost of a process."""

    async def check(link):
        return await of_search.check(link, await read_manifest(link))

    return " ".join(f"{finding.level}: {finding.message}" for finding in fleet.on_link(check))


def wait_for_vectors(fleet):
    until(lambda: state_of_search(fleet).startswith("ok"), patience=150)
