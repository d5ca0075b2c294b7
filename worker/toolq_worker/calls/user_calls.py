"""The steps before the pipeline, on a server that takes each user's own credentials: permit → credentials → connection.

Permission comes first, so that a refused call neither learns of a user's credentials nor starts a process.
"""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

import anyio
import msgspec

from toolq_core.calls import TOOLS_CALL
from toolq_core.errors import BrokerUnavailable, ServerError, ToolqError
from toolq_core.tools import session_required, unknown_tool
from toolq_worker.calls.job import Job, Recording
from toolq_worker.calls.pipeline import load
from toolq_worker.calls.policy import PolicySnapshot
from toolq_worker.pools.users.accounts import Account, MustWait
from toolq_worker.pools.users.per_user_pool import PerUserPool

log = logging.getLogger("toolq.calls")

_RETRY_SECONDS = 0.5


async def admit(
    job: Job, pool: PerUserPool, snapshot: PolicySnapshot, proceed: Callable[[Account], Awaitable[Recording]]
) -> Recording:
    """Runs `proceed` with the account of the call's user, if the call may go on. Returns how to record its outcome."""
    delivery, launch = job.delivery, pool.launch
    try:
        with anyio.CancelScope() as job.admitting:
            if job.abandoned:
                return delivery.release
            if delivery.record.method != TOOLS_CALL and (damaged := await load(delivery)):
                return damaged
            await _permit(job, pool, snapshot)
            account = await pool.accounts.of(delivery.record.user)
            account.require_unpaused()
            if not snapshot.covers(launch.name, must_be_pinned=launch.settings.pin):
                pool.lister.credentials_read(account.user, account.credentials)
                raise MustWait("its server's first tool list wasn't pinned yet", _RETRY_SECONDS)
            return await proceed(account)
        return delivery.release
    except MustWait as wait:
        pool.user_slots.hold_back(delivery.record.user, wait.seconds)
        return partial(delivery.release, note=str(wait), delay=wait.seconds)
    except BrokerUnavailable:
        return partial(delivery.release, note="its user's credentials couldn't be read", delay=_RETRY_SECONDS)
    except ToolqError as error:
        job.error = error
    except Exception as error:
        log.exception("The call met an unexpected error")
        job.error = ServerError(f"The worker met an unexpected {type(error).__name__}. See its log.")
    return partial(delivery.fail, job.error, job.tool)


async def _permit(job: Job, pool: PerUserPool, snapshot: PolicySnapshot) -> None:
    """Goes by the catalog. The pipeline checks again, against the tool as the user's own connection lists it."""
    record, policy = job.delivery.record, snapshot.policy
    if record.method != TOOLS_CALL:
        policy.require_method(record.agent, record.server, record.method, msgspec.json.decode(job.delivery.arguments))
        return
    job.tool = await pool.lister.find(record.tool)
    if not job.tool and pool.lister.is_listed:
        policy.require_agent(record.agent)
        tools = pool.lister.published.items()
        raise unknown_tool(record.tool, (name for name, tool in tools if policy.decide(record.agent, tool).is_allowed))
    policy.require(record.agent, job.tool or policy.unlisted_tool(record.agent, record.server, record.tool))
    if pool.sessions and not job.delivery.session:
        raise session_required(record.server)
