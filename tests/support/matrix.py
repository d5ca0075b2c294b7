"""A pytest plugin that runs the same tests on a plain Redis and on a Cluster.

A test takes part if it uses the `redis_kind` fixture, as `redis_server`, `fleet`, `running` and `guarded` do.
"""

from contextlib import ExitStack
from functools import cache

import pytest

from tests.support.cluster import Cluster
from tests.support.harness import RedisServer

KINDS = {"plain": RedisServer, "cluster": Cluster}
# The rest of tests/worker is about the way from a worker to its servers, in which Redis has no part.
ON_A_CLUSTER = (
    *(f"tests/{name}/" for name in ("broker", "cli", "client", "dashboard", "gateway", "history", "registry")),
    *("tests/scripts/", "tests/system/"),
    *(f"tests/worker/test_{name}.py" for name in ("recovery", "reload", "results", "scaling", "sessions", "warden")),
    "tests/worker/sandbox/test_lifecycle.py",
    "tests/worker/test_login",
    "tests/worker/test_user",
)


def exhaustive(*cases):
    """The cases of a parameter that only `make test-all` runs."""
    return [pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]


def pytest_addoption(parser):
    parser.addoption(
        "--redis",
        choices=["plain", "cluster", "both"],
        help="what to run the tests on; by default a plain Redis, and also a Cluster for those marked `cluster_too`",
    )
    parser.addoption("--exhaustive", action="store_true", help="also run the tests marked `exhaustive`")


def pytest_configure(config):
    config.addinivalue_line("markers", "cluster_too: runs on a Cluster in `make test`, and not only in `make test-all`")
    config.addinivalue_line("markers", "exhaustive: runs only in `make test-all`; `make test` has one of its kind")
    config.addinivalue_line("markers", "on_cluster: starts a Cluster by itself, and so counts as a test on one")
    config.addinivalue_line("markers", "plain_only(reason): is about a plain Redis, and is deselected for a Cluster")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    is_wanted = {item: _is_wanted(item, config.getoption("--redis")) for item in items}
    if not config.getoption("--exhaustive"):
        is_wanted |= {item: False for item in items if item.get_closest_marker("exhaustive")}
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted[item]])
    items[:] = filter(is_wanted.get, items)


def _is_wanted(item, chosen):
    if (plain_only := item.get_closest_marker("plain_only")) and not plain_only.args:
        raise pytest.UsageError(f"{item.nodeid}: plain_only needs a reason.")
    kind = item.callspec.params["redis_kind"] if "redis_kind" in item.fixturenames else None
    if kind != "cluster" and not item.get_closest_marker("on_cluster"):
        return chosen != "cluster"
    if plain_only or not item.nodeid.startswith(ON_A_CLUSTER):
        return False
    if chosen:
        return chosen != "plain"
    return bool(item.get_closest_marker("cluster_too")) and _backend_of(item) != "http"


def _backend_of(item):
    return item.callspec.params["backend"] if "backend" in item.fixturenames else None


@pytest.fixture(scope="module", params=KINDS)
def redis_kind(request):
    """`with redis_kind(folder, *options) as server` gives a test a Redis or a Cluster of its own."""
    return KINDS[request.param]


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    """Starts one of a kind when it is first asked for."""
    with ExitStack() as stack:
        yield cache(lambda kind: stack.enter_context(kind(tmp_path_factory.mktemp("redis"))))


@pytest.fixture(scope="module")
def redis_server(shared_redis, redis_kind):
    """Shared by the tests that leave it alone, each in its own namespace."""
    return shared_redis(redis_kind)
