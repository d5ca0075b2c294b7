"""What an operator can do to a fleet. Each action is checked and worded here, for the CLI and the dashboard alike.

The script that carries an action out also audits it, under the operator's name `by`. Agents can retry and cancel
too, so the checks for those are the backend's.
"""

from typing import Literal

import msgspec

from toolq_broker.backend.redis_backend import RedisBackend
from toolq_broker.calls import records
from toolq_broker.catalog import pins
from toolq_broker.catalog.manifests import read_manifest
from toolq_broker.operate.status import require_server
from toolq_broker.partitions.copies import copy_pauses
from toolq_broker.redis.link import Link
from toolq_core.calls import CallInfo, State
from toolq_core.errors import (
    BrokerUnavailable,
    InvalidArguments,
    ServerUnavailable,
    ToolqError,
    UnknownCall,
    UsageError,
)
from toolq_core.names import LONGEST_NAME, checked_name, suggest
from toolq_core.policy import DEFAULT_AGENT
from toolq_core.text import one_line

Pausable = Literal["server", "agent"]


class Action(msgspec.Struct, tag_field="action", tag=str.lower, forbid_unknown_fields=True):
    """As JSON, an action is its fields and its name: `{"action": "restart", "server": "git"}`."""

    async def perform(self, backend: RedisBackend, by: str) -> str:
        """Returns what to tell the operator. Raises `ToolqError` or `UsageError` if nothing was done."""
        raise NotImplementedError


class Decision(Action):
    """A person's answer to a held call."""

    id: str
    reason: str | None = None

    async def _decide(self, backend: RedisBackend, by: str, *, approve: bool) -> str:
        if not await backend.decide(self.id, approve=approve, by=by, reason=self.reason or None):
            raise ToolqError(f"Call {self.id} is no longer held.")
        return "Approved." if approve else "Denied."


class Approve(Decision):
    async def perform(self, backend: RedisBackend, by: str) -> str:
        return await self._decide(backend, by, approve=True)


class Deny(Decision):
    async def perform(self, backend: RedisBackend, by: str) -> str:
        return await self._decide(backend, by, approve=False)


class Retry(Action):
    id: str

    async def perform(self, backend: RedisBackend, by: str) -> str:
        return f"Retried as call {await backend.retry(self.id, by)}."


class Restart(Action):
    server: str

    async def perform(self, backend: RedisBackend, by: str) -> str:
        await require_server(backend.link, self.server)
        if not (asked := await backend.link.run("operate/restart", server=self.server, by=by)):
            raise ServerUnavailable(f"No worker serves {self.server!r}. Start `toolq worker CONFIG`.")
        return f"Restarting {self.server} on {asked} worker{'s' if asked > 1 else ''}."


class Pause(Action):
    kind: Pausable
    name: str

    async def perform(self, backend: RedisBackend, by: str) -> str:
        # Pausing a misspelt name would stop nothing, while the operator believes that it has.
        await (require_server if self.kind == "server" else _require_agent)(backend.link, self.name)
        changed = await set_paused(backend.link, self.kind, self.name, paused=True, by=by)
        return f"The {self.kind} {self.name} is paused{'' if changed else ' already'}. Calls that are running go on."


class Resume(Action):
    kind: Pausable
    name: str

    async def perform(self, backend: RedisBackend, by: str) -> str:
        changed = await set_paused(backend.link, self.kind, self.name, paused=False, by=by)
        return f"The {self.kind} {self.name} {'is resumed' if changed else 'was not paused'}."


class Accept(Action):
    """Accepts a pinned server's changed tools. The digests are those of the two lists that the operator compared."""

    server: str
    accepted: str
    digest: str

    async def perform(self, backend: RedisBackend, by: str) -> str:
        review = await pins.review(backend.link, self.server)
        if (review.accepted, review.digest) != (self.accepted, self.digest):
            raise pins.changed_meanwhile(self.server)
        await pins.accept(backend.link, review, by=by)
        is_published = await pins.pin_is_published(backend.link, review)
        return "Accepted." if is_published else "Accepted. A registry has yet to publish it."


def parse(document: bytes) -> Action:
    try:
        action: Action = msgspec.json.decode(document, type=Approve | Deny | Retry | Restart | Pause | Resume | Accept)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidArguments(f"That is no action: {error}.") from None
    return action


async def require_held(link: Link, call_id: str) -> CallInfo:
    """The record of a call that an operator is about to approve or deny."""
    if (info := await records.read_info(link, call_id)) is None:
        raise UnknownCall(f"Redis has no call {call_id}. `toolq calls --state held` lists those that wait.")
    if info.state is not State.HELD:
        raise ToolqError(f"Call {call_id} isn't held: it is {info.state}.")
    return info


async def set_paused(link: Link, kind: Pausable, name: str, *, paused: bool, by: str) -> bool:
    """Returns False if that changed nothing."""
    name = checked_name(kind, name)
    has_changed = await link.run("operate/pause", kind=kind, name=name, resume=None if paused else 1, by=by)
    try:
        await copy_pauses(link, name if kind == "server" else None)
    except BrokerUnavailable as error:
        done = f"The {kind} {name} is {'paused' if paused else 'resumed'}"
        raise BrokerUnavailable(f"{done}, and a shard that is down will hear of it when it is back. {error}") from None
    return bool(has_changed)


async def note_shutdown(link: Link, worker: str, *, by: str) -> None:
    """Audits a worker's shutdown, which Flower itself carries out."""
    await link.run("operate/note_shutdown", worker=one_line(worker, LONGEST_NAME), by=by)


async def _require_agent(link: Link, name: str) -> None:
    agents = (await read_manifest(link)).policy.agents
    if agents is not None and name not in agents and DEFAULT_AGENT not in agents:
        raise UsageError(f"The fleet has no agent named {name!r}.{suggest(name, agents)}")
