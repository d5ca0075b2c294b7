"""Real Redis servers and real toolq processes, for the tests, the chaos run and the benchmarks."""

import json
import secrets
import signal
import socket
import sys
from contextlib import ExitStack, aclosing, suppress
from dataclasses import replace
from functools import cache, partial

import msgspec
import redis
from anyio.from_thread import start_blocking_portal
from redis.backoff import NoBackoff
from redis.retry import Retry

import toolq
from tests.support.ports import free_port
from tests.support.processes import ROOT, Process, clean_environment, start_toolq, toolq_command
from tests.support.waiting import PATIENCE, until
from toolq_broker.catalog.manifests import read_manifest
from toolq_broker.credentials.vault import Vault
from toolq_broker.operate import actions, audit
from toolq_broker.operate.status import read_status
from toolq_broker.redis.link import Link
from toolq_cli.stack import embedded_redis

PUPPET = ROOT / "tests/support/servers/puppet.py"
# For a Redis that a test kills. With `everysec`, a slow disk makes it hold back writes that it has answered.
DURABLE = ("--appendonly", "yes", "--appendfsync", "always")
SECRET_KEY = "the key of every fleet in these tests"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@cache
def default_redis_program():
    with start_blocking_portal() as portal:
        return portal.call(embedded_redis.find_server)


class RedisServer:
    def __init__(self, folder, *options, program=None, port=None):
        self.folder = folder / f"redis-{secrets.token_hex(3)}"
        self.folder.mkdir(parents=True)
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis(port=self.port, protocol=2, retry=Retry(NoBackoff(), 1), socket_timeout=PATIENCE)
        self.command = [program or default_redis_program(), "--port", self.port, "--bind", "127.0.0.1"]
        self.command += ["--dir", self.folder, "--save", "", *options]
        self.nodes, self.celery = [self], self  # as a Cluster has them

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()
        self.client.close()

    def start(self):
        self.process = Process(self.command, self.folder / "log")
        until(self._answers)

    def kill(self):
        self.process.stop(signal.SIGKILL)

    def _answers(self):
        assert self.process.poll() is None, self.process.log
        try:
            return self.client.ping()
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False


def puppet(*, script=None, **settings):
    """A config entry for the scriptable server. Its journal goes in its working folder."""
    quick = {"initialDelayMs": 20, "maxDelayMs": 200, "maxAttempts": 1000}
    return {
        "command": sys.executable,
        "args": ["-S", str(PUPPET), json.dumps(script or {})],
        "reconnect": quick,
    } | settings


