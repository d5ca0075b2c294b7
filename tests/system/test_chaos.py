"""One round of `make chaos`."""

import re
import subprocess
import sys

import pytest

from tests.support.harness import ROOT, default_redis_program


def chaos(*flags):
    default_redis_program()  # installed now, if need be: the run has no network
    done = subprocess.run(
        [sys.executable, "-m", "tests.chaos", "--calls", "3000", *flags], cwd=ROOT, capture_output=True, text=True
    )
    print(done.stdout, done.stderr)
    return done


def test_the_guarantees_hold():
    done = chaos()
    assert done.returncode == 0
    assert "'interrupted': " in done.stdout, "no fault hit a call"
    assert re.search(r"handed over: [1-9]", done.stdout)
    assert re.search(r"Scripts that completed.*: [1-9]", done.stdout)


@pytest.mark.exhaustive
def test_they_hold_on_a_cluster():
    assert chaos("--cluster").returncode == 0


@pytest.mark.exhaustive
def test_they_hold_through_a_planned_failover_and_a_masters_death():
    done = chaos("--sentinel", "alone", "--calls", "1")
    assert done.returncode == 0
    assert re.search(r"'planned failover': [1-9]", done.stdout)
    assert re.search(r"'kill master': [1-9]", done.stdout)


@pytest.mark.exhaustive
def test_the_check_fails_without_the_claim():
    done = chaos("--without-claim")
    assert done.returncode == 1
    assert re.search(r"[1-9]\d*  unrepeatable calls that ran twice", done.stdout)
