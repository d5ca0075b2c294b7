"""Plain Celery producers, and the ways in which stock Celery would lose or repeat their work."""

import base64
import json
import subprocess
import sys
import time
import uuid

import msgspec
import psutil
import pytest
from celery import chain, chord, group
from celery.exceptions import TaskRevokedError

import toolq
from tests.support.harness import DURABLE, Fleet, RedisServer, puppet
from tests.support.producers import USES_CELERY, producer
from tests.support.programs import NODE, NODE_PROJECT
from tests.support.stored import changing, record_key, redis_of
from tests.support.waiting import PATIENCE, until

pytestmark = USES_CELERY


@pytest.fixture(scope="module")
def servers():
    return {"p": puppet(), "narrow": puppet(concurrency=1)}


@pytest.fixture
def app(running):
    with producer(running) as app:
        yield app


def send(app, tool="echo", arguments=None, server="p", kwargs=None, **options):
    args = [f"mcp__{server}__{tool}", {} if arguments is None else arguments]
    return app.send_task("toolq.call", args, kwargs, queue=f"toolq.{server}", **options)


def step(app, tag, tool="echo"):
    return toolq.celery.signature(f"mcp__p__{tool}", {"tag": tag}, app=app)


def tag_of(result):
    return result["structuredContent"]["arguments"]["tag"]


def test_producers_with_no_toolq_code(tmp_path, redis_server):
    program = f"""
import sys, celery
app = celery.Celery(broker={redis_server.celery.url!r}, backend={redis_server.celery.url!r})
task = app.send_task("toolq.call", args=["mcp__p__echo", {{"from": "python"}}], queue="toolq.p")
print(task.get()["content"][0]["text"])
assert "toolq" not in sys.modules
"""

    def from_node(tool):
        command = [NODE, NODE_PROJECT / "producer.js", redis_server.celery.url, "toolq.p", tool, '{"from": "node"}']
        return json.loads(subprocess.check_output(command, timeout=PATIENCE))

    with Fleet(tmp_path, redis_server, namespace="") as fleet:
        fleet.start({"p": puppet()})
        assert subprocess.check_output([sys.executable, "-c", program], timeout=PATIENCE) == b'{"from": "python"}\n'
        assert from_node("mcp__p__echo")["result"]["content"][0]["text"] == '{"from": "node"}'
        failure = from_node("mcp__p__typed")
        assert (failure["status"], failure["error"][0].split(":")[0]) == ("FAILURE", "invalid_arguments")


def test_a_task_is_a_call(running, app):
    revivable = {"k": {"__type__": "x", "__value__": 1}}
    task = toolq.celery.signature("mcp__p__act", revivable, agent="celery", app=app).delay()
    assert task.get(PATIENCE) == running.client.get(task.id).result().raw
    assert [info.id for info in running.client.calls(agent="celery")] == [task.id]
    assert running.journal("tools/call")[-1]["params"]["arguments"] == revivable


@pytest.mark.plain_only("on a Cluster, Celery's Redis gets the outcomes of Celery's own tasks only")
def test_a_call_is_a_task(running, app):
    assert app.AsyncResult(running.client.submit("mcp__p__echo").id).get(PATIENCE)["content"][0]["text"] == "{}"


def test_a_worker_refuses_to_consume_a_queue_that_is_no_servers(running, app, redis_server):
    app.send_task("toolq.call", ["mcp__p__echo", {}], queue="other")
    [reply] = until(lambda: app.control.add_consumer("other", reply=True, limit=1))
    assert "only its servers' queues" in next(iter(reply.values()))["error"]
    assert tag_of(send(app, arguments={"tag": "goes on"}).get(PATIENCE)) == "goes on"
    assert redis_server.celery.client.llen(f"{running.namespace}other") == 1


def test_a_signature_refuses_an_unusable_agent(app):
    with pytest.raises(toolq.InvalidArguments, match="The agent must be"):
        toolq.celery.signature("mcp__p__echo", agent="", app=app)


def test_the_first_protocol(app):
    app.conf.task_protocol = 1
    assert tag_of(send(app, arguments={"tag": "old"}).get(PATIENCE)) == "old"


