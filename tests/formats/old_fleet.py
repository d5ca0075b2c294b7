"""The real release that had format 1: its processes, and a fleet of it that holds some of everything."""

import json
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.harness import Fleet, RedisServer, puppet
from tests.support.mcp_over_http import Wire
from tests.support.ports import free_port
from tests.support.processes import Process
from tests.support.programs import release_scripts
from tests.support.waiting import PATIENCE, until

OLD_TOOLQ = release_scripts(1) / "toolq"
SERVERS = {"p": puppet(pin=True), "q": puppet(concurrency=1), "s": puppet(sessions=True), "c": puppet()}
SETTINGS = {"agents": {"default": {"allow": ["*"]}, "careful": {"allow": ["*"], "requireApproval": ["*"]}}}
# Each is over the size that the upgrade lets through Lua.
LARGE_RESULT, LARGE_ARGUMENT = 1_500_000, 600_000
QUEUED, PARKED, IN_SESSION = 150, 3, 3


class Refused(Exception):
    pass


class OldFleet(Fleet):
    """Its own methods and clients are of today's release, and the first use of one upgrades its Redis."""

    def __init__(self, folder, redis):
        super().__init__(folder, redis.url, namespace="")
        self.redis = redis
        self._old_client = None

    def spawn_old(self, *arguments):
        log = self.folder / f"old-{arguments[0]}-{len(list(self.folder.glob('old-*')))}.log"
        return self.enter_context(Process([OLD_TOOLQ, *arguments], log, env=self.env))

    def run_old(self, *arguments):
        command = [OLD_TOOLQ, *arguments]
        return subprocess.run(
            command, env=self.env, capture_output=True, text=True, timeout=PATIENCE, check=True
        ).stdout

    def old(self, expression):
        """The value of an expression in old_client.py."""
        if not self._old_client:
            command = [release_scripts(1) / "python", Path(__file__).with_name("old_client.py"), self.url]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._old_client = self.enter_context(Process(command, self.folder / "client.log", env=self.env, **pipes))
        print(expression, file=self._old_client.stdin, flush=True)
        line = self._old_client.stdout.readline()
        assert line, self._old_client.log
        if "error" in (reply := json.loads(line)):
            raise Refused(reply["error"])
        return reply["value"]

    def start_old(self, servers, **settings):
        self.configure(servers, **settings)
        self.old_worker, self.old_registry = (self.spawn_old(part, self.config) for part in ("worker", "registry"))
        self.old("None")  # starts it meanwhile

        def listed():
            return json.loads(self.redis.client.hget("toolq:catalog", "manifest") or "{}").get("listed", {})

        until(lambda: listed().keys() == servers.keys())

    def until_old_state(self, call_id, state):
        until(lambda: self.redis.client.hget(f"toolq:call:{call_id}", "state") == state.encode())


@contextmanager
def old_fleet(folder, *options, program=None):
    with RedisServer(folder, *options, program=program) as redis, OldFleet(folder, redis) as fleet:
        yield fleet
        fleet.check_logs()


def fill(fleet):
    """Leaves the old processes stopped: the registry in good order, and the worker killed.

    The fleet's `ids` then has the calls by name, and `old_infos` and `old_audit` what the old release said of them.
    """
    port = free_port()
    fleet.configure(SERVERS, **SETTINGS)
    gateway = fleet.spawn_old("gateway", fleet.config, "--port", port)
    fleet.start_old(SERVERS, **SETTINGS)
    fleet.ids = {}
    fleet.old("client().skills.publish(toolq.Skill('kept', 'Outlasts upgrades.', 'Stay.', {'a.txt': b'A file.'}))")
    until(lambda: "The gateway is at" in gateway.log)
    with Wire(f"http://127.0.0.1:{port}/mcp", "2025-11-25") as wire:
        fleet.mcp_session = wire.headers["Mcp-Session-Id"]
    gateway.send_signal(signal.SIGTERM)
    _run_calls(fleet)
    _queue_calls(fleet)
    fleet.old_registry.stop()
    _queue_messages(fleet)
    fleet.old_infos = {info["id"]: info for info in fleet.old("client().calls(limit=None)")}
    fleet.old_worker.stop(signal.SIGKILL)
    fleet.old_audit = list(map(json.loads, fleet.run_old("audit", "--json").splitlines()))
    gateway.wait(PATIENCE)


