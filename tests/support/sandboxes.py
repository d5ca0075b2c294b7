"""Servers that run in a sandbox, and tell what they can reach from there."""

import json
import sys

import psutil

from tests.support.harness import ROOT, puppet
from tests.support.programs import debian_program
from tests.support.servers.remote import Handler, Local
from tests.support.waiting import until

EVALUATOR = ROOT / "tests/support/servers/evaluator.py"


def confined(sandbox=True, **settings):
    debian_program("bwrap")
    return puppet(**{"command": sys.executable, "args": ["-S", str(EVALUATOR)], "sandbox": sandbox} | settings)


def inside(fleet, code, server="s", **options):
    return json.loads(fleet.client.call(f"mcp__{server}__run", {"code": code}, **options).text)


def read_inside(fleet, path, server="s"):
    return inside(fleet, f"Path({str(path)!r}).read_text()", server)


def error_of(fleet, server="s"):
    return until(lambda: (fleet.server(server) or {}).get("lastError"))


def processes_of(fleet, server="s"):
    """Bubblewrap, and all that runs in it."""
    [pid] = until(lambda: fleet.server(server)["replicas"][0]["pids"])
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


class Site(Local):
    """Says `hello from PATH`, and keeps each request's headers."""

    def __init__(self):
        super().__init__(SitePages)
        self.port, self.requests = self.server_port, []


class SitePages(Handler):
    def do_GET(self):
        self.server.requests.append(dict(self.headers))
        self.reply(200, f"hello from {self.path}".encode(), {"Content-Type": "text/plain"})

    def do_POST(self):
        self.reply(200, self.rfile.read(int(self.headers["Content-Length"])))
