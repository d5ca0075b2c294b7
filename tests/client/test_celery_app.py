"""`toolq.celery.app()` on the kinds of Redis that a stock app can't reach by toolq's URL."""

import pytest

from tests.support.cluster import Cluster
from tests.support.harness import Fleet, puppet
from tests.support.producers import run_celery_example
from tests.support.replicas import UnderSentinels


@pytest.mark.exhaustive
def test_under_sentinel(tmp_path):
    with UnderSentinels(tmp_path) as redis, Fleet(tmp_path, redis.url) as fleet:
        assert run_celery_example(fleet.start({"p": puppet()})) == ["Oslo", "Lima"]


def test_beside_a_cluster(tmp_path):
    with Cluster(tmp_path) as cluster, Fleet(tmp_path, cluster.url, celery_url=cluster.celery.url) as fleet:
        assert run_celery_example(fleet.start({"p": puppet()})) == ["Oslo", "Lima"]
