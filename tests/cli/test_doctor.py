"""`toolq doctor`, on sound and unsound Redis servers and fleets."""

import json
from functools import partial

import pytest

from tests.support.cluster import Cluster
from tests.support.harness import DURABLE, Fleet, RedisServer, puppet
from tests.support.processes import toolq_command
from tests.support.programs import redis_program
from tests.support.waiting import until
from toolq_broker.operate.actions import set_paused

AOF = ("--appendonly", "yes")


def examine(run, *arguments, **options):
    """Each check's findings, as `LEVEL: MESSAGE REMEDY`."""
    done = run("doctor", "--json", *arguments, **options)
    report, findings = json.loads(done.stdout), {}
    for each in report["checks"]:
        assert bool(each["remedy"]) == (each["level"] != "ok")
        findings.setdefault(each["check"], []).append(f"{each['level']}: {each['message']} {each['remedy'] or ''}")
    assert done.returncode == (not report["ok"]) == any(each["level"] == "fail" for each in report["checks"])
    return {check: "\n".join(lines) for check, lines in findings.items()}


def levels(findings, *checks):
    return [findings[check].partition(":")[0] for check in checks]


def hiding(*commands):
    return [word for command in commands for word in ("--rename-command", command, "")]


def as_version(folder, version):
    """The environment of a process whose toolq was installed as another version."""
    (installed := folder / f"site/toolq-{version}.dist-info").mkdir(parents=True)
    (installed / "METADATA").write_text(f"Name: toolq\nVersion: {version}\n")
    return {"PYTHONPATH": str(installed.parent)}


@pytest.mark.parametrize("hidden", ["INFO", "CONFIG"])
def test_every_defect_of_a_redis_that_toolq_refuses(tmp_path, hidden):
    options = ["--maxmemory-policy", "allkeys-lru", *hiding(hidden)]
    with RedisServer(tmp_path, *options, program=redis_program("redis-6.2")) as server:
        findings = examine(toolq_command, "--redis", server.url)
    assert levels(findings, "redis", "eviction", "persistence", "fleet") == ["fail", "fail", "fail", "warn"]
    assert "is version 6.2" in findings["redis"]
    assert "allkeys-lru, which would evict accepted calls. Set it to noeviction" in findings["eviction"]
    assert ("own settings" if hidden == "CONFIG" else "CONFIG SET appendonly yes") in findings["persistence"]


@pytest.mark.parametrize(
    ("program", "options", "expected"),
    [
        ("valkey", [*AOF, "--appendfsync", "no"], ["ok", "ok", "warn"]),
        ("redis-8", ["--user", "default", "on", "nopass", "~*", "&*", "+@all", "-@dangerous"], ["ok", "warn", "warn"]),
        ("redis-7.0", hiding("INFO", "CONFIG", "HELLO"), ["warn", "warn", "warn"]),
    ],
)
def test_what_redis_hides_is_a_doubt_and_the_fleet_is_still_checked(tmp_path, program, options, expected):
    with RedisServer(tmp_path, *options, program=redis_program(program)) as server:
        findings = examine(toolq_command, "--redis", server.url)
        assert server.client.dbsize() == 0
    assert levels(findings, "redis", "eviction", "persistence", "registry", "servers") == [*expected, "fail", "fail"]


