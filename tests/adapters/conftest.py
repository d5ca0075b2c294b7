import json
import secrets
import signal
import sys

import pytest

import toolq
from tests.adapters.agents import Turn, load
from tests.support.harness import ROOT, Fleet, puppet
from tests.support.processes import Process, clean_environment
from tests.support.waiting import until

# Its schema breaks a rule of each vendor, and its arguments have names that the frameworks use themselves.
AWKWARD = {
    "name": "awkward",
    "inputSchema": {"oneOf": [{"properties": {"$filter": {}, "rows": {"type": "array"}, "runtime": {}, "config": {}}}]},
}
PAYMENT = {"name": "wait_for_payment", "inputSchema": {"type": "object", "properties": {"amount": {"type": "number"}}}}
SERVERS = {
    "p": puppet(script={"tools": [AWKWARD, PAYMENT]}),
    "fragile": puppet(),
    "brief": puppet(maxOutputBytes=20),
    "browser": puppet(sessions=True),
    "shell": puppet(sessions=True),
}
TOKEN = "token-of-clerk"
AGENTS = {"clerk": {"allow": ["*"], "requireApproval": ["mcp__p__typed"], "token": TOKEN, "actsFor": ["*"]}}


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as shared:
        shared.gateway = shared.start(SERVERS, agents=AGENTS).start_gateway()
        yield shared
        shared.check_logs()


@pytest.fixture
def tag():
    """Marks this test's calls in the servers' journal, which is the ledger."""
    return secrets.token_hex(6)


@pytest.fixture
async def agent(running, framework, tmp_path, tag):
    """It has only the gateway's URL and a token. The fleet's own clients speak to Redis."""
    async with toolq.AsyncClient(running.gateway.url, token=TOKEN) as client:
        yield Agent(running, framework, client, tmp_path, tag)


class Agent:
    def __init__(self, fleet, framework, client, folder, conversation):
        self.fleet = fleet
        self.framework = framework
        self.client = client
        self.defaults = {"folder": folder, "conversation": conversation}

    async def turn(self, *replies, **options):
        turn = Turn(replies=list(replies), **self.defaults | options)
        await load(self.framework).converse(self.client, turn)
        return turn

    def kill_when(self, condition, *replies, **options):
        """Runs the turn in a process of its own, and kills that with SIGKILL."""
        given = json.dumps(self.defaults | options | {"replies": replies}, default=str)
        command = [sys.executable, "-m", "tests.adapters.agents", self.framework, given]
        env = clean_environment(TOOLQ_URL=self.fleet.gateway.url, TOOLQ_TOKEN=TOKEN)
        with Process(command, self.defaults["folder"] / "agent.log", env=env, cwd=ROOT) as process:
            until(lambda: condition() or process.poll() is not None)
            assert process.stop(signal.SIGKILL) == -signal.SIGKILL, process.log
