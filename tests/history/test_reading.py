"""What happened to a call, from Redis, from the history and from both."""

import json
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

import toolq
from tests.support.harness import Fleet, puppet
from tests.support.histories import ask, caught_up, sql, trail
from tests.support.producers import USES_CELERY, producer
from tests.support.stored import delete_keys, redis_of
from tests.support.waiting import PATIENCE, until
from toolq_broker.history.reader import AmbiguousId, HistoryReader
from toolq_core.calls import CallFilter

pytestmark = USES_CELERY

AGENTS = {"default": {"allow": ["*"]}, "careful": {"allow": ["*"], "requireApproval": ["*"]}, "idle": {"allow": []}}
ON_A_CLUSTER_TOO = pytest.param("sqlite", marks=pytest.mark.cluster_too)
DECLINE = {"raw": '{"content":[{"type":"text","text":"card declined"}],"isError":true}'}


@pytest.fixture(scope="module", params=["sqlite", "postgresql", "none"])
def running(request, tmp_path_factory, redis_server):
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        urls = {"sqlite": f"sqlite:///{fleet.folder}/history.db", "none": None}
        fleet.history = (
            urls[request.param] if request.param in urls else request.getfixturevalue("postgres").new_database()
        )
        if request.param == "postgresql":
            fleet.env["TOOLQ_HISTORY_URL"] = fleet.history
        fleet.settings = {"agents": AGENTS, "history": {"url": "sqlite:///history.db"} if fleet.history else {}}
        yield fleet.start({"p": puppet()}, **fleet.settings)
        fleet.check_logs()


def only_on(*kinds):
    return pytest.mark.parametrize("running", kinds, indirect=True)


def forget(fleet, *ids):
    """As retention will. If there is a history, Redis's audit trail goes too."""
    if fleet.history:
        caught_up(fleet)
        for server in (None, "p"):
            for log in ("audit", "refusals"):
                redis_of(fleet, server).xtrim(f"{fleet.namespace}toolq:{log}", maxlen=0, approximate=False)
    for call_id in ids:
        assert delete_keys(fleet.redis, f"{fleet.namespace}*{call_id}")


def show(fleet, call_id):
    return ask(fleet, fleet.history, HistoryReader.show, call_id)


def find(fleet, limit=100, before=None, **wanted):
    return ask(fleet, fleet.history, HistoryReader.find, CallFilter(**wanted), limit, before)


def ids_of(fleet, **wanted):
    return [info.id for info in find(fleet, **wanted).calls]


def ended(call):
    until(lambda: call.state().final)
    return call


def events(story):
    return [each.event for each in story.timeline]


def test_a_call_is_the_same_after_redis_has_forgotten_it(running):
    call_id = running.client_of("shop").call("mcp__p__act", DECLINE, user="ann").call_id
    fresh = show(running, call_id)
    assert (fresh.info, fresh.result["isError"], fresh.is_in_redis) == (running.client.get(call_id).info(), True, True)
    forget(running, call_id)
    old = show(running, call_id[:13])
    assert (old.info, old.timeline, old.attempts) == (fresh.info, fresh.timeline, fresh.attempts)
    assert (old.result, old.is_in_redis, events(old)) == (None, False, ["accepted", "started", "completed"])


def test_the_command_shows_a_call_by_a_prefix(running):
    call_id = running.client_of("shop").call("mcp__p__act", DECLINE, user="ann").call_id
    forget(running, call_id)
    wanted = {"id": call_id, "agent": "shop", "user": "ann", "tool": "mcp__p__act", "state": "completed"}
    assert running.json("show", call_id[:8]).items() >= (wanted | {"code": None, "isError": True}).items()


@only_on("sqlite")
def test_asking_for_a_forgotten_result_points_to_the_command_that_still_answers(running):
    forget(running, call_id := running.client.call("mcp__p__echo").call_id)
    assert "`toolq show`" in running.run("result", call_id).stderr