def test_a_result_too_large_for_pub_sub_still_arrives(running, app):
    task = send(app, "act", {"size": 40_000_000})
    assert len(task.get(PATIENCE)["content"][0]["text"]) == 40_000_000
    assert len(running.client.get(task.id).result().content[0]["text"]) == 40_000_000
    task.forget()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tool": "ecko"}, "unknown_tool: .*Did you mean mcp__p__echo"),
        ({"tool": "typed"}, "invalid_arguments: "),
        ({"kwargs": {"agnet": "x"}}, "invalid_arguments: .*'agnet'"),
        ({"arguments": {"text": "x" * 9_000_000}}, "too_large: "),
        ({"tool": "wait", "arguments": {"tag": "x"}, "kwargs": {"timeout": 0.1}}, "timeout: .*may have run"),
        ({"tool": "wait", "arguments": {"tag": "x"}, "time_limit": 0.1}, "timeout: "),
        ({"tool": "crash"}, "interrupted: .*may have run"),
        ({"countdown": 60, "expires": 0.3}, "expired: "),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_failure_has_its_code_in_its_message(app, options, words):
    task = send(app, **options)
    with pytest.raises(Exception, match=words):
        task.get(PATIENCE)
    assert task.state == "FAILURE"


def test_countdown_waits_in_redis(running, app):
    sent_at = time.time()
    task = send(app, arguments={"tag": "later"}, countdown=2)
    until(lambda: task.id in [info.id for info in running.client.calls(state="scheduled")] or task.ready())
    task.get(PATIENCE)
    [run] = [each for each in running.journal("tools/call") if each["params"]["arguments"].get("tag") == "later"]
    assert run["time"] >= sent_at + 1.99


def test_priorities(running, app):
    running.hold("ahead", "mcp__narrow__wait")
    tasks = [send(app, arguments={"tag": f"priority{n}"}, server="narrow", priority=n) for n in (9, 3, 0, 6)]
    if running.celery_url != running.url:  # a take can't see the messages that are still in another Redis
        until(lambda: len(running.client.calls(state="queued")) == 4)
    running.release("ahead")
    for task in tasks:
        task.get(PATIENCE)
    tags = [entry["params"]["arguments"].get("tag", "") for entry in running.journal("tools/call")]
    assert [tag[-1] for tag in tags if tag.startswith("priority")] == list("0369")


def test_a_chords_body_may_be_a_chain(app):
    body = chain(step(app, "body's first"), step(app, "body's last"), app=app)
    assert tag_of(chord([step(app, "before a chain")], body, app=app)().get(PATIENCE)) == "body's last"


@pytest.mark.cluster_too
def test_groups_chains_and_chords(running, app):
    assert list(map(tag_of, group([step(app, f"g{n}") for n in range(5)], app=app)().get(PATIENCE))) == [
        f"g{n}" for n in range(5)
    ]
    workflow = chain(
        step(app, "w-first"),
        chord([step(app, "w-part"), step(app, "w-part")], step(app, "w-body"), app=app),
        step(app, "w-last"),
        app=app,
    )
    assert tag_of(workflow().get(PATIENCE)) == "w-last"
    tags = [entry["params"]["arguments"].get("tag", "") for entry in running.journal("tools/call")]
    assert [tag for tag in tags if tag.startswith("w-")] == ["w-first", "w-part", "w-part", "w-body", "w-last"]


def test_another_apps_task_gets_the_result(running, app, redis_server):
    (step(app, "handed") | app.signature("theirs.summarize", queue="theirs")).apply_async()
    message = json.loads(until(lambda: redis_server.celery.client.rpop(f"{running.namespace}theirs")))
    assert tag_of(json.loads(base64.b64decode(message["body"]))[0][0]) == "handed"


def test_a_failure_stops_a_workflow_and_calls_its_error_callbacks(running, app):
    failing = step(app, "bad", "typed")
    failing.link(step(app, "unreached"))
    failing.link_error(step(app, "errback"))
    with pytest.raises(Exception, match="invalid_arguments"):
        chain(failing, step(app, "unreached"), app=app)().get(PATIENCE)
    with pytest.raises(Exception, match="invalid_arguments"):
        chord([step(app, "fine"), step(app, "bad", "typed")], step(app, "unreached"), app=app)().get(PATIENCE)
    until(lambda: running.runs("errback"))
    assert running.runs("unreached") == 0


