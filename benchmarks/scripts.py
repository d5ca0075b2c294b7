"""A job of 100 steps on real servers, as a script and as single calls; and the cost of a step by itself."""

import subprocess
import time
from functools import partial

import msgspec

from benchmarks.contenders import durable_fleet, echo_entry
from benchmarks.measuring import interleaved
from tests.support.processes import SCRIPTS
from toolq_core.names import RUN_SCRIPT

ROUNDS, STEPS = 9, 100
SLOW_STEPS, SLOW_SECONDS = 20, 0.07  # longer than a script stays on its worker
# How many lines were added to a repository outside the office hours in Tokyo?
JOB = """
import json, re
added = 0
for back in range(%(commits)d):
    commit = (await call("mcp__git__git_show", {"repo_path": %(repository)r, "revision": f"HEAD~{back}"}))["text"]
    zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo", "time": re.search(r"at (..:..)", commit)[1]}
    there = json.loads((await call("mcp__time__convert_time", zones))["text"])["target"]["datetime"]
    if not 9 <= int(there[11:13]) < 17:
        added += commit.count("\\n+line")
"""
ECHOES = """
added = 0
for number in range(%(steps)d):
    added += int((await call("mcp__echo__echo", {"text": str(number), "delay": %(delay)r}))["text"])
"""


class Model:
    """Counts the bytes that a model would write and read: each call's name and arguments, and its result's text."""

    def __init__(self, client):
        self.bytes, self._client = 0, client

    async def call(self, name, arguments):
        result = await self._client.call(name, arguments)
        assert not result.is_error, result.text
        self.bytes += len(name) + len(msgspec.json.encode(arguments)) + len(result.text.encode())
        return {"text": result.text}


async def as_a_script(model, code):
    return int((await model.call(RUN_SCRIPT, {"code": code + "added"}))["text"])


async def as_single_calls(model, code):
    """The same code runs here, in the model's place."""
    names = {"call": model.call}
    exec("async def job():" + (code + "return added").replace("\n", "\n    "), names)
    return await names["job"]()


async def measure(way, client, code, expected):
    model, started = Model(client), time.perf_counter()
    if (answer := await way(model, code)) != expected:
        raise AssertionError(f"expected {expected}, got {answer}")
    return {"ms": (time.perf_counter() - started) * 1000, "bytes for the model": model.bytes}


def make_repository(folder, commits):
    """Returns the job's answer."""
    git = ["git", "-C", folder, "-c", "user.name=bench", "-c", "user.email=bench@example.com"]
    folder.mkdir()
    subprocess.run([*git, "init", "--quiet"], check=True)
    for number in range(commits):
        (folder / f"{number}.txt").write_text("".join(f"line {line} of file {number}\n" for line in range(number + 1)))
        subprocess.run([*git, "add", "."], check=True)
        subprocess.run([*git, "commit", "--quiet", "--message", f"Written at {number % 24:02}:30"], check=True)
    return sum(number + 1 for number in range(commits) if not 9 <= (number + 9) % 24 < 17)


async def run(folder):
    repository, commits = folder / "repository", STEPS // 2
    jobs = {
        "git and time": (
            JOB % {"commits": commits, "repository": str(repository)},
            make_repository(repository, commits),
        ),
        "echo": (ECHOES % {"steps": STEPS, "delay": 0}, sum(range(STEPS))),
        "slow echo": (ECHOES % {"steps": SLOW_STEPS, "delay": SLOW_SECONDS}, sum(range(SLOW_STEPS))),
    }
    servers = {name: {"command": str(SCRIPTS / f"mcp-server-{name}")} for name in ("git", "time")}
    figures = {}
    with durable_fleet(folder) as fleet:
        fleet.start(servers | {"echo": echo_entry()}, scripts={}).wait_for("scripts")
        async with fleet.async_client() as client:
            for name, job in jobs.items():
                ways = {"a script": as_a_script, "single calls": as_single_calls}
                rounds = {label: partial(measure, way, client, *job) for label, way in ways.items()}
                print(name)
                figures[name] = list((await interleaved(rounds, ROUNDS)).values())

    def ratio(name, figure="ms", less=0):
        script, single = figures[name]
        return (script[figure] - less) / (single[figure] - less)

    in_the_tool_ms = SLOW_STEPS * SLOW_SECONDS * 1000
    return [
        ("the job's time as a script, over that as single calls", ratio("git and time"), "<=", 3),
        (
            "bytes for the model as single calls, over a script's",
            1 / ratio("git and time", "bytes for the model"),
            None,
            None,
        ),
        ("a step to a tool that takes no time, over a lone call", ratio("echo"), "<=", 3),
        ("a step that the script has to wait for, over a lone call", ratio("slow echo", less=in_the_tool_ms), "<=", 3),
    ]
