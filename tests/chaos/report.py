"""What a run prints about itself."""

import psutil

from tests.chaos.callers import CALLERS, STEPS_ON

_COLUMNS = ("calls", "completed", "for a user", "with a key")
_CASES_SHOWN = 5


def print_progress(seconds, accounts, faults):
    calls = f"{accounts.ended:,} calls, {accounts.ended / seconds:,.0f} a second"
    memory = f"{psutil.Process().memory_info().rss / 1e6:.0f} MB in this process"
    print(f"After {seconds:.0f} s: {calls}, {faults.done.total()} faults, {memory}", flush=True)


def print_summary(seed, seconds, accounts, callers, faults):
    print(f"Seed {seed}: {accounts.ended} calls in {seconds:.0f} s, {dict(accounts.endings)}")
    print(f"{'Caller':24}", *(f"{column:>11}" for column in _COLUMNS))
    for caller in CALLERS:
        print(f"{caller:24}", *(f"{accounts.by_caller[caller][column]:11}" for column in _COLUMNS))
    print(f"Faults, {faults.done.total()} in all: {dict(faults.done)}")
    print(f"Faults that the harness failed to inflict: {dict(faults.missed)}")
    for part in faults.unmended:
        print(f"The harness failed to mend {part}, which had no more faults after that")
    print(f"Repeatable calls that ran again: {accounts.ran_again}")
    print(f"Calls that were handed over: {callers.handed_over}")
    print(f"Scripts that completed, each with {len(STEPS_ON)} of those calls: {callers.scripts}")
    print(f"Submits of unknown outcome, {callers.unanswered.total()} in all: {dict(callers.unanswered)}")
    print(f"Submits that were refused or not found, and aren't among the calls: {accounts.not_accepted}", flush=True)


def never_happened(accounts, faults):
    return {
        "kinds of caller with no completed call, or none for a user": [
            caller
            for caller in CALLERS
            if not (accounts.by_caller[caller]["completed"] and accounts.by_caller[caller]["for a user"])
        ],
        "kinds of fault that never happened": faults.never_done,
    }


def print_verdict(broken):
    for promise, cases in broken.items():
        print(f"{len(cases):6}  {promise}", *list(cases)[:_CASES_SHOWN], sep="\n        ")