def test_recovery_sends_the_sequel_of_a_call_whose_worker_died(fleet):
    with producer(fleet.start({"p": puppet()})) as app:
        first = step(app, "first", "wait")
        first.link_error(step(app, "errback"))
        workflow = chain(first, step(app, "unreached"), app=app)()
        until(lambda: fleet.runs("first"))
        fleet.workers[0].kill()
        with pytest.raises(Exception, match="interrupted"):
            workflow.get(PATIENCE)
        fleet.start_worker()
        until(lambda: fleet.runs("errback"))


def test_a_continuation_that_is_sent_again_runs_none_of_its_calls_twice(running, app):
    def steps(*tags):
        return [step(app, f"resent {tag}") for tag in tags]

    first = step(app, "resent first", "wait")
    for linked in (*steps("a"), group(steps("b", "c")), chain(*steps("d", "e")), chord(steps("f", "g"), *steps("h"))):
        first.link(linked)
    task = first.delay()
    redis, outbox = redis_of(running, "p"), f"{running.namespace}toolq:sequels"
    payload = f"{running.namespace}toolq:payload:continuation:{task.id}"
    continuation = until(lambda: redis.get(payload))
    running.release("resent first")
    until(lambda: all(running.runs(f"resent {tag}") for tag in "abcdefgh") and not redis.zcard(outbox))
    # As it would be if its sender had died before saying so.
    redis.set(payload, continuation)
    redis.execute_command(*changing(record_key(running, task.id), apart={"continuation": len(continuation)}))
    redis.zadd(outbox, {task.id: 0})
    until(lambda: not redis.zcard(outbox))
    chain(*steps("later", "last"), app=app)().get(PATIENCE)
    assert [running.runs(f"resent {tag}") for tag in "abcdefgh"] == [1] * 8


@pytest.mark.exhaustive
def test_another_apps_variables_dont_divert_a_worker(fleet):
    names = ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND")
    fleet.env |= {f"CELERY_{name}": fleet.celery_url.replace("/0", "/9") for name in names}
    with producer(fleet.start({"p": puppet()})) as app:
        assert (
            tag_of(chord([step(app, "part"), step(app, "part")], step(app, "body"), app=app)().get(PATIENCE)) == "body"
        )
        until(lambda: app.control.ping(limit=1))


def test_a_task_that_repeats_a_key_may_have_run_and_is_retried_with_that_keys_call(running, app):
    def repeat():
        task = send(app, "wait", {"tag": "shared key"}, kwargs={"key": "shared"})
        until(lambda: redis_of(running, "p").exists(record_key(running, task.id)))
        return running.client.get(task.id)

    original = running.hold("shared key", key="shared")
    follower, cancelled = repeat(), repeat()
    assert (cancelled.cancel(), cancelled.info().may_have_run) == (True, True)
    running.client.submit("mcp__p__crash")
    until(lambda: follower.state() == "interrupted")
    running.release("shared key")
    assert (again := follower.retry()).id == original.retry().id
    assert (again.result().text, running.runs("shared key")) == ("released shared key", 2)
    redis_of(running, "p").delete(record_key(running, original.id))
    too_late = repeat()
    assert (too_late.info().code, too_late.info().may_have_run) == ("expired", True)
    with pytest.raises(toolq.UnknownCall):
        too_late.retry()


def test_an_id_that_is_used_again_just_after_retention_keeps_its_new_record(running, app):
    (task := send(app)).get(PATIENCE)
    redis, own = redis_of(running, "p"), f"{running.namespace}toolq:"
    redis.delete(record_key(running, task.id), f"{running.namespace}celery-task-meta-{task.id}")
    send(app, "wait", {"tag": "reused"}, task_id=task.id)
    until(lambda: running.runs("reused"))
    # The entry of the first call, with its time set back: a time, a size, and two lists of ids.
    entry = b"".join(map(msgspec.msgpack.encode, (0, 0, [], [task.id])))
    redis.lpush(f"{own}retained:results:", entry)
    redis.zadd(f"{own}oldest:results", {"": 0})
    until(lambda: redis.lindex(f"{own}retained:results:", 0) != entry)
    running.release("reused")
    assert running.client.get(task.id).result().text == "released reused"