@only_on("sqlite")
def test_a_word_finds_the_calls_of_the_tools_that_have_it(running):
    client = running.client_of("wordy")
    wanted, _ = client.call("mcp__p__echo"), client.call("mcp__p__act", DECLINE)
    [found] = running.json("calls", "--agent", "wordy", "--tool", "echo")["calls"]
    assert found["id"] == wanted.call_id


@only_on("sqlite")
def test_the_command_prints_all_of_an_open_call_as_text(running):
    call = running.client_of("careful").submit("mcp__p__echo", {"text": "\x1b[2J[red]"})
    until(lambda: call.state() == "held")
    text = running.run("show", call.id).stdout
    assert all(words in text for words in ("careful", "held", "\\u001b[2J[red]", f"toolq approve {call.id}"))
    call.cancel()


def test_the_story_says_who_decided_and_why(running):
    call = running.client_of("careful").submit("mcp__p__echo", {"amount": 5})
    until(lambda: call.state() == "held")
    assert (show(running, call.id).actions, show(running, call.id).arguments) == (
        ["approve", "deny", "cancel"],
        {"amount": 5},
    )
    call.approve(by="eve", reason="it is small")
    forget(running, ended(call).id)
    story = show(running, call.id)
    assert events(story) == ["accepted", "held", "call_approved", "started", "completed"]
    assert (story.info.decided_by, story.timeline[2].by, story.timeline[2].note) == ("eve", "eve", "it is small")


def test_each_attempt_is_there(running):
    call = ended(running.client.submit("mcp__p__crash_safely"))
    forget(running, call.id)
    story = show(running, call.id)
    assert [each.outcome for each in story.attempts] == ["cut_short", "cut_short", "failed"]
    assert all(each.worker == story.info.worker and each.started <= each.ended for each in story.attempts)
    assert story.error_text.startswith("The call failed in the server")


def test_a_retry_and_its_original_name_each_other(running):
    call = ended(running.client_of("retrier").submit("mcp__p__act", {"error": "no"}))
    again = ended(call.retry())
    forget(running, call.id, again.id)
    assert (show(running, call.id).info.retried_as, show(running, again.id).info.retry_of) == (again.id, call.id)
    assert [info.retried_as for info in find(running, agent="retrier").calls] == [None, again.id] * bool(
        running.history
    )


@only_on("postgresql")
def test_a_late_result_and_a_dismissal_outlast_the_record(running):
    call, [worker] = running.hold("late"), running.workers
    worker.send_signal(signal.SIGSTOP)
    running.release("late")
    ended(call)
    worker.send_signal(signal.SIGCONT)
    until(call.late_result)
    assert show(running, call.id).late_result["content"][0]["text"] == "released late"
    assert "interrupted: Its worker came back later" in running.run("show", call.id).stdout
    assert running.run("dismiss", call.id[:8], "--by", "eve").returncode == 0
    forget(running, call.id)
    story, [listed] = show(running, call.id), find(running, state=toolq.State.INTERRUPTED).calls
    assert events(story)[-3:] == ["interrupted", "late_result", "call_dismissed"]
    assert story.timeline[-3].note is None  # its code says no more than its state
    assert (listed, listed.has_late_result, listed.dismissed_by) == (story.info, True, "eve")
    running.wait_for("p")


def test_a_refused_call_is_shown_by_its_errors_id(running):
    with pytest.raises(toolq.Denied) as refusal:
        running.client_of("idle").call("mcp__p__echo", key="refused")
    story = show(running, refusal.value.call_id[:8])
    assert (story.info.code, events(story), story.actions) == ("denied", ["refused"], [])
    assert ids_of(running, key="refused") == [story.info.id] * bool(running.history)


def test_an_unknown_id_is_an_error(running):
    with pytest.raises(toolq.UnknownCall, match="call nobody's: the id is wrong"):
        show(running, "nobody's")


