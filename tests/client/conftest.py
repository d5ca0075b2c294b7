import pytest

from tests.support.harness import Fleet


@pytest.fixture(scope="module", params=["redis", "http"])
def backend(request):
    """The tests that use it run once for each way in which a client reaches its fleet."""
    return request.param


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server, servers, backend):
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as shared:
        shared.start(servers)
        yield shared.through(shared.start_gateway()) if backend == "http" else shared
        shared.check_logs()