def test_an_empty_key_isnt_taken_for_none(app):
    with pytest.raises(Exception, match="idempotency key"):
        toolq.celery.signature("mcp__p__echo", key="", app=app).delay().get(PATIENCE)


def test_tasks_with_one_key_run_once_and_all_get_its_result(running, app):
    tasks = [send(app, "wait", {"tag": "keyed"}, kwargs={"key": "k"}) for _ in range(20)]
    conflicting = send(app, "wait", {"tag": "other"}, kwargs={"key": "k"})
    with pytest.raises(Exception, match="key_conflict"):
        conflicting.get(PATIENCE)
    running.release("keyed")
    assert {task.get(PATIENCE)["content"][0]["text"] for task in tasks} == {"released keyed"}
    assert running.client.submit("mcp__p__wait", {"tag": "keyed"}, key="k").id == tasks[0].id
    assert running.runs("keyed") == 1


def test_a_message_sent_twice_is_one_call(running, app):
    task_id = str(uuid.uuid4())
    for _ in range(3):
        send(app, arguments={"tag": "twice"}, task_id=task_id).get(PATIENCE)
    send(app).get(PATIENCE)
    assert running.runs("twice") == 1


def test_revoke(running, app):
    waiting = send(app, "wait", {"tag": "revoked"}, server="narrow")
    until(lambda: running.runs("revoked"))
    started = running.client.get(waiting.id)
    unadopted = send(app, arguments={"tag": "never"}, server="narrow")
    scheduled = send(app, arguments={"tag": "never"}, countdown=600)
    finished = send(app)
    finished.get(PATIENCE)
    app.control.revoke([started.id, unadopted.id, scheduled.id, finished.id])
    # Ids are revoked in order, and the registry may or may not have given the waiting message a record by then.
    until(lambda: scheduled.state == "REVOKED")
    assert started.state() == "running"
    app.control.revoke(started.id, terminate=True)
    for task in (waiting, unadopted, scheduled):
        with pytest.raises(TaskRevokedError):
            task.get(PATIENCE)
    assert (app.AsyncResult(finished.id).state, running.runs("never")) == ("SUCCESS", 0)


@pytest.mark.exhaustive
@pytest.mark.cluster_too
def test_with_no_worker_messages_get_records_and_can_be_revoked_or_expire(fleet):
    fleet.configure({"p": puppet(), "impatient": puppet(queueTimeoutMs=300), "short": puppet(maxQueued=1)})
    fleet.start_registry()
    with producer(fleet) as app:
        revoked, kept = (send(app, arguments={"tag": tag}) for tag in ("never", "kept"))
        for task, code in [
            (send(app, server="impatient"), "expired"),
            (send(app, server="typo", expires=0.3), "expired"),
            ([send(app, server="short") for _ in range(2)][1], "overloaded"),
        ]:
            with pytest.raises(Exception, match=code):
                task.get(PATIENCE)
        assert fleet.client.get(kept.id).state() == "queued"
        revoked.revoke()
        with pytest.raises(TaskRevokedError):
            revoked.get(PATIENCE)
        fleet.start_worker()
        assert tag_of(kept.get(PATIENCE)) == "kept"
    assert fleet.runs("never") == 0


@pytest.mark.exhaustive
def test_messages_behind_a_busy_worker_meet_the_queues_limits(fleet, redis_server):
    fleet.start({"p": puppet(concurrency=1, maxQueued=1500)}).hold("ahead")
    redis_server.celery.client.lpush(f"{fleet.namespace}toolq.p", *(envelope(id=f"m{n}") for n in range(3000)))
    until(lambda: fleet.server("p")["queued"] == 1500)
    assert (fleet.client.get("m1499").state(), fleet.client.get("m1500").info().code) == ("queued", "overloaded")


