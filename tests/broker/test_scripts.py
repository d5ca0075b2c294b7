"""The Lua scripts as code: each states its contract, and an error in one names the file and the line."""

import re
from functools import partial

import pytest

import toolq
from tests.support.harness import ROOT
from tests.support.programs import redis_program
from tests.support.stored import redis_of
from toolq_broker.calls.control import cancel
from toolq_broker.operate.actions import set_paused
from toolq_broker.redis.keys import Keys

PACKAGE = ROOT / "broker/toolq_broker"
SCRIPTS = sorted(path for path in PACKAGE.rglob("*.lua") if "local function run(" in path.read_text())
CONTRACT = r"-- [A-Z].+\n" + "".join(rf"-- {part}: .+\n(--   .+\n)*" for part in ("Given", "Changes", "Replies"))


@pytest.fixture(scope="module", params=["redis-7.0", "redis-8", "valkey"])
def redis_server(request, tmp_path_factory, redis_kind):
    with redis_kind(tmp_path_factory.mktemp("redis"), program=redis_program(request.param)) as server:
        yield server


def statement_named_by(error):
    assert "user_script" not in error.message
    [(path, line)] = set(re.findall(r"([\w/]+\.lua):(\d+)", error.message))
    return (PACKAGE / path).read_text().splitlines()[int(line) - 1]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_a_script_opens_with_its_contract(script):
    assert re.match(CONTRACT, script.read_text())


def test_a_failed_command_is_located_in_a_script_with_a_shebang(fleet):
    redis_of(fleet).set(Keys(fleet.namespace).pauses, "not a sorted set")

    with pytest.raises(toolq.BrokerUnavailable, match="WRONGTYPE") as raised:
        fleet.on_link(partial(set_paused, paused=True, by="operator"), "server", "p")

    assert "redis.call('ZSCORE', key.pauses, subject)" in statement_named_by(raised.value)


def test_a_runtime_error_is_located_in_a_script_with_a_shebang(fleet):
    redis_of(fleet).set(Keys(fleet.namespace).retention, "{}")

    with pytest.raises(toolq.BrokerUnavailable, match="number expected") as raised:
        fleet.on_link(cancel, "unknown")

    assert "retention().keys_ms" in statement_named_by(raised.value)


@pytest.mark.exhaustive
def test_a_failed_command_is_located_in_a_script_without_a_shebang(running):
    redis_of(running, "p").rpush(Keys(running.namespace).keys, "not a hash")

    with pytest.raises(toolq.BrokerUnavailable, match="WRONGTYPE") as raised:
        running.client.submit("mcp__p__echo", key="once")

    assert "redis.call('HGET', key.keys, digest)" in statement_named_by(raised.value)


def test_a_runtime_error_is_located_in_a_script_without_a_shebang(running):
    redis_of(running, "p").hset(Keys(running.namespace).policy, "quota ann", "not three numbers")

    with pytest.raises(toolq.BrokerUnavailable, match="attempt to perform arithmetic") as raised:
        running.client_of("ann").submit("mcp__p__echo")

    assert "pending = pending + 0" in statement_named_by(raised.value)
