"""A URL that names several nodes of a Cluster, so that a process can start while one of them is down."""

import signal

import pytest

import toolq
from tests.support.cluster import Cluster, url_of
from tests.support.harness import Fleet, RedisServer, puppet
from tests.support.ports import free_port
from toolq_broker.redis.nodes import HOME_TAG


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.mark.on_cluster
@pytest.mark.cluster_too
def test_a_fleet_starts_after_the_first_node_of_its_url_has_been_replaced(tmp_path):
    with Cluster(tmp_path, replicas=1) as cluster:
        cluster.wait_until_replicated()
        dead = cluster.master_of(HOME_TAG)
        url = url_of(dead, *(master for master in cluster.masters if master is not dead))
        cluster.kill_master(dead)
        cluster.wait_until_agreed()  # until then, a node may still name the dead one as a master
        with Fleet(tmp_path, url, celery_url=cluster.celery.url) as fleet:
            fleet.start({"p": puppet()})
            assert not fleet.client.call("mcp__p__echo").is_error
            assert "ok    servers      Ready: p." in fleet.run("doctor").stdout
            fleet.check_logs()


@pytest.mark.on_cluster
@pytest.mark.cluster_too
def test_a_node_that_never_answers_is_passed_over(tmp_path, cluster):
    with RedisServer(tmp_path) as frozen, Fleet(tmp_path, cluster) as fleet:
        fleet.start({"p": puppet()})
        frozen.process.send_signal(signal.SIGSTOP)
        with toolq.Client(url_of(frozen, *cluster.nodes, between=", "), namespace=fleet.namespace) as client:
            assert not client.call("mcp__p__echo").is_error


@pytest.mark.on_cluster
@pytest.mark.cluster_too
def test_a_node_that_has_yet_to_join_is_passed_over(tmp_path, cluster):
    with (
        RedisServer(tmp_path, "--cluster-enabled", "yes", "--cluster-port", free_port()) as new,
        Fleet(tmp_path, url_of(new, *cluster.nodes), celery_url=cluster.celery.url) as fleet,
    ):
        fleet.start({"p": puppet()})
        assert not fleet.client.call("mcp__p__echo").is_error


def test_the_doctor_gives_each_nodes_problem(tmp_path):
    with RedisServer(tmp_path) as locked, RedisServer(tmp_path) as dead, Fleet(tmp_path, locked) as fleet:
        dead.kill()
        url = url_of(locked, dead).replace("//", "//nobody:hunter2@")
        report = fleet.run("doctor", "--redis", url).stdout
    assert "WRONGPASS" in report
    assert f"Can't reach Redis at 127.0.0.1:{dead.port}" in report
    assert "hunter2" not in report


@pytest.mark.parametrize("hosts", ["{0},", ",{0}", "{0}, ", "{0},,{0}"])
def test_an_empty_or_repeated_item_names_no_further_node(tmp_path, hosts):
    with RedisServer(tmp_path) as server, toolq.Client("redis://" + hosts.format(f"127.0.0.1:{server.port}")) as client:
        assert not client.tools()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://:hunter2@127.0.0.1:1,redis://:hunter2@127.0.0.1:2", "Write the scheme and the login once"),
        ("redis://:hunter2@127.0.0..1:1,127.0.0.1:2", "a host, a port or the database is invalid"),
    ],
)
def test_a_mistyped_list_is_refused_with_its_cause(url, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        toolq.Client(url)
    assert "hunter2" not in str(refusal.value)


def test_a_producer_is_told_that_celery_needs_its_own_redis(monkeypatch):
    monkeypatch.delenv("TOOLQ_CELERY_URL", raising=False)
    with pytest.raises(ValueError, match="Set TOOLQ_CELERY_URL"):
        toolq.celery.app("redis://127.0.0.1:1,127.0.0.1:2")


def test_several_plain_servers_are_refused_since_they_would_split_the_fleet(tmp_path):
    with RedisServer(tmp_path) as first, RedisServer(tmp_path) as second:
        with toolq.Client(url_of(first, second)) as client, pytest.raises(toolq.BrokerUnavailable, match="a Cluster"):
            client.tools()
        assert first.client.dbsize() == second.client.dbsize() == 0


def test_celery_is_refused_several_nodes(monkeypatch):
    monkeypatch.setenv("TOOLQ_CELERY_URL", "redis://127.0.0.1:1,127.0.0.1:2")
    with pytest.raises(ValueError, match="Name a plain Redis"):
        toolq.Client("redis://127.0.0.1:3")
