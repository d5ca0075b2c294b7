"""Audits changes to the tokens that gateways take from agents.

Each gateway reports its tokens when it starts and when its config changes. Redis remembers a mark of each, so that a
change is audited once, however many gateways see it, and also if it came with a restart.
"""

import hmac
import secrets
from collections.abc import Collection, Mapping

from toolq_broker.redis import pacing
from toolq_broker.redis.link import Link

# Enough to tell an agent's few tokens apart, and so little that countless others have the same mark.
_MARK_BYTES = 3
_AGENT = "agent "


async def report(link: Link, tokens: Mapping[str, Collection[str]], *, config: str, by: str) -> None:
    """Takes each agent's tokens. The first report in a fleet is only remembered, since there is no change to tell of.

    `config` names the gateway's config. Gateways with other configs may serve other agents, so an agent that is
    missing has lost its tokens only if they were last reported from this config.
    """
    salt: bytes = await link.run("operate/note_tokens", salt=secrets.token_hex(16))
    stored, source = await link.read_hash(link.keys.token_marks), _mark(salt, config)
    agents = {*tokens, *(field.removeprefix(_AGENT) for field in stored if field.startswith(_AGENT))}

    async def note(agent: str) -> None:
        marks = " ".join(sorted({_mark(salt, f"{agent}\0{token}") for token in tokens.get(agent, ())}))
        if stored.get(_AGENT + agent) != f"{source} {marks}":
            await link.run("operate/note_tokens", agent=agent, source=source, marks=marks, by=by)

    await pacing.for_each(sorted(agents), note)
    await link.run("operate/note_tokens", is_complete=1)


def _mark(salt: bytes, text: str) -> str:
    return hmac.digest(salt, text.encode(errors="backslashreplace"), "sha256")[:_MARK_BYTES].hex()