@only_on("sqlite")
def test_an_id_isnt_called_wrong_while_the_history_cant_be_searched(running):
    with pytest.raises(toolq.UnknownCall, match=r"Redis has no call old\. The history at .* can't be read"):
        ask(running, f"sqlite:///{running.folder}/away.db", HistoryReader.show, "old")


def test_an_ambiguous_prefix_names_the_calls_and_a_whole_id_wins(running):
    with producer(running) as app:
        for task_id in ("order-1", "order-10", "order-[2]*"):
            app.send_task("toolq.call", ["mcp__p__echo", {}], queue="toolq.p", task_id=task_id).get(PATIENCE)
    with pytest.raises(AmbiguousId, match=r"order-1, order-10, order-\[2\]\*"):
        show(running, "order")
    assert [show(running, given).info.id for given in ("order-1", "order-[")] == ["order-1", "order-[2]*"]
    assert ask(running, running.history, HistoryReader.resolve, "order-[", to_act=True) == "order-["


@only_on("sqlite")
def test_a_command_acts_on_a_prefix_only_if_it_is_long_enough(running):
    call = running.hold("by prefix")
    assert (running.run("cancel", call.id[:7]).returncode, call.state()) == (1, "running")
    assert (running.run("cancel", call.id[:8]).returncode, call.state()) == (0, "cancelled")
    assert running.json("result", call.id[:6])["id"] == call.id


def test_a_key_is_found_whoever_used_it_and_its_text_is_not_stored(running):
    callers = [("one", None), ("two", None), ("two", "ann")]
    ids = [running.client_of(agent).call("mcp__p__echo", key="refund-17", user=user).call_id for agent, user in callers]
    running.client.call("mcp__p__echo", key="refund-18")
    if running.history:
        forget(running, *ids)
        assert "refund-17" not in str(sql(running.history, "SELECT * FROM toolq_entries"))
    assert sorted(ids_of(running, key="refund-17")) == sorted(ids)
    assert [each["id"] for each in running.json("calls", "--key", "refund-17", "--user", "ann")["calls"]] == ids[2:]


@only_on(ON_A_CLUSTER_TOO, "postgresql", "none")
def test_pages_join_open_calls_and_ended_ones(running):
    client, ids = running.client_of("pager"), []
    for number in range(9):
        is_open = number % 3 == 1
        call = client.submit("mcp__p__wait" if is_open else "mcp__p__echo", {"tag": "paged"})
        ids.append(call.id if is_open else ended(call).id)
        if number == 3 and running.history:
            forget(running, ids[0], ids[2])
    pages = [find(running, 4, agent="pager")]
    while pages[-1].next:
        pages.append(find(running, 4, pages[-1].next, agent="pager"))
    found = [info for page in pages for info in page.calls]
    assert ([len(page.calls) for page in pages], {info.id for info in found}) == ([4, 4, 1], set(ids))
    assert [info.created for info in found] == sorted((info.created for info in found), reverse=True)
    assert set(ids_of(running, agent="pager", tool="*wait")) == set(ids[1::3])
    running.release("paged")


@only_on("sqlite")
def test_a_listed_call_has_its_message_while_redis_has_it(running):
    ended(running.client_of("worded").submit("mcp__p__act", {"error": "out of stock"}))
    caught_up(running)
    assert "out of stock" in running.json("calls", "--agent", "worded", "--code", "server_error")["calls"][0]["message"]


@only_on("sqlite", "postgresql")
def test_payloads_and_messages_are_kept_only_by_the_opt_ins(running):
    def call_twice(secret):
        ids = [running.client.call("mcp__p__echo", {"secret": secret}).call_id]
        ids.append(ended(running.client.submit("mcp__p__act", {"error": secret})).id)
        forget(running, *ids)
        return [show(running, call_id) for call_id in ids]

    def reconfigure(**audit):
        running.configure({"p": puppet()}, **running.settings, audit=audit)
        until(
            lambda: (
                bool(redis_of(running, "p").hget(f"{running.namespace}toolq:policy", "audit_results")) == bool(audit)
            )
        )

    call_twice("hunter2")
    assert "hunter2" not in str(sql(running.history, "SELECT * FROM toolq_entries"))
    reconfigure(arguments=True, results=True)
    done, failed = call_twice(secret := "open\0sesame")
    reconfigure()
    assert done.arguments == done.result["structuredContent"]["arguments"] == {"secret": secret}
    assert "sesame" in failed.info.message


