"""Reading and changing what Redis stores, for tests that backdate a call or damage it."""

import re
import secrets
import signal
from contextlib import aclosing, asynccontextmanager, contextmanager

import msgspec
from anyio.from_thread import start_blocking_portal
from redis import Redis

from tests.support.waiting import until
from toolq_broker.calls.record import unpack_record
from toolq_broker.partitions import placement
from toolq_broker.redis.address import Address
from toolq_broker.redis.link import Link
from toolq_broker.redis.nodes import HOME_TAG

_CHANGE = """
local fields = {struct.unpack('ssssssssssssssssssss', redis.call('GET', KEYS[1]))}
local others = redis.call('GETRANGE', KEYS[1], table.remove(fields) - 1, -1)
others = others == '' and {} or cjson.decode(others)
for name, value in pairs(cjson.decode(ARGV[1])) do
  local place = ({deadline = 4, created = 12, waiters = 16})[name]
  if place then fields[place] = value else others[name] = value end
end
redis.call('SET', KEYS[1], table.concat(fields, '\\0') .. '\\0' .. (next(others) and cjson.encode(others) or ''))
"""


class _Tagged(Redis):
    """Adds a hash tag to each name in a namespace that has none."""

    def __init__(self, node, namespace, tag):
        super().__init__(connection_pool=node.client.connection_pool)
        self._untagged, self._tag = re.compile(rf"(?<=^{re.escape(namespace)})(?!{{)"), tag

    def execute_command(self, *words, **options):
        words = (self._untagged.sub(self._tag, word) if isinstance(word, str) else word for word in words)
        return super().execute_command(*words, **options)


def tag_of(fleet, server):
    return fleet.on_link(placement.place, server).tag


def redis_of(fleet, server=None):
    """A client for the node that has a server's keys, or else the home's. Name the keys as on a plain Redis."""
    if len(fleet.redis.nodes) == 1:
        return fleet.redis.client
    tag = tag_of(fleet, server) if server else HOME_TAG
    return _Tagged(fleet.redis.master_of(tag), fleet.namespace, tag)


@asynccontextmanager
async def partition_at(address):
    """A link to the partition of the server `s`, for the tests that run scripts with no fleet."""
    async with aclosing(Link(address)) as home:
        yield await placement.place(home, "s")


@contextmanager
def on_one_link(redis_server, play):
    """Yields what runs `play(link, ...)` in an emptied namespace. Connecting would take most of each example's time."""
    address = Address.parse(redis_server.url, namespace := secrets.token_hex(6))

    def run(*arguments):
        delete_keys(redis_server, f"{namespace}:*")
        portal.call(play, link, *arguments)

    with start_blocking_portal() as portal, portal.wrap_async_context_manager(partition_at(address)) as link:
        yield run


def on_each(redis_server, *command):
    return [node.client.execute_command(*command) for node in redis_server.nodes]


def budget_for(fleet, part, servers=1):
    """The `maxBytes` that gives a server's calls this much. On a Cluster the home and each partition get a part."""
    return part * (1 if len(fleet.redis.nodes) == 1 else servers + 1)


def keys_like(redis_server, pattern):
    """From every node that runs."""
    return [name for node in redis_server.nodes if node.process.poll() is None for name in node.client.keys(pattern)]


def delete_keys(redis_server, pattern):
    return [node.client.delete(name) for node in redis_server.nodes for name in node.client.keys(pattern)]


def record_key(fleet, call_id):
    return f"{fleet.namespace}toolq:record:{call_id}"


def record_of(redis, fleet, call_id):
    """Empty if the call has none."""
    packed = redis.get(record_key(fleet, call_id))
    return msgspec.to_builtins(unpack_record(packed)) if packed else {}


def changing(key, **fields):
    """The command that sets some fields of a record."""
    return "EVAL", _CHANGE, 1, key, msgspec.json.encode(fields)


def kind_of(name):
    """Of a key without its namespace."""
    return re.sub(r"^({\w+})?(toolq:)?", "", name).partition(":")[0]


def kinds_of_key(fleet):
    names = keys_like(fleet.redis, f"{fleet.namespace}*")
    return {kind_of(name.decode().removeprefix(fleet.namespace)) for name in names}


def bytes_in_redis(fleet):
    """Stops the fleet, and measures how much less memory its Redis uses without the data."""
    for process in fleet.processes:
        process.stop(signal.SIGKILL)
    return sum(_bytes_of_data(node.client) for node in fleet.redis.nodes)


def _bytes_of_data(redis):
    until(lambda: len(redis.client_list()) <= 3)  # what is left is this client's, and the test's own
    before = redis.info("memory")["used_memory"]
    redis.execute_command("FLUSHALL", "SYNC")
    return before - redis.info("memory")["used_memory"]


def everything_stored(fleet):
    """The value of each of the fleet's keys, by its name."""
    reads = {b"string": ["GET"], b"hash": ["HGETALL"], b"set": ["SMEMBERS"], b"stream": ["XRANGE", "-", "+"]}
    reads |= {b"list": ["LRANGE", 0, -1], b"zset": ["ZRANGE", 0, -1]}
    return {
        name: node.client.execute_command(read[0], name, *read[1:])
        for node in fleet.redis.nodes
        for name in node.client.keys(f"*{fleet.namespace}*")
        if (read := reads.get(node.client.type(name)))
    }