class Fleet(ExitStack):
    """One namespace on a Redis, with the processes that a test starts in it."""

    def __init__(self, folder, redis, namespace=None, celery_url=None):
        """`redis` is a RedisServer, a Cluster or a URL."""
        super().__init__()
        url = getattr(redis, "url", redis)
        if url is not redis:
            self.redis, celery_url = redis, None if redis.celery is redis else redis.celery.url
        self.folder = folder
        self.url = url
        self.namespace = f"t{secrets.token_hex(4)}:" if namespace is None else namespace
        self.config = folder / "toolq.json"
        self.env = clean_environment(TOOLQ_REDIS_URL=url, TOOLQ_NAMESPACE=self.namespace, TOOLQ_SECRET_KEY=SECRET_KEY)
        self.celery_url = celery_url or url
        self.env |= {"TOOLQ_CELERY_URL": celery_url} if celery_url else {}
        self.processes = []
        self._clients = {}
        self.client_url, self._tokens = url, {}
        self.client = self.operator = self.enter_context(toolq.Client(url, namespace=self.namespace))

    def through(self, gateway, tokens=()):
        """From now on, its clients and commands use this gateway, each agent with its token. `operator` doesn't."""
        self.gateway, self.client_url, self._tokens, self._clients = gateway, gateway.url, dict(tokens), {}
        self.client = self.client_of(None)
        return self

    def configure(self, servers, path=None, **settings):
        path = path or self.config
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps({"mcpServers": servers, **settings}))
        draft.replace(path)
        return path

    def start(self, servers, *, workers=1, **settings):
        """Returns once every worker has connected to every server, and the catalog has their tools."""
        self.configure(servers, **settings)
        self.workers = [self.start_worker() for _ in range(workers)]
        self.registry = self.start_registry()
        for name in servers:
            self.wait_for(name, replicas=workers)
        return self

    def spawn(self, *arguments, env=None, **options):
        log = self.folder / f"{arguments[0]}-{len(self.processes)}.log"
        process = start_toolq(arguments, log, self.env | (env or {}), **options)
        self.processes.append(self.enter_context(process))
        return process

    def start_worker(self, *arguments, config=None, **options):
        return self.spawn("worker", config or self.config, *arguments, **options)

    def start_registry(self, config=None):
        return self.spawn("registry", config or self.config)

    def start_gateway(self, *arguments, config=None, port=None):
        """Its address is its `url`."""
        port = port or free_port()
        gateway = self.spawn("gateway", config or self.config, "--port", port, *arguments)
        until(lambda: "The gateway is at" in gateway.log)
        gateway.port, gateway.url = port, f"http://127.0.0.1:{port}"
        return gateway

    def check_logs(self):
        for process in self.processes:
            print(f"--- {process.log_path.name}\n{process.log}")
        failed = [process.log for process in self.processes if "Traceback" in process.log]
        assert not failed, failed

    def run(self, *arguments, env=None, **options):
        return toolq_command(*arguments, env=self.client_env | (env or {}), **options)

    @property
    def client_env(self):
        return self.env if self.client_url == self.url else clean_environment(TOOLQ_URL=self.client_url)

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json").stdout)

    def client_of(self, agent):
        if agent not in self._clients:
            self._clients[agent] = self.enter_context(self.new_client(agent=agent))
        return self._clients[agent]

    def new_client(self, kind=toolq.Client, **options):
        token = self._tokens.get(options.get("agent"))
        return kind(self.client_url, **{"namespace": self.namespace, "token": token} | options)

    def async_client(self, **options):
        return self.new_client(toolq.AsyncClient, **options)

    def server(self, name):
        """The server's entry in `toolq status --json`, read without starting a process."""
        return next((server for server in self.status()["servers"] if server["name"] == name), None)

    def status(self):
        return json.loads(msgspec.json.encode(self.on_link(read_status)))

    def on_link(self, read, *arguments):
        return self.operator._portal.run(read(self.operator._client._backend.link, *arguments))

    def on_vault(self, use, *arguments, keys=SECRET_KEY, **options):
        """Runs a method of `Vault`, or a function that takes one, without starting a process."""

        async def run(link):
            async with aclosing(Link(replace(link.address, secret_keys=keys))) as own:
                return await use(Vault(own), *arguments, **options)

        return self.on_link(run)

    def set_paused(self, kind, name, paused):
        """`toolq pause` or `toolq resume` of a server or an agent, without starting a process."""
        self.on_link(partial(actions.set_paused, paused=paused, by="an operator"), kind, name)

    def wait_for(self, name, replicas=1):
        def is_serving():
            server = self.server(name)
            connected = [
                replica
                for replica in (server["replicas"] if server else ())
                if replica["state"] in ("connected", "idle")
            ]
            return len(connected) >= replicas and name in self.on_link(read_manifest).listed and server

        return until(is_serving)

    def wait_for_state(self, name, state):
        return until(lambda: (server := self.server(name)) and server["state"] == state and server)

    def journal(self, method=None):
        """The messages that this fleet's puppets have received."""
        with suppress(FileNotFoundError):
            lines = (self.folder / "journal.jsonl").read_text().split("\n")[:-1]
            return [entry for entry in map(json.loads, lines) if method in (None, entry.get("method"))]
        return []

    def runs(self, tag):
        """How often a call with this `tag` among its arguments reached a puppet."""
        return sum(entry["params"]["arguments"].get("tag") == tag for entry in self.journal("tools/call"))

    def hold(self, tag, tool="mcp__p__wait", **options):
        """A call that has reached its server, and stays there until `release`."""
        call = self.client.submit(tool, {"tag": tag}, **options)
        until(lambda: self.runs(tag))
        return call

    def release(self, tag):
        (self.folder / f"release-{tag}").touch()

    def interrupt(self, tag, server="p"):
        """A call that was running when its server crashed."""
        call = self.hold(tag, f"mcp__{server}__wait")
        crash = self.client.submit(f"mcp__{server}__crash")
        until(lambda: call.state() == crash.state() == "interrupted")
        return call

    def answer_late(self, *tags):
        """Interrupted calls whose results came afterwards, as their worker was frozen for longer than its lease."""
        calls = [self.hold(tag) for tag in tags]
        self.workers[0].send_signal(signal.SIGSTOP)
        for tag in tags:
            self.release(tag)
        until(lambda: all(call.state() == "interrupted" for call in calls))
        self.workers[0].send_signal(signal.SIGCONT)
        until(lambda: all(call.late_result() for call in calls))
        self.wait_for("p")
        return calls

    def audit(self, call_id=None, **wanted):
        """The matching entries of `toolq audit --json`, read without starting a process."""

        async def read(link):
            return [entry async for entry in audit.read(link)]

        wanted |= {"id": call_id} if call_id else {}
        return [entry for entry in self.on_link(read) if wanted.items() <= entry.items()]
