"""A script goes on after whatever happens to its worker, or ends as interrupted. It never repeats a step."""

import random
import signal
import time
from contextlib import suppress

import msgspec
import psutil
import pytest
from msgspec.structs import replace

import toolq
from tests.support.harness import ROOT, SECRET_KEY, Fleet, puppet
from tests.support.scripts import run, step_of, submit, value_of, waiting_at
from tests.support.stored import keys_like, redis_of
from tests.support.waiting import until
from toolq_broker.backend.requests import prepare
from toolq_broker.calls import submit as submitting
from toolq_broker.calls.record import read_payload, read_record
from toolq_broker.credentials import checkpoints, rotation
from toolq_broker.credentials.keyring import Keyring
from toolq_core.calls import CallRequest

FORMATS = ROOT / "tests/formats"
NEW_KEY = "the key that replaces the first"
CHAINS = """
    import asyncio

    async def chain(name):
        last = None
        for number in range(8):
            reply = await call("mcp__p__echo", {"tag": f"{name}{number}", "after": last})
            last = reply["structured"]["arguments"]["tag"]
            await asyncio.sleep(0.03)
        return last

    await asyncio.gather(*[chain(name) for name in "abcdef"])
"""


def start_script_worker(fleet, key=SECRET_KEY):
    fleet.script_worker = fleet.start_worker("--server", "scripts", env={"TOOLQ_SECRET_KEY": key})


def start_apart(fleet, **settings):
    """Scripts get a worker of their own, so that its death interrupts no step."""
    fleet.configure({"p": puppet()}, scripts={}, **settings)
    fleet.start_worker("--server", "p")
    start_script_worker(fleet)
    fleet.start_registry()
    fleet.wait_for("p")
    fleet.wait_for("scripts")
    return fleet


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as shared:
        yield start_apart(shared)
        shared.check_logs()


def two_steps(fleet, tag, first_line=""):
    """A script that has done one step, and waits for another."""
    code = f"""
        {first_line}
        await call("mcp__p__echo", {{"tag": "before {tag}"}})
        (await call("mcp__p__wait", {{"tag": "{tag}"}}))["text"]
    """
    script = waiting_at(fleet, tag, code)
    # Its first step may wake it once more.
    until(lambda: not fleet.on_link(read_record, step_of(fleet, script, 1).id).is_kept)
    return script


def replace_checkpoint(fleet, script, make):
    """`make` gets the script's record and its checkpoint."""

    async def replace(link):
        record = await read_record(link, script.id)
        sealed = await read_payload(link, script.id, record, "checkpoint")
        return record.state == "waiting" and await checkpoints.replace(link, script.id, record, make(record, sealed))

    until(lambda: fleet.on_link(replace))


def checkpoint_of(fleet, script):
    return redis_of(fleet, "scripts").get(f"{fleet.namespace}toolq:payload:checkpoint:{script.id}")


@pytest.mark.cluster_too
def test_no_kill_repeats_or_skips_a_step(running):
    script, tags = submit(running.client, CHAINS), [f"{name}{number}" for name in "abcdef" for number in range(8)]
    for tag in sorted(random.Random(1).sample(tags, 3), key=lambda tag: tag[1]):
        until(lambda tag=tag: running.runs(tag))
        running.script_worker.stop(signal.SIGKILL)
        start_script_worker(running)
    assert value_of(script.result()) == [f"{name}7" for name in "abcdef"]
    assert {tag: running.runs(tag) for tag in tags} == dict.fromkeys(tags, 1)


def test_attempts_count_from_the_last_step(running):
    code = """
        import time
        for number in range(4):
            await call("mcp__p__echo", {"tag": f"crash {number}"})
            began = time.time()
            while time.time() < began + 0.15:
                pass
        "done"
    """
    script = submit(running.client, code)
    for number in range(4):
        until(lambda number=number: running.runs(f"crash {number}"))
        for child in psutil.Process(running.script_worker.pid).children():
            with suppress(psutil.NoSuchProcess):
                if child.name() == "monty":
                    child.kill()
    assert value_of(script.result()) == "done"
    assert [running.runs(f"crash {number}") for number in range(4)] == [1] * 4


def test_a_checkpoint_is_encrypted_and_goes_with_the_end_of_its_script(running):
    script = two_steps(running, "secret", first_line="held = 'a well-kept ' + 'secret'")
    assert b"well-kept" not in checkpoint_of(running, script)
    running.release("secret")
    script.result()
    assert checkpoint_of(running, script) is None


def test_the_checkpoint_of_another_script_is_not_executed(running):
    script, other = two_steps(running, "own"), two_steps(running, "other")
    stolen = checkpoint_of(running, other)
    replace_checkpoint(running, script, lambda record, sealed: stolen)
    running.release("own")
    with pytest.raises(
        toolq.Interrupted, match=r"has been altered.* 1 mcp__p__echo: completed; 2 mcp__p__wait: completed"
    ):
        script.result()
    assert script.state() == "interrupted"
    running.release("other")


