"""Lasting conditions, such as a server's being down. Each change is told once, whichever registry leads."""

from toolq_broker.redis.link import Link
from toolq_core.backend import Json


async def read_conditions(link: Link) -> dict[str, str]:
    return await link.read_hash(link.keys.conditions)


async def set_condition(link: Link, registry: str, name: str, value: str | None, event: Json | None) -> None:
    """With no value, the condition is over. The event is told only if this changes it."""
    await link.run("notices/set_condition", registry=registry, name=name, value=value, event=event)
