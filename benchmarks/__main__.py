"""`python -m benchmarks [NAME[=FILE]]…` prints the figures, and exits with 1 if one misses its target."""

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
    "restate",
    "http_client",
    "gateway",
    "scripts",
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
    "search",
    "slow_catalog",
    "upgrade",
    "backup",
    "history",
)
COMPARISONS = {">=": operator.ge, "<=": operator.le}

missed = False
for argument in sys.argv[1:] or NAMES:
    name, *given = argument.split("=", 1)
    benchmark = importlib.import_module(f"benchmarks.{name}")
    print(f"\n{benchmark.__doc__}\n")
    with tempfile.TemporaryDirectory() as folder:
        for label, value, comparison, target in uvloop.run(benchmark.run(Path(folder), *given)):
            met = not comparison or COMPARISONS[comparison](value, target)
            verdict = f"  (target {comparison} {target}: {'met' if met else 'MISSED'})" if comparison else ""
            print(f"{value:10.2f}  {label}{verdict}", flush=True)
            missed |= not met
    chart.save_if_whole()  # now, so that a later benchmark's error doesn't cost the chart
sys.exit(missed)
