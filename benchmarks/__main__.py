"""`python -m benchmarks [NAME]…` prints the figures, and exits with 1 if one misses its target."""

import importlib
import operator
import sys
import tempfile
from pathlib import Path

import uvloop

from benchmarks import chart

# `soak` takes 20 minutes, and runs only if it is named.
NAMES = (
    "calls",
    "http_client",
    "gateway",
    "large",
    "startup",
    "memory",
    "fairness",
    "neighbours",
    "users",
    "workers",
    "recovery",
    "backlog",
    "storage",
    "cluster",
    "replicas",
    "stalls",
    "catalog",
    "skills",
    "slow_catalog",
    "upgrade",
    "backup",
    "history",
)
COMPARISONS = {">=": operator.ge, "<=": operator.le}

missed = False
for name in sys.argv[1:] or NAMES:
    benchmark = importlib.import_module(f"benchmarks.{name}")
    print(f"\n{benchmark.__doc__}\n")
    with tempfile.TemporaryDirectory() as folder:
        for label, value, comparison, target in uvloop.run(benchmark.run(Path(folder))):
            met = not comparison or COMPARISONS[comparison](value, target)
            verdict = f"  (target {comparison} {target}: {'met' if met else 'MISSED'})" if comparison else ""
            print(f"{value:10.2f}  {label}{verdict}", flush=True)
            missed |= not met
chart.save_if_whole()
sys.exit(missed)
