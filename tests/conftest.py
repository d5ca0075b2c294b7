import gc
import os
import signal
import warnings

import pytest
from hypothesis import settings
from kombu import pools

from tests.support.guarded import guarded_fleet
from tests.support.harness import Fleet, puppet
from tests.support.processes import start_forking
from tests.support.producers import producer

pytest_plugins = ["tests.support.matrix"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# No agent framework may send traces, or look for its updates.
os.environ |= {
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


def pytest_addoption(parser):
    parser.addoption("--no-forks", action="store_true", help="start each toolq process afresh, which is slower")


def pytest_configure(config):
    if not config.getoption("--no-forks"):
        start_forking()


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture
def fleet(tmp_path, redis_server):
    """A fleet in which nothing runs yet."""
    with Fleet(tmp_path, redis_server) as empty:
        yield empty
        empty.check_logs()


@pytest.fixture(scope="module")
def servers():
    """What `running` serves. A module overrides it for others."""
    return {"p": puppet()}


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server, servers):
    """A worker and a registry that a module's tests share."""
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as shared:
        yield shared.start(servers)
        shared.check_logs()


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, redis_kind, collect_celerys_sockets):
    """A fleet with an `agents` block and a Celery producer, which a module's tests share."""
    with guarded_fleet(tmp_path_factory.mktemp("guarded"), redis_kind) as shared, producer(shared) as shared.celery:
        yield shared
        shared.check_logs()
    del shared.celery


@pytest.fixture(scope="module")
def collect_celerys_sockets():
    yield
    pools.reset()
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        gc.collect()
