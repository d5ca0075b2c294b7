"""A fleet that holds some of everything, to be backed up. Each call is made by an agent that is named after it.

`python -m tests.formats.backed_up` saves its backup, for every later release to open. Run it once for each new version
of the file. A released one's file never changes.
"""

import socket
import tempfile
from pathlib import Path

import msgspec
from celery import chain, chord

import toolq
from tests.support.harness import Fleet, RedisServer, puppet
from tests.support.producers import producer
from tests.support.waiting import PATIENCE, until
from toolq.celery import signature
from toolq_broker.backup import file
from toolq_broker.backup.kinds import KINDS, SUMMARY
from toolq_broker.calls.submit import key_digest
from toolq_broker.mcp_clients.sessions import McpSessions
from toolq_broker.partitions import placement
from toolq_gateway.identity import Identity

SERVERS = {"p": puppet(pin=True), "q": puppet(concurrency=1), "s": puppet(sessions=True), "c": puppet()}
ALL = {"allow": ["*"]}
SETTINGS = {"agents": {"default": ALL, "held": ALL | {"requireApproval": ["*"]}, "paced": ALL | {"rate": "1/h"}}}
SKILL = toolq.Skill("kept", "Outlasts a restore.", "Stay.", {"notes.txt": b"A file.", "large.txt": b"x" * 600_000})
LARGE = 1_500_000
QUEUED = 150
# The keys whose calls are gone, with their servers.
FORGOTTEN = {"p": "p", "q": "q", "c": "c", "from format 1": "q", "of an unknown server": "q"}
OTHER_MARKS = {"from format 1": b"", "of an unknown server": b"\t0000"}
# The open calls of the repeatable tool, which waits until they are released.
REPEATABLE = ("running safely", "queued safely", "repeatable message", "first step", "slow part")


def task(app, name, tool, **options):
    """A Celery task whose id, agent and tag are `name`."""
    server = tool.split("__")[1]
    return signature(tool, {"tag": name}, server=server, app=app, **{"agent": name} | options).set(task_id=name)


def fill(fleet):
    """Leaves every server paused, and the processes dead."""
    fleet.configure(SERVERS, **SETTINGS)
    worker, registry = fleet.start_worker("--name", "old@host"), fleet.start_registry()
    for server in SERVERS:
        fleet.wait_for(server)
    fleet.client.skills.publish(SKILL)
    until(fleet.client.skills.list)
    fleet.mcp_session = fleet.on_link(lambda link: McpSessions(link).open(Identity("ann"), {}, "2025-11-25"))
    with producer(fleet) as app:
        _end_calls(fleet, app)
        _open_calls(fleet, app)
        for server in ("p", "c"):
            fleet.set_paused("server", server, True)
        registry.stop()
        worker.lose_machine()
        task(app, "message", "mcp__q__echo", key="message").delay()
        task(app, "repeatable message", "mcp__q__wait_safely").delay()
        task(app, "revoked", "mcp__q__echo").delay()
        fleet.run("cancel", "revoked")
    return fleet


def _end_calls(fleet, app):
    fleet.client_of("completed").call("mcp__p__echo", {"big": 2**70}, key="once")
    fleet.client_of("paced").call("mcp__p__echo")
    fleet.client_of("large").call("mcp__p__act", {"size": LARGE})
    fleet.client_of("in a session").session("used").call("mcp__s__echo")
    task(app, "task", "mcp__p__echo").delay().get(PATIENCE)
    failed = fleet.client_of("failed").submit("mcp__p__act", {"error": "no"})
    interrupted = fleet.client_of("interrupted").submit("mcp__c__crash")
    until(lambda: (failed.state(), interrupted.state()) == ("failed", "interrupted"))

    async def forget(link, call_id, key):
        link, digest = await placement.of_call(link, call_id), key_digest("forgotten", key)
        await link.command("DEL", link.keys.record + call_id, link.keys.outcome + call_id)
        unmarked, _, _ = (await link.command("HGET", link.keys.keys, digest)).partition(b"\t")
        if key in OTHER_MARKS:
            await link.command("HSET", link.keys.keys, digest, unmarked + OTHER_MARKS[key])

    for key, server in FORGOTTEN.items():
        fleet.on_link(forget, fleet.client_of("forgotten").call(f"mcp__{server}__echo", key=key).call_id, key)


def _open_calls(fleet, app):
    held = fleet.client_of("held").submit("mcp__p__echo", {"tag": "held", "text": "é" * LARGE})
    for name, tool in (("running", "mcp__p__wait"), ("running safely", "mcp__p__wait_safely")):
        fleet.client_of(name).submit(tool, {"tag": name}, key=name)
    until(lambda: fleet.runs("running") and fleet.runs("running safely") and held.state() == "held")
    for server in ("q", "s"):
        fleet.set_paused("server", server, True)
    for number in range(QUEUED):
        fleet.client_of("queued").submit("mcp__q__echo", {"tag": number}, key=str(number))
    fleet.client_of("queued safely").submit("mcp__q__wait_safely", {"tag": "queued safely"})
    session = fleet.client_of("new session").session("new")
    for number in range(3):
        session.submit("mcp__s__act", {"tag": f"turn {number}"})
    session.close()
    task(app, "scheduled", "mcp__p__echo").apply_async(countdown=10**7)
    chain(task(app, "first step", "mcp__q__wait_safely"), task(app, "second step", "mcp__p__echo"), app=app).delay()
    doubtful = task(app, "doubtful step", "mcp__q__echo").on_error(task(app, "errback", "mcp__p__echo"))
    chain(doubtful, task(app, "step after it", "mcp__p__echo"), app=app).delay()
    parts = [task(app, "quick part", "mcp__p__echo"), task(app, "slow part", "mcp__q__wait_safely")]
    chord(parts, task(app, "body", "mcp__p__echo"), app=app).delay()
    until(lambda: {"scheduled", "doubtful step", "slow part"} <= {info.id for info in fleet.client.calls(limit=None)})
    until(lambda: any(name.endswith(b".j") for name in app.backend.client.keys("*celery-taskset-meta-*")))


def _copy_without_the_hostname(draft, path):
    """The registry signs its entries in the audit trail. The new name is as long, so that the MessagePack holds."""
    name = socket.gethostname().encode()
    with file.reading(draft, kinds := [SUMMARY, *KINDS]) as reader, file.writing(path) as writer:
        for kind in kinds:
            for item in (item for items in reader.read(kind, msgspec.Raw) for item in items):
                writer.add(kind, msgspec.Raw(bytes(item).replace(b"registry@" + name, b"registry@" + b"x" * len(name))))


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(Path(folder)) as server,
        Fleet(Path(folder), server.url, namespace="") as old,
    ):
        print(fill(old).run("backup", draft := Path(folder) / "draft").stdout)
        _copy_without_the_hostname(draft, Path(__file__).with_name(f"{file.VERSION}.backup"))
