"""The official conformance suite: what it requires, and a run of its scenarios for clients."""

import json
import os
import shlex
import socket
import sys
from contextlib import ExitStack, suppress
from typing import NamedTuple

import yaml

from tests.support.harness import ROOT
from tests.support.processes import Process
from tests.support.programs import NODE_PROJECT, PATH_WITH_NODE
from tests.support.waiting import PATIENCE, until

_REQUIREMENTS = NODE_PROJECT / "node_modules/@modelcontextprotocol/conformance/requirements"
_COMMAND = ROOT / "tests/support/conformance_command.py"
_ON_LOOPBACK = ROOT / "tests/support/servers/on_loopback.cjs"
_HOUR_MS = 3_600_000


def required_scenarios(revision, side):
    """`side` is `client` or `server`."""
    return yaml.safe_load((_REQUIREMENTS / f"{revision}.yaml").read_text())[side]


class Scenario(NamedTuple):
    name: str
    url: str
    context: dict  # what the server's owner would tell a user, such as a client's id
    command: socket.socket


class ClientSuite(ExitStack):
    """One run of a revision's client scenarios, which a test plays one at a time.

    The suite starts all their servers at once, and a command for each. A command only waits for its scenario to be
    played, so its time limit has to cover the whole run.
    """

    def __init__(self, revision, folder):
        super().__init__()
        self._folder = folder
        self._started = {}
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0), backlog=128))
        self._listener.settimeout(PATIENCE)
        client = shlex.join([sys.executable, "-I", "-S", str(_COMMAND), str(self._listener.getsockname()[1])])
        command = ["conformance", "client", "--requirements", revision, "--command", client]
        command += ["--output-dir", folder, "--timeout", _HOUR_MS]
        environment = os.environ | {"PATH": PATH_WITH_NODE, "NODE_OPTIONS": f'--require "{_ON_LOOPBACK}"'}
        self.enter_context(Process(command, folder / "log", env=environment))

    def scenario(self, name):
        """Waits until the suite has started it."""
        while name not in self._started:
            command = self.enter_context(self._listener.accept()[0])
            with command.makefile() as lines:
                started = Scenario(**json.loads(lines.readline()), command=command)
            self._started[started.name] = started
        return self._started[name]

    def finish(self, scenario):
        """Ends its command, and returns the checks that the suite then makes."""

        def checks():
            with suppress(StopIteration, json.JSONDecodeError):  # not written yet
                return json.loads(next(self._folder.glob(f"{scenario.name}-20??-*/checks.json")).read_text())

        scenario.command.close()
        return until(checks)