def test_a_cluster_is_checked_master_by_master(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.nodes[0].client.config_set("maxmemory-policy", "allkeys-lru")
        said = " ".join(toolq_command("doctor", "--redis", cluster.url).stdout.split())
    assert f"At 127.0.0.1:{cluster.nodes[0].port}: Redis has maxmemory-policy allkeys-lru" in said
    assert "Set TOOLQ_CELERY_URL" in said


@pytest.mark.exhaustive
def test_a_shard_without_a_replica_and_celerys_redis_without_a_log_are_named(tmp_path):
    with Cluster(tmp_path, *DURABLE, shards=2) as cluster, Fleet(tmp_path, cluster) as fleet:
        fleet.start({"p": puppet(), "q": puppet()})
        covered, bare = cluster.nodes
        cluster.add_node(replica_of=covered)
        findings = until(lambda: "Other shards" in (found := examine(fleet.run))["replicas"] and found)
    assert f"127.0.0.1:{bare.port} has none" in findings["replicas"]
    assert f"fail: At Celery's Redis, 127.0.0.1:{cluster.celery.port}: AOF is off" in findings["persistence"]


def test_a_cluster_that_stops_with_one_shard_is_named(tmp_path):
    with Cluster(tmp_path, shards=1) as cluster:
        before = examine(toolq_command, "--redis", cluster.url)
        cluster.nodes[0].client.config_set("cluster-require-full-coverage", "no")
        after = examine(toolq_command, "--redis", cluster.url)
    assert "Set cluster-require-full-coverage to no" in before["coverage"]
    assert levels(after, "coverage") == ["ok"]


def test_a_redis_that_cant_be_reached_or_read(tmp_path):
    with RedisServer(tmp_path, "--user", "app", "on", ">hunter2", "~ns:*", "+@all") as server:
        url = server.url.replace("//", "//app:hunter2@")
        assert "Check its ACL and --namespace" in examine(toolq_command, "--redis", url)["fleet"]
        assert examine(toolq_command, "--redis", url.replace("app:", "stranger:")).keys() == {"redis"}
    done = toolq_command("doctor", "--redis", url)
    assert (done.returncode, "hunter2" in done.stdout) == (1, False)
    assert done.stdout.startswith(f"fail  redis        Can't reach Redis at 127.0.0.1:{server.port}")


@pytest.mark.exhaustive
def test_a_fleet_as_it_goes_wrong(tmp_path):
    with RedisServer(tmp_path, *AOF) as server, Fleet(tmp_path, server.url) as fleet:
        servers = {"p": puppet(pin=True)}
        fleet.start(servers)
        findings = examine(fleet.run)
        assert list(findings) == [
            *("redis", "eviction", "persistence", "rights", "replicas", "memory"),
            *("registry", "servers", "versions"),
        ]
        assert set(levels(findings, *findings)) == {"ok"}

        # None of these is a failure.
        older = as_version(tmp_path, "0.0.1")
        fleet.client.call("mcp__p__act", {"tools": [{"name": "new", "inputSchema": {"type": "object"}}], "announce": 1})
        until(lambda: fleet.server("p")["withheld"])
        for subject in (("server", "p"), ("agent", "night shift")):
            fleet.on_link(partial(set_paused, paused=True, by="test"), *subject)
        findings = examine(toolq_command, env=fleet.env | older)
        assert levels(findings, "servers", "versions", "pauses", "pins") == ["ok", "warn", "warn", "warn"]
        assert "0.0.1: this command" in findings["versions"]
        assert "`toolq resume p`" in findings["pauses"]
        assert "`toolq resume --agent 'night shift'`" in findings["pauses"]
        assert "mcp__p__new. Review them with `toolq accept p`" in findings["pins"]

        broken = {"broken": puppet(script={"exit": True}, reconnect={"enabled": False})}
        elsewhere = fleet.configure(broken, tmp_path / "elsewhere.json")
        fleet.start_worker("--name", "old@host", config=elsewhere, env=older)
        fleet.wait_for_state("broken", "disabled")
        fleet.workers[0].stop()
        findings = examine(fleet.run)
        assert "fail: broken is down on old@host" in findings["servers"]
        assert "fail: No worker serves p" in findings["servers"]
        assert "`toolq worker CONFIG --server p`" in findings["servers"]
        assert findings["versions"].startswith("fail: toolq 0.0.1: old@host; ")
        assert "the registry, this command" in findings["versions"]

        fleet.registry.stop()
        until(lambda: not fleet.status()["registry"])
        printed = fleet.run("doctor").stdout
        assert "fail  registry     None is running" in printed
        assert "Start `toolq registry CONFIG`." in printed
