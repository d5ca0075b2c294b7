"""The view of agents: those in the config, those that are paused, and any other name that is making calls."""

import msgspec

from toolq_broker.catalog.manifests import read_manifest
from toolq_broker.operate.agents import AgentActivity, read_activity
from toolq_broker.operate.status import read_paused_agents
from toolq_broker.redis.link import Link
from toolq_core.backend import Json
from toolq_core.policy import DEFAULT_AGENT, Policy
from toolq_dashboard.excerpts import Search

_IDLE = AgentActivity()


async def list_agents(link: Link, search: Search) -> Json:
    """The paused ones come first, and then the busiest."""
    policy, paused = (await read_manifest(link)).policy, set(await read_paused_agents(link))
    activity, is_exact = await read_activity(link)
    names = sorted({*(policy.agents or ()), *paused, *activity})
    found = [name for name in names if search.finds(name)]
    found.sort(key=lambda name: (name not in paused, -activity.get(name, _IDLE).open - activity.get(name, _IDLE).ended))
    page = search.page_of(found)
    items = [_describe(name, activity.get(name, _IDLE), policy, paused) for name in page["items"]]
    return page | {"items": items, "all": len(names), "isExact": is_exact}


def _describe(name: str, activity: AgentActivity, policy: Policy, paused: set[str]) -> Json:
    own, is_listed = policy.of(name), name in (policy.agents or ())
    return {
        "name": name,
        **msgspec.to_builtins(activity),
        "isAdmitted": policy.admits(name),
        "isPaused": name in paused,
        "fallsUnderDefault": not is_listed and DEFAULT_AGENT in (policy.agents or ()),
        "isPausedWithDefault": not is_listed and name != DEFAULT_AGENT and DEFAULT_AGENT in paused,
        "limits": {"rate": own.rate, "maxPending": own.max_pending, "weight": own.weight},
        "userLimits": own.per_user,
    }
