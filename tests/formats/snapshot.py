"""All of a Redis as JSON Lines, and back. Loading moves every time forward, as if it had just been saved."""

import json
import re
import time

_MILLISECONDS = re.compile(r"\b[12]\d{12}\b")


def save(client, path):
    with path.open("w") as file:
        print(round(time.time() * 1000), file=file)
        for name in sorted(client.keys()):
            for command in _commands_for(client, name):
                words = [word.decode() if isinstance(word, bytes) else str(word) for word in command]
                print(json.dumps(words), file=file)


def load(client, path):
    saved_at, *lines = path.read_text().splitlines()
    age = round(time.time() * 1000) - int(saved_at)
    for line in lines:
        words = json.loads(line)
        client.execute_command(*(_MILLISECONDS.sub(lambda found: str(int(found[0]) + age), word) for word in words))


def _commands_for(client, name):
    match client.type(name):
        case b"string":
            yield "SET", name, client.get(name)
        case b"hash":
            yield "HSET", name, *_flat(sorted(client.hgetall(name).items()))
        case b"list":
            yield "RPUSH", name, *client.lrange(name, 0, -1)
        case b"set":
            yield "SADD", name, *sorted(client.smembers(name))
        case b"zset":
            members = client.zrange(name, 0, -1, withscores=True, score_cast_func=bytes)
            yield "ZADD", name, *_flat((score, member) for member, score in members)
        case b"stream":
            for entry_id, fields in client.xrange(name):
                yield "XADD", name, entry_id, *_flat(fields.items())
    if (expiry := client.pexpiretime(name)) > 0:
        yield "PEXPIREAT", name, expiry


def _flat(pairs):
    return [each for pair in pairs for each in pair]