def test_a_script_that_a_release_saved_goes_on(running):
    """The file is the content of a checkpoint of `two_steps`, with a variable and another last expression."""
    script, saved = two_steps(running, "saved"), (FORMATS / "2.script").read_bytes()
    replace_checkpoint(
        running, script, lambda record, _: checkpoints.seal(Keyring([SECRET_KEY]), script.id, record, saved)
    )
    running.release("saved")
    assert value_of(script.result()) == ["from before", "released saved"]


def test_a_snapshot_that_the_sandbox_refuses_ends_interrupted_with_its_steps(running):
    script, keyring = two_steps(running, "upgraded"), Keyring([SECRET_KEY])

    def of_another_version(record, sealed):
        state = msgspec.msgpack.decode(checkpoints.unseal(keyring, script.id, record, sealed))
        state["snapshot"] = (FORMATS / "pydantic-monty-1.6.snapshot").read_bytes()
        return checkpoints.seal(keyring, script.id, record, msgspec.msgpack.encode(state))

    replace_checkpoint(running, script, of_another_version)
    running.release("upgraded")
    with pytest.raises(toolq.Interrupted, match=r"refuses it .* 1 mcp__p__echo, line 1: completed; 2 mcp__p__wait"):
        script.result()
    assert script.state() == "interrupted"


def test_a_restored_script_is_interrupted(running, fleet):
    script = two_steps(running, "backed up")
    running.run("backup", backup := fleet.folder / "backup")
    running.release("backed up")
    fleet.run("restore", backup)
    assert fleet.client.get(script.id).state() == "interrupted"
    assert [step_of(fleet, script, number).state() for number in (1, 2)] == ["completed", "interrupted"]
    assert not keys_like(fleet.redis, f"{fleet.namespace}*checkpoint*")


def test_a_waiting_script_outlives_the_key_that_it_was_saved_under(running):
    script = two_steps(running, "rotated")
    running.script_worker.stop()
    assert running.on_vault(rotation.rotate, by="an operator", keys=f"{NEW_KEY},{SECRET_KEY}") >= 1
    start_script_worker(running, NEW_KEY)
    running.release("rotated")
    assert value_of(script.result()) == "released rotated"
    running.script_worker.stop()
    start_script_worker(running)


class TestWithLittleStorage:
    @pytest.fixture(scope="class")
    @staticmethod
    def short(tmp_path_factory, redis_server):
        retention = {"resultsMs": 1500, "keysMs": 1500, "maxBytes": 6_000_000}
        with Fleet(tmp_path_factory.mktemp("short"), redis_server) as shared:
            yield start_apart(shared, retention=retention)
            shared.check_logs()

    @staticmethod
    def is_forgotten(fleet, call):
        return fleet.on_link(read_record, call.id) is None

    def test_a_step_is_kept_past_retention_until_its_script_has_had_it(self, short):
        script = waiting_at(short, "kept", "(await call('mcp__p__wait', {'tag': 'kept'}))['text']")
        short.set_paused("server", "scripts", True)
        short.release("kept")
        step = step_of(short, script, 1)
        step.result()
        later = short.client.submit("mcp__p__echo")
        until(lambda: self.is_forgotten(short, later))
        short.set_paused("server", "scripts", False)
        assert value_of(script.result()) == "released kept"
        assert short.runs("kept") == 1
        until(lambda: self.is_forgotten(short, step))

    def test_a_worker_that_was_frozen_cannot_send_a_step_that_has_been_forgotten(self, short):
        saved_at = int(time.time() * 1000)
        call = short.client.submit("mcp__p__echo", {"tag": "stale"})
        until(lambda: self.is_forgotten(short, call))

        async def send_late(link):
            request = CallRequest(None, "mcp__p__echo", {"tag": "stale"}, id=call.id, parent="a script")
            prepared = await prepare(short.operator._client._backend.catalog, request)
            await submitting.submit(link, replace(prepared, as_step=submitting.AsStep(saved_at, True, 0)), None)

        with pytest.raises(toolq.BrokerUnavailable):
            short.on_link(send_late)
        assert short.runs("stale") == 1

    def test_saved_state_counts_in_the_budget(self, short):
        with pytest.raises(
            toolq.Overloaded, match=r"no room in retention.maxBytes.* 1 mcp__p__echo, line 2: never sent"
        ):
            run(short.client, "held = 'x' * 5_000_000\nawait call('mcp__p__echo')")


@pytest.mark.parametrize(
    ("env", "plugin", "advice"),
    [
        ({"TOOLQ_SECRET_KEY": ""}, "", "scripts need TOOLQ_SECRET_KEY"),
        ({}, "sys.modules['pydantic_monty'] = None", "pip install 'toolq[scripts]'"),
    ],
)
def test_a_worker_says_what_it_lacks_for_scripts(fleet, env, plugin, advice):
    (fleet.folder / "uninstall.py").write_text(f"import sys\n{plugin}\ndef setup(scope, config): pass")
    fleet.configure({}, scripts={}, plugins=[{"use": "uninstall:setup"}])
    fleet.start_worker(env=env)
    assert advice in fleet.wait_for_state("scripts", "disabled")["replicas"][0]["lastError"]