def _run_calls(fleet):
    large = f"{{'tag': 'held', 'text': 'é' * {LARGE_ARGUMENT // 2}}}"
    for name, state, expression in [
        ("keyed", "completed", "client('ann').submit('mcp__p__echo', {'big': 2**70}, key='once')"),
        ("large", "completed", f"client().submit('mcp__p__act', {{'size': {LARGE_RESULT}}})"),
        ("failed", "failed", "client().submit('mcp__p__act', {'error': 'no'})"),
        ("interrupted", "interrupted", "client().submit('mcp__c__crash', {'tag': 'interrupted'})"),
        ("held", "held", f"client('careful').submit('mcp__p__echo', {large})"),
        ("running", "running", "client().submit('mcp__p__wait', {'tag': 'running'}, key='running')"),
        ("follower", "queued", "task('mcp__p__wait', {'tag': 'running'}, key='running').delay()"),
        ("repeatable", "running", "client().submit('mcp__p__wait_safely', {'tag': 'repeatable'})"),
        ("used session", "completed", "client().session('used').submit('mcp__s__echo')"),
        ("delayed", "scheduled", "task('mcp__p__echo', {'tag': 'delayed'}).apply_async(countdown=3600)"),
    ]:
        fleet.ids[name] = fleet.old(expression)
        fleet.until_old_state(fleet.ids[name], state)
    until(lambda: fleet.runs("running") and fleet.runs("repeatable"))


def _queue_calls(fleet):
    old, ids = fleet.old, fleet.ids
    fleet.run_old("pause", "--agent", "idle")
    ids["parked"] = old(f"[client('idle').submit('mcp__p__echo', {{'tag': 'parked'}}) for _ in range({PARKED})]")
    until(lambda: fleet.redis.client.zcard("toolq:parked:idle") == PARKED)
    for server in ("q", "s"):
        fleet.run_old("pause", server)
    ids["adopted"] = old("task('mcp__q__echo', {'tag': 'adopted'}).delay()")
    ids["chain"] = old("(task('mcp__q__echo', {'tag': 'first'}) | task('mcp__p__echo', {'tag': 'second'})).delay()")
    until(lambda: all(entry.startswith(b"call:") for entry in fleet.redis.client.lrange("toolq.q", 0, -1)))
    ids["queued"] = old(f"[client().submit('mcp__q__echo', {{'tag': at}}) for at in range({QUEUED})]")
    ids["last"] = old("client().submit('mcp__q__echo', {'tag': 'last'}, priority=9, key='last')")
    ids["in used session"] = old("client().session('used').submit('mcp__s__echo', {'tag': 'in used session'})")
    in_order = f"[new.submit('mcp__s__act', {{'tag': f'turn {{at}}'}}) for at in range({IN_SESSION})]"
    [[ids["in new session"], _]] = old(f"[({in_order}, new.close()) for new in [client().session('new')]]")


def _queue_messages(fleet):
    """With no registry, messages for a paused server get no record. Calls then queue up among them."""
    old, ids = fleet.old, fleet.ids
    ids["message"] = old(f"task('mcp__q__echo', {{'tag': 'message', 'text': 'x' * {LARGE_ARGUMENT}}}).delay()")
    ids["among messages"] = old(f"client().submit('mcp__q__echo', {{'tag': {QUEUED}, 'text': 'x' * {LARGE_ARGUMENT}}})")
    ids["revoked"] = old("task('mcp__q__echo', {'tag': 'revoked'}).delay()")
    with suppress(Refused):  # it has no record, and the error says that the message won't run
        old(f"client().get({ids['revoked']!r}).cancel()")
