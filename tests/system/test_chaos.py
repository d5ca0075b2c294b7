"""`make chaos`, until it has had each of its faults once, and the harness's own checks."""

import random
import re
import subprocess
import sys
from ast import literal_eval
from contextlib import closing

import pytest

import toolq
from tests.chaos import accounts, faults
from tests.chaos.callers import CALLERS, as_outcome
from tests.chaos.parts import ClusterStore
from tests.support.cluster import Cluster
from tests.support.harness import ROOT, default_redis_program

WHOLE_RUN = pytest.mark.timeout(400)


def chaos(folder, *flags):
    default_redis_program()  # installed now, if need be: the run has no network
    command = [sys.executable, "-m", "tests.chaos", "--calls", "3000", "--in-flight", "200", "--folder", folder, *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done


def faults_in(done):
    counts = literal_eval(re.search(r"^Faults, \d+ in all: (.*)", done.stdout, re.MULTILINE)[1])
    return {name for name, count in counts.items() if count}


@WHOLE_RUN
def test_the_guarantees_hold(tmp_path):
    done = chaos(tmp_path)
    assert done.returncode == 0
    assert "'interrupted': " in done.stdout, "no fault hit a call"
    assert re.search(r"handed over: [1-9]", done.stdout)
    assert all(re.search(rf"^{caller} +[1-9]", done.stdout, re.MULTILINE) for caller in CALLERS)
    assert faults_in(done) >= {"kill worker", "kill gateway", "restart gateway", "restart Redis"}
    assert not list(tmp_path.iterdir())


@WHOLE_RUN
def test_they_hold_on_a_cluster_whose_masters_change_and_whose_slots_move(tmp_path):
    done = chaos(tmp_path, "--cluster")
    assert done.returncode == 0
    assert faults_in(done) >= {"planned failover", "kill master", "move busy slot", "move catalog's slot"}


@WHOLE_RUN
@pytest.mark.exhaustive
def test_they_hold_through_a_planned_failover_and_a_masters_death(tmp_path):
    done = chaos(tmp_path, "--sentinel", "alone", "--calls", "1")
    assert done.returncode == 0
    assert faults_in(done) == {"planned failover", "kill master"}


@WHOLE_RUN
@pytest.mark.exhaustive
def test_without_the_claim_it_fails_and_keeps_the_evidence(tmp_path):
    done = chaos(tmp_path, "--without-claim")
    assert done.returncode == 1
    assert re.search(r"[1-9]\d*  unrepeatable calls that ran twice", done.stdout)
    assert done.stdout.count("it ran under the worker") >= 2
    assert list(tmp_path.glob("*/worker-0.log"))


@pytest.mark.exhaustive
def test_a_move_that_the_harness_broke_off_is_finished(tmp_path):
    with Cluster(tmp_path, replicas=1) as cluster:
        source = cluster.master_of("{tag}")
        source.client.mset({f"{{tag}}{number}": number for number in range(10)})
        target = next(node for node in cluster.masters if node is not source)
        with pytest.raises(TimeoutError), cluster.slot_half_moved("{tag}", target):
            raise TimeoutError
        ClusterStore(cluster, [], []).mend()
        assert cluster.master_of("{tag}").client.dbsize() == 10


def result(text):
    return as_outcome({"error": None, "text": text})


@pytest.mark.parametrize(
    ("number", "outcome", "runs", "promises"),
    [
        (1, result("1"), 1, []),
        (1, toolq.Interrupted("", may_have_run=True), 1, []),
        (0, result("0"), 3, []),
        (1, result("1"), 2, [accounts.RAN_TWICE]),
        (0, result("0"), 4, [accounts.RAN_TOO_OFTEN]),
        (1, result("1"), 0, [accounts.NOT_IN_LEDGER]),
        (1, result("2"), 1, [accounts.WRONG_RESULT]),
        (1, toolq.Interrupted(""), 1, [accounts.RAN_UNANNOUNCED]),
        (1, toolq.UnknownCall("", may_have_run=True), 0, [accounts.UNEXPLAINED]),
        (0, toolq.Interrupted("", may_have_run=True), 1, [accounts.UNEXPLAINED]),
    ],
)
def test_the_accounts_name_the_promise_that_a_call_breaks(tmp_path, number, outcome, runs, promises):
    with closing(accounts.Accounts(tmp_path)) as books:
        calls = [books.begin("a caller", "a server") for _ in range(2)]
        (tmp_path / "ledger").write_text(f"{number} 0.0 1\n" * runs)
        books.end(calls[number], outcome)
        books.check()
    assert [promise for promise, numbers in books.broken.items() if numbers] == promises


def test_a_call_that_was_not_accepted_may_not_run_later(tmp_path):
    with closing(accounts.Accounts(tmp_path)) as books, (tmp_path / "ledger").open("a", buffering=1) as ledger:
        books.end_unaccepted(books.begin("a caller", "a server"), toolq.BrokerUnavailable("", may_have_run=True))
        books.check()
        assert not any(books.broken.values())
        ledger.write("0 0.0 1\n")
        books.check()
    assert list(books.broken[accounts.RAN_UNANNOUNCED]) == [0]


class Elusive:
    """A part that the harness can freeze, and always fails to kill."""

    def freeze(self, seconds):
        pass

    def kill(self, seconds):
        raise ProcessLookupError

    def mend(self):
        pass


def test_a_fault_that_the_harness_misses_ends_no_run_and_is_not_counted(tmp_path):
    targets = [({"freeze": "freeze", "kill": "kill"}, [Elusive()])]
    schedule = faults.Faults(targets, random.Random(1), tmp_path / "faults", pauses=(0, 0.01))
    schedule.run(is_enough=lambda: schedule.has_tried_all, is_spared=lambda part: False)
    assert schedule.done["freeze"] > 1
    assert schedule.never_done == ["kill"]
