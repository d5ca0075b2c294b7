"""Which server's results have linked to a resource. A server needn't list such a resource, so a read is routed by this.

Only digests are stored, because a URI may be long, or hold a secret.
"""

import asyncio
import hashlib
from contextlib import suppress
from urllib.parse import unquote

from toolq_broker.redis import pacing
from toolq_broker.redis.link import Link
from toolq_core.errors import BrokerUnavailable
from toolq_core.names import caller_scope

_ANY_AGENT = "\0"
_AT_ONCE = 500


async def note(link: Link, server: str, agent: str | None, uris: list[str], user: str | None = None) -> None:
    """Records that a result for this agent links to these URIs. A failure here mustn't cost the result."""
    with suppress(BrokerUnavailable):
        for first in range(0, len(uris), _AT_ONCE):
            digests = (_digest(who, user, uri) for uri in uris[first : first + _AT_ONCE] for who in (agent, _ANY_AGENT))
            await pacing.run(link, "calls/note_resources", server=server, digests=b"".join(digests))


async def find_server(
    link: Link, servers: list[str], agent: str | None, uri: str, user: str | None = None, *, only_own: bool
) -> str | None:
    """Of these servers, the one that last gave this agent a link to the URI.

    Failing that, and unless `only_own` is set, it is the last to give any agent one. Only links that were given for the
    same user count, or for no user if there is none.
    """
    digests = _digest(agent, user, uri), _digest(agent if only_own else _ANY_AGENT, user, uri)
    reads = (link.command("ZMSCORE", link.keys.linked_resources + server, *digests) for server in servers)
    times = zip(await asyncio.gather(*reads), servers, strict=True)
    found = [(float(own or 0), float(anyones or 0), server) for (own, anyones), server in times if own or anyones]
    return max(found)[2] if found else None


def _digest(agent: str | None, user: str | None, uri: str) -> bytes:
    uri = unquote(uri).removesuffix("/")  # clients that parse a URI escape it, and add a slash after a bare host
    return hashlib.sha256(f"{caller_scope(agent, user)}\0{uri}".encode(errors="backslashreplace")).digest()[:16]