def test_inspecting_the_config_leaves_no_descriptors_open(running, app):
    """Flower does so whenever a server restarts."""
    inspect = app.control.inspect(timeout=PATIENCE, limit=1)
    [stats] = inspect.stats().values()
    worker = psutil.Process(stats["pid"])
    before = worker.num_fds()
    for _ in range(10):
        [settings] = inspect.conf().values()
        assert "broker_url" in settings
    assert worker.num_fds() < before + 10


def test_a_worker_with_an_active_call_outlives_a_restart_of_celerys_redis(tmp_path):
    def active_ids():
        with app.connection_for_write() as connection:  # one from the pool wouldn't outlive the restart
            replies = app.control.inspect(timeout=1, limit=1, connection=connection).active()
        return [task["id"] for tasks in (replies or {}).values() for task in tasks]

    with RedisServer(tmp_path, *DURABLE) as redis, Fleet(tmp_path, redis) as fleet, producer(fleet) as app:
        call = fleet.start({"p": puppet()}).hold("active")
        until(active_ids)
        redis.kill()
        redis.start()
        assert until(active_ids) == [call.id]
        fleet.check_logs()


def test_inspect_and_control(running, app):
    call = running.hold("inspected")
    inspect = app.control.inspect(timeout=PATIENCE, limit=1)
    [active] = until(lambda: [task for task in next(iter(inspect.active().values())) if task["id"] == call.id])
    assert active["name"] == "mcp__p__wait"
    assert "inspected" not in json.dumps(active)
    assert {queue["name"] for queue in next(iter(inspect.active_queues().values()))} == {"toolq.p", "toolq.narrow"}
    assert next(iter(inspect.stats().values()))["pool"]["max-concurrency"] == 65
    app.control.cancel_consumer("toolq.narrow", reply=True, limit=1, timeout=PATIENCE)
    until(lambda: len(next(iter(inspect.active_queues().values()))) == 1)
    with pytest.raises(toolq.Expired):
        running.client.call("mcp__narrow__echo", queue_timeout=0.3)
    app.control.add_consumer("toolq.narrow")
    assert not running.client.call("mcp__narrow__echo").is_error


def test_celerys_shutdown_drains(fleet):
    with producer(fleet.start({"p": puppet()})) as app:
        call = fleet.hold("last")
        until(lambda: app.control.ping(limit=1))
        app.control.shutdown()
        fleet.wait_for_state("p", "draining")
        fleet.release("last")
        assert (call.result().text, fleet.workers[0].wait(PATIENCE)) == ("released last", 0)


def envelope(body='[["mcp__p__echo", {}], {}, {}]', **headers):
    return json.dumps({"body": body, "content-type": "application/json", "headers": {"task": "toolq.call", **headers}})


def test_malformed_messages_are_set_aside_and_harm_nothing(fleet, redis_server):
    fleet.start({"p": puppet()})
    hopeless = ["not json", b"\xff\xfe", "[1]", "", envelope(), envelope(id=7), "[" * 100_000]
    identified = {
        "body-1": envelope("[1]", id="body-1"),
        "undecodable": envelope("{{{", id="undecodable"),
        "other-task": envelope(id="other-task", task="os.system"),
        "bad-eta": envelope(id="bad-eta", eta="soon"),
        "pickle": envelope(id="pickle").replace("application/json", "application/x-python-serialize"),
    }
    tolerated = {
        "bare": envelope(id="bare"),
        "null-kwargs": envelope('[["mcp__p__echo", {}], null, null]', id="null-kwargs"),
    }
    queue = f"{fleet.namespace}toolq.p"
    redis_server.celery.client.lpush(queue, *hopeless, *identified.values(), *tolerated.values())
    assert not fleet.client.call("mcp__p__echo").is_error
    assert {fleet.client.get(name).result().text for name in tolerated} == {"{}"}
    for name in identified:
        with pytest.raises(toolq.InvalidArguments, match="malformed"):
            fleet.client.get(name).result()
    assert fleet.status()["malformed"] == len(hopeless) + len(identified)
    redis_server.celery.client.lpush(queue, *(f"junk {n}" for n in range(1000)))
    assert not fleet.client.call("mcp__p__echo").is_error
    assert "Malformed messages set aside: 200. The last: The Celery message is malformed" in fleet.run("status").stdout
    assert fleet.workers[0].poll() is None