@only_on(ON_A_CLUSTER_TOO, "postgresql")
def test_the_trail_is_the_same_from_the_history_as_from_redis(running):
    caught_up(running)
    running.set_paused("agent", "somebody", True)
    start = running.audit(type="paused")[-1]["time"]
    for agent in ("shop", "idle", "shop"):
        with suppress(toolq.Denied):
            running.client_of(agent).call("mcp__p__act", DECLINE, key=f"same {start}" * (agent == "idle") or None)
    running.set_paused("agent", "somebody", False)
    in_redis = [entry | {"cursor": None} for entry in running.audit() if entry["time"] >= start and "id" in entry]
    forget(running)
    stored = [entry for entry in trail(running, running.history, since=start) if entry["time"] >= start]
    assert sorted(map(sorted_json, in_redis)) == sorted(sorted_json(entry | {"cursor": None}) for entry in stored)
    assert trail(running, running.history, after=stored[1]["cursor"]) == stored[2:]
    assert len(trail(running, running.history, since=start, agent="shop", tool="*a[c]t", tool_errors=True)) == 2


def sorted_json(entry):
    return json.dumps(entry, sort_keys=True)


@only_on("sqlite")
def test_a_shipper_follows_from_the_history_into_redis(running):
    first = running.client_of("shipped").call("mcp__p__echo").call_id
    forget(running)
    shipper = running.spawn("audit", "--json", "--follow", "--agent", "shipped")
    until(lambda: first in shipper.log)
    second = running.client_of("shipped").call("mcp__p__echo").call_id
    until(lambda: second in shipper.log and shipper.log.endswith("\n"))
    assert [json.loads(line)["id"] for line in shipper.log.splitlines()] == [first, second]
    shipper.kill()


@only_on("postgresql")
def test_a_command_without_the_password_says_so_and_shows_what_redis_has(running):
    call_id = running.client.call("mcp__p__echo").call_id
    done = running.run("show", call_id, env={"TOOLQ_HISTORY_URL": ""})
    assert (done.returncode, "completed" in done.stdout) == (0, True)
    assert all(words in done.stderr for words in ("set TOOLQ_HISTORY_URL", "only what Redis holds"))
    refused = running.run("retry", call_id[:8], env={"TOOLQ_HISTORY_URL": ""})
    assert (refused.returncode, "Give the whole id" in refused.stderr) == (2, True)


@only_on("postgresql")
def test_with_redis_away_the_history_still_answers(running):
    call_id = running.client.call("mcp__p__echo").call_id
    caught_up(running)
    done = running.run("show", call_id[:8], env={"TOOLQ_REDIS_URL": f"unix://{running.folder}/no.sock"})
    assert (call_id in done.stdout, "only what the history holds" in done.stderr) == (True, True)


@pytest.mark.exhaustive
@only_on("sqlite")
def test_sqlalchemy_is_loaded_only_to_read_the_history(running):
    call_id = running.client.call("mcp__p__echo").call_id
    program = f"""import sys, toolq, toolq_cli.main, toolq_worker.celery.worker, toolq_gateway.service
for command in ["status"], ["result", {call_id!r}], ["show", {call_id!r}]:
    toolq_cli.main.app(command, standalone_mode=False)
    print("sqlalchemy" in sys.modules, file=sys.stderr)"""
    done = subprocess.run([sys.executable, "-c", program], env=running.env, capture_output=True, text=True)
    assert done.stderr.split() == ["False", "False", "True"]
