"""Finds another worker for a call during a rollout, when this one lacks its tool or has it in another form."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

import anyio

from toolq_broker.calls.record import decode_summary
from toolq_broker.catalog import manifests, reports
from toolq_broker.delivery.deliveries import Delivery
from toolq_broker.delivery.lease import inbox_of
from toolq_core.errors import UnknownTool
from toolq_core.policy import Policy
from toolq_core.tools import Tool, unknown_tool
from toolq_worker.calls import reshaped_calls
from toolq_worker.calls.job import HandBack
from toolq_worker.mcp.interface import Unsent
from toolq_worker.pools.pool import ServerPool
from toolq_worker.pools.pooled_connection import PooledConnection
from toolq_worker.pools.users.accounts import Account


async def require_as_called(delivery: Delivery, pooled: PooledConnection, tool: Tool) -> None:
    """Handles a call that was made, or approved, when its tool was reshaped in another way than it is here.

    During a rollout, it goes to a worker whose config is the one that its caller saw.
    """
    called = decode_summary(delivery.record.summary)
    # A Celery producer, or the first caller of a server that lists no tools yet, saw no catalog.
    if not called.transport or reshaped_calls.is_as_called(tool, called):
        return
    refusal = reshaped_calls.refusal(tool, called)
    if (refusal or called.shape or delivery.is_approved) and not delivery.session:
        fits = partial(reshaped_calls.is_as_called, called=called)
        await _hand_to_a_replica(delivery, pooled, fits, may_wait=bool(refusal) or delivery.is_approved)
    if refusal:
        raise refusal


async def find_elsewhere(
    delivery: Delivery, pool: ServerPool, pooled: PooledConnection, policy: Policy, account: Account | None
) -> NoReturn:
    """Handles a call whose tool this connection doesn't have. It always raises.

    During a rolling upgrade, another connection or worker may have the tool, and then the call is handed back for
    it. Otherwise the call fails with `UnknownTool`.
    """
    policy.require_agent(delivery.record.agent)
    tools = pooled.tools.by_name.items()
    allowed = (name for name, each in tools if policy.decide(delivery.record.agent, each.tool).is_allowed)
    unknown = unknown_tool(delivery.record.tool, allowed)
    if account:
        name, user = delivery.record.tool[:200], account.user
        raise UnknownTool(f"Server {delivery.record.server!r} offers user {user!r} no tool named {name!r}.")
    if delivery.session:
        raise unknown
    if pool.has(delivery.record.tool):
        await anyio.sleep(0.05)  # the connection that has the tool is busy
        raise Unsent("no connection that has the tool was free")
    await _hand_to_a_replica(delivery, pooled, lambda _: True, may_wait=True)
    raise unknown


async def _hand_to_a_replica(
    delivery: Delivery, pooled: PooledConnection, fits: Callable[[Tool], bool], *, may_wait: bool
) -> None:
    """Hands the call back for another worker that has its tool in a form that fits. Returns if there is none."""
    _, replicas = await reports.read_reports(delivery.link.home, delivery.record.server)
    own, inbox = pooled.tools.published.digest, inbox_of(delivery.record.lease)
    for digest in {replica.digest for replica in replicas if replica.digest} - {own}:
        theirs = (await manifests.read_tool_list(delivery.link.home, digest) or {}).get(delivery.record.tool)
        if theirs and fits(theirs):
            others = [each for each in replicas if each.digest == digest and inbox_of(each.lease) != inbox]
            if live := [replica for replica in others if replica.state.is_ready]:
                raise HandBack(partial(delivery.release, to=live[delivery.record.deliveries % len(live)].lease))
            if others and may_wait:
                await anyio.sleep(0.25)
                raise Unsent("the only replica that has the tool was reconnecting")
