"""The keys that need no script to rebuild them, and are copied as they are. To add one, give it a line in `COPIED`."""

from collections.abc import AsyncIterator, Iterable
from typing import Literal, NamedTuple

import msgspec

from toolq_broker.backup import paging
from toolq_broker.backup.fleets import NewFleet, OldFleet, gather
from toolq_broker.operate import counters
from toolq_broker.redis import large_values, pacing
from toolq_broker.redis.keys import Key
from toolq_broker.redis.link import Link

_AT_ONCE = 500


class Copied(NamedTuple):
    # Where it lies. The name of a key of a `server` ends with that server's.
    place: Literal["home", "server", "everywhere", "celery"]
    is_prefix: bool = True
    is_disposable: bool = False


# By their names in redis/keys.py.
COPIED = {
    "pauses": Copied("home", is_prefix=False),
    "pauses_version": Copied("home", is_prefix=False),
    "revoked": Copied("everywhere", is_prefix=False),
    "agent_rate": Copied("home"),
    "user_rate": Copied("home"),
    "user_rates": Copied("home", is_prefix=False),
    "server_rate": Copied("server"),
    "failures": Copied("server"),
    "linked_resources": Copied("home", is_disposable=True),
    "mcp_session": Copied("home", is_disposable=True),
    "mcp_sessions": Copied("home", is_disposable=True),
    "group": Copied("celery"),
    "outcome": Copied("celery", is_disposable=True),  # only those of a workflow's steps that were never sent
}


class SavedValue(msgspec.Struct, array_like=True):
    """A key, or a page of one."""

    key: str
    suffix: str
    command: Literal["SET", "HSET", "ZADD", "RPUSH"]
    words: list[bytes]
    expires_at: int  # or -1


async def save_values(old: OldFleet) -> AsyncIterator[SavedValue]:
    for key, copied in COPIED.items():
        for link in {"home": [old.link], "celery": filter(None, [old.link.celery])}.get(copied.place, old.links):
            async for suffix in _suffixes(old, link, key):
                if copied.place == "server":
                    old.servers.add(suffix.rpartition(":")[2])
                async for page in _read(link, key, suffix):
                    yield page


async def save_counters(old: OldFleet) -> AsyncIterator[SavedValue]:
    """A server's counters in the home and in its partition are added up."""
    for server in ("", *old.catalog.manifest.servers):
        sums = await counters.read_fields(old.links, server)
        words = [str(word).encode() for pair in sums.items() for word in pair]
        for start in range(0, len(words), 2 * _AT_ONCE):
            yield SavedValue("counters", server, "HSET", words[start : start + 2 * _AT_ONCE], -1)


def save_credentials(old: OldFleet) -> AsyncIterator[SavedValue]:
    """They stay encrypted."""
    return _read(old.link, "credentials", "")


async def _suffixes(old: OldFleet, link: Link, key: str) -> AsyncIterator[str]:
    if not COPIED[key].is_prefix:
        yield ""
        return
    async for suffixes in paging.names_under(link, getattr(link.keys, key)):
        for suffix in suffixes:
            if key != "outcome" or not old.scratch.execute("SELECT 1 FROM calls WHERE id = ?", [suffix]).fetchone():
                yield suffix


async def _read(link: Link, key: str, suffix: str) -> AsyncIterator[SavedValue]:
    name: Key = getattr(link.keys, key) + suffix
    kind, expires_at = await gather([link.command("TYPE", name), link.command("PEXPIRETIME", name)])
    if key == "outcome" and expires_at < 0:  # it is that of a call which came after the calls were listed
        return
    match kind:
        case b"string" if value := await large_values.read(link, name):
            yield SavedValue(key, suffix, "SET", [value], expires_at)
        case b"list" if entries := [entry async for page in paging.entries_in(link, name) for entry in page]:
            yield SavedValue(key, suffix, "RPUSH", entries, expires_at)
        case b"hash":
            async for pairs in link.pages("HSCAN", name):
                yield SavedValue(key, suffix, "HSET", [word for pair in pairs for word in pair], expires_at)
        case b"zset":
            async for pairs in link.pages("ZSCAN", name):
                yield SavedValue(key, suffix, "ZADD", [word for pair in pairs for word in pair[::-1]], expires_at)


async def load_values(new: NewFleet, values: list[SavedValue]) -> None:
    await pacing.for_each(values, lambda value: gather(_write(new, link, value) for link in _places(new, value)))


def _places(new: NewFleet, value: SavedValue) -> Iterable[Link]:
    match COPIED.get(value.key, Copied("server" if value.suffix else "home")).place:
        case "server":
            return new.places_of(value.suffix.rpartition(":")[2])
        case "everywhere":
            return new.places_of(None)
        case "celery":
            return filter(None, [new.link.celery])
    return [new.link]


async def _write(new: NewFleet, link: Link, value: SavedValue) -> None:
    name: Key = getattr(link.keys, value.key) + value.suffix
    # Celery's Redis may be the old fleet's, and have the key still.
    writes = [link.command("DEL", name)] if value.command == "RPUSH" else []
    writes.append(link.command(value.command, name, *value.words))
    writes += [link.command("PEXPIREAT", name, value.expires_at)] if value.expires_at > 0 else []
    await gather(writes)
    if link.home is new.link:
        is_disposable = value.key in COPIED and COPIED[value.key].is_disposable
        await new.run(link, "backup/count_key", name=name, is_disposable=is_disposable)
