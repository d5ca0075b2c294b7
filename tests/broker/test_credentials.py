"""Credentials in Redis: encrypted, bound to their owner, never evicted, and carried through rotations and backups."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec import Raw

import toolq
from tests.broker.test_replicas import see_waits_time_out
from tests.support.harness import SECRET_KEY, Fleet, RedisServer, puppet
from tests.support.replicas import UnderSentinels
from tests.support.stored import keys_like, redis_of
from tests.support.waiting import PATIENCE, until
from toolq_broker.backup import file
from toolq_broker.backup.kinds import KINDS, SUMMARY
from toolq_broker.credentials.keyring import Undecryptable
from toolq_broker.credentials.vault import LOGIN, SECRET, Vault, VaultEntry

NEW_KEY = "the key that takes over from the first"
BOTH = f"{NEW_KEY},{SECRET_KEY}"
ANNS, BOBS = VaultEntry(SECRET, "code_token", "ann"), VaultEntry(SECRET, "code_token", "bob")
SHARED = VaultEntry(LOGIN, "wiki")
SET = ("secret", "set", "code_token", "--user", "ann")


def stored(fleet):
    return redis_of(fleet).hgetall(f"{fleet.namespace}toolq:credentials")


@pytest.mark.cluster_too
def test_a_secret_is_stored_encrypted_and_audited_without_its_value(fleet):
    done = fleet.run(*SET, "--by", "carol", input="\ufeffsécret-of-ann\r\n")
    assert done.returncode == 0, done.stderr
    assert fleet.on_vault(Vault.get, ANNS) == "sécret-of-ann"
    [entry] = fleet.audit(type="secret_set", user="ann", secret="code_token", by="carol")
    assert "cret-of-ann" not in f"{done} {entry} {stored(fleet)}"


@pytest.mark.parametrize(
    ("given", "cause"),
    [("\n", "is empty"), ("a\0b\0", "zero byte"), ("\udcff\udcfe", "isn't UTF-8"), ("x" * 70_000, "at most 65,536")],
    ids=["empty", "zero", "binary", "long"],
)
def test_a_bad_secret_is_refused_and_the_old_one_stays(fleet, given, cause):
    fleet.on_vault(Vault.put, ANNS, "old")
    done = fleet.run(*SET, input=given, errors="surrogateescape")
    assert done.returncode
    assert cause in done.stderr
    assert fleet.on_vault(Vault.get, ANNS) == "old"


def test_without_the_key_nothing_is_stored(fleet):
    done = fleet.run(*SET, input="token", env={"TOOLQ_SECRET_KEY": "", "TOOLQ_DATA_DIR": str(fleet.folder)})
    assert "Set TOOLQ_SECRET_KEY" in done.stderr
    assert not stored(fleet)


def test_setting_a_secret_under_another_key_than_the_fleets_warns(fleet):
    fleet.on_vault(Vault.put, BOBS, "token")
    assert "warning" not in fleet.run(*SET, input="token").stderr
    assert "Is it the workers' key?" in fleet.run(*SET, input="token", env={"TOOLQ_SECRET_KEY": NEW_KEY}).stderr


def test_removing_says_whether_there_was_a_secret(fleet):
    fleet.on_vault(Vault.put, ANNS, "token")
    statuses = [fleet.run("secret", "remove", *SET[2:]).returncode for _ in range(2)]
    assert statuses == [0, 1]
    assert len(fleet.audit(type="secret_removed", user="ann")) == 1


def test_a_secret_that_is_copied_to_another_user_doesnt_decrypt(fleet):
    fleet.on_vault(Vault.put, ANNS, "token")
    redis_of(fleet).hset(f"{fleet.namespace}toolq:credentials", BOBS.field, stored(fleet)[ANNS.field.encode()])
    with pytest.raises(Undecryptable, match="altered"):
        fleet.on_vault(Vault.get, BOBS)


@pytest.mark.parametrize("value", ["new", None])
def test_one_of_many_changes_of_a_value_wins(fleet, value):
    async def race(vault):
        await vault.put(SHARED, "old")
        return await asyncio.gather(*(vault.compare_and_set(SHARED, "old", value) for _ in range(20)))

    assert sum(fleet.on_vault(race)) == 1


def test_a_step_expires_and_leaves_no_key(fleet):
    fleet.on_vault(Vault.put, VaultEntry("request", "one"), "token", life_ms=1)
    until(lambda: not keys_like(fleet.redis, f"{fleet.namespace}*login-step*"))
    assert fleet.on_vault(Vault.get, VaultEntry("request", "one")) is None


def test_after_a_rotation_the_old_key_can_go(fleet):
    async def fill(vault):
        await asyncio.gather(*(vault.put(ANNS._replace(user=str(number)), f"{number}") for number in range(250)))

    fleet.on_vault(fill)
    assert "toolq secret rotate" in fleet.run("doctor", env={"TOOLQ_SECRET_KEY": BOTH}).stdout
    done = fleet.run("secret", "rotate", env={"TOOLQ_SECRET_KEY": BOTH})
    assert done.returncode == 0
    assert "Encrypted anew: 250." in done.stderr
    assert fleet.on_vault(Vault.get, ANNS._replace(user="249"), keys=NEW_KEY) == "249"
    assert len(fleet.audit(type="key_rotated")) == 1


def test_a_rotation_without_the_old_key_fails_and_loses_nothing(fleet):
    fleet.on_vault(Vault.put, ANNS, "token")
    done = fleet.run("secret", "rotate", env={"TOOLQ_SECRET_KEY": NEW_KEY})
    assert done.returncode == 1
    assert "Under a key that TOOLQ_SECRET_KEY lacks: 1." in done.stderr
    assert fleet.on_vault(Vault.get, ANNS) == "token"


@pytest.mark.cluster_too
def test_a_backup_needs_no_key_and_has_credentials_only_encrypted(fleet):
    fleet.start({"p": puppet()}).on_vault(Vault.put, ANNS, "token-of-ann")
    fleet.run("backup", path := fleet.folder / "backup", env={"TOOLQ_SECRET_KEY": ""})
    with Fleet(fleet.folder, fleet.redis) as new:
        assert "need the TOOLQ_SECRET_KEY of that time" in new.run("restore", path).stderr
        assert new.on_vault(Vault.get, ANNS) == "token-of-ann"
    with file.reading(path, kinds := [*KINDS, SUMMARY]) as backup:
        contents = b"".join(bytes(item) for kind in kinds for page in backup.read(kind, Raw) for item in page)
    assert stored(fleet)[ANNS.field.encode()] in contents
    assert b"token-of-ann" not in contents


def test_a_full_budget_refuses_new_credentials_and_keeps_the_old(fleet):
    def is_refused():
        try:
            fleet.on_vault(Vault.put, ANNS._replace(user=str(len(stored(fleet)))), "x" * 60_000)
        except toolq.Overloaded as error:
            return error.message

    fleet.start({"p": puppet()}, retention={"maxBytes": 2_000_000}).on_vault(Vault.put, SHARED, "old")
    assert "retention.maxBytes" in until(is_refused)
    before = len(stored(fleet))
    for _ in range(40):
        fleet.client.call("mcp__p__echo", {"text": "x" * 50_000})
    assert len(stored(fleet)) == before
    assert fleet.on_vault(Vault.compare_and_set, SHARED, "old", "refreshed")


@pytest.mark.plain_only("it has a Redis of its own")
def test_a_full_redis_still_takes_a_refreshed_token(tmp_path):
    with RedisServer(tmp_path) as redis, Fleet(tmp_path, redis) as fleet:
        fleet.on_vault(Vault.put, SHARED, "old")
        redis.client.config_set("maxmemory", 1)
        assert fleet.on_vault(Vault.compare_and_set, SHARED, "old", "refreshed")


@pytest.mark.plain_only("it has a Redis of its own")
def test_a_refreshed_token_outlives_a_master_that_dies_before_its_replica_has_it(tmp_path):
    with UnderSentinels(tmp_path, has_valve=True) as redis, Fleet(tmp_path, redis) as fleet:
        fleet.on_vault(Vault.put, SHARED, "old")
        redis.valve.shut()
        with ThreadPoolExecutor() as threads:
            refreshing = threads.submit(fleet.on_vault, Vault.compare_and_set, SHARED, "old", "refreshed")
            see_waits_time_out(fleet)
            assert not refreshing.done()
            redis.kill_master()
            assert refreshing.result(PATIENCE)
        assert fleet.on_vault(Vault.get, SHARED) == "refreshed"
