"""The official TypeScript SDK's client, watched while it makes calls."""

import json
import subprocess
from contextlib import contextmanager

from tests.support.processes import Process
from tests.support.programs import NODE, NODE_PROJECT

CURRENT = "@modelcontextprotocol/sdk"


@contextmanager
def typescript_calls(folder, url, *calls, sdk=CURRENT):
    """Each call is its params and its options. Yields a function that returns the next thing of a kind that it saw."""

    def next_seen(*kinds):
        for seen in map(json.loads, client.stdout):
            next_seen.history.append(seen)
            if seen.keys() & kinds:
                return next(iter(seen.values()))
        raise AssertionError(f"The client ended with no {kinds}: {next_seen.history} {client.log}")

    next_seen.history = []
    command = [NODE, NODE_PROJECT / "slow_call.mjs", sdk, url, json.dumps(calls)]
    with Process(command, folder / "typescript.log", stdout=subprocess.PIPE, text=True) as client:
        yield next_seen
