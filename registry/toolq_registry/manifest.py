"""Builds the next manifest from the workers' reports, with no I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial, reduce
from operator import attrgetter, or_

from msgspec.structs import replace

from toolq_core.fleet import ClosedServer, Listing, Manifest, Replica, ServerState, UserNeeds
from toolq_core.limits import Limits, QueueLimits

A_DAY_MS = 86_400_000

_lease = attrgetter("lease")  # to choose the same replica each time, in whatever order they are read


def build_manifest(
    previous: Manifest,
    replicas: Iterable[Replica],
    names: Mapping[str, Collection[str]],
    configured: Collection[str],
    limits: Limits,
    now: int,
) -> Manifest:
    """Decides for each server whether it is listed, unavailable or closed.

    `names` maps each tool list's digest to its tools' public names. `configured` names the servers in the registry's
    own config.
    """
    by_server: dict[str, list[Replica]] = defaultdict(list)
    for replica in replicas:
        by_server[replica.server].append(replica)
    listed: dict[str, Listing] = {}
    unavailable: dict[str, str] = {}
    closed: dict[str, ClosedServer] = {}
    owners: dict[str, str] = {}
    needs: dict[str, UserNeeds] = {}
    unlisted: dict[str, QueueLimits] = {}

    def close(server: str, reason: str) -> None:
        closed[server] = ClosedServer(reason, previous.closed[server].since if server in previous.closed else now)

    for server in _by_precedence(previous, by_server, configured):
        live = [replica for replica in by_server[server] if replica.state is not ServerState.REMOVED]
        was_removed = server in previous.configured or bool(by_server[server])
        if live and all(replica.state.is_closed for replica in live):
            best = min(live, key=lambda replica: replica.state.rank)
            is_disabled = best.state is ServerState.DISABLED
            unavailable[server] = f"it is disabled ({best.last_error})" if is_disabled else best.last_error or ""
            close(server, unavailable[server])
        elif not live and server not in configured and was_removed:
            close(server, "it was removed from the config")
        elif listing := _listing(previous.listed.get(server), live, now):
            if taken := next((name for name in names[listing.digest] if name in owners), None):
                owner = owners[taken]
                unavailable[server] = f"its tool {taken} has the same public name as one of {owner!r}; rename a server"
            else:
                listed[server] = listing
                owners.update(dict.fromkeys(names[listing.digest], server))
        elif per_user := [replica for replica in live if replica.user_needs and not replica.last_error]:
            unlisted[server] = _queue_limits(min(per_user, key=_lease), per_user)
            unavailable[server] = _waits_for_a_user(_user_needs(None, per_user) or UserNeeds())
        elif live:
            error = next((replica.last_error for replica in live if replica.last_error), None)
            unavailable[server] = f"it hasn't connected ({error})" if error else "it is still connecting"
            if error and all(replica.state.is_ready for replica in live):
                unavailable[server] = error  # its tool list was refused
        elif server in configured:
            unavailable[server] = "no worker serves it; start `toolq worker CONFIG`"
        elif server in previous.closed and now - previous.closed[server].since < A_DAY_MS:
            closed[server] = previous.closed[server]
        if (server in listed or server in unavailable) and (own := _user_needs(previous.user_needs.get(server), live)):
            needs[server] = own

    # Keep a removed server in `configured` until its workers have gone, so that a later pass knows to close it.
    lingering = [server for server in previous.configured if server in listed or server in unavailable]
    in_config = tuple(sorted({*configured, *lingering}))
    listed = dict(sorted(listed.items()))
    return Manifest(
        previous.generation, listed, unavailable, closed, in_config, limits, user_needs=needs, unlisted=unlisted
    )


def _waits_for_a_user(needs: UserNeeds) -> str:
    steps = ["logged in"] * needs.login + [f"set the secret {name!r}" for name in needs.secrets]
    return f"its tools will be listed once a user has {' and '.join(steps)}"


def _user_needs(before: UserNeeds | None, live: list[Replica]) -> UserNeeds | None:
    """During a rollout, a call may go to a worker with either config, so a user needs what each asks for."""
    if not live:
        return before
    reported = [replica.user_needs for replica in live if replica.user_needs]
    return reduce(or_, reported) if reported else None


def _by_precedence(
    previous: Manifest, by_server: Mapping[str, list[Replica]], configured: Collection[str]
) -> list[str]:
    """Orders the servers by who keeps a contested tool name: those already listed first, then the oldest tool list."""

    def precedence(server: str) -> tuple[bool, int, str]:
        times = [replica.listed_at for replica in by_server.get(server, ()) if replica.digest]
        return server not in previous.listed, max(times, default=0), server

    return sorted({*by_server, *configured, *previous.listed, *previous.closed, *previous.configured}, key=precedence)


def _listing(before: Listing | None, live: list[Replica], now: int) -> Listing | None:
    if with_tools := [replica for replica in live if replica.digest]:
        # The newest list wins, but not from a worker that is leaving while another stays.
        newest = max(with_tools, key=partial(_rank, listed_by=before.listed_by if before else None))
        return Listing(
            newest.digest or "",
            _queue_limits(newest, with_tools),
            capabilities=newest.capabilities,
            instructions=newest.instructions,
            is_pinned=any(replica.is_pinned for replica in with_tools),
            listed_by=newest.listed_by,
        )
    if before and (per_user := [replica for replica in live if replica.user_needs]):
        # Their settings hold even while no user can connect to list the tools again.
        is_pinned = any(replica.is_pinned for replica in per_user)
        before = replace(before, queue_limits=_queue_limits(min(per_user, key=_lease), per_user), is_pinned=is_pinned)
    if before is None or live:
        return before and replace(before, unserved_since=None)
    # No worker serves it, as during a deploy. Keep its tools listed for a day, so that calls wait instead of failing.
    since = before.unserved_since or now
    return replace(before, unserved_since=since) if now - since < A_DAY_MS else None


def _rank(replica: Replica, listed_by: str | None) -> tuple[bool, int, str | None, bool]:
    """Between equal lists, the user who has listed the tools so far goes on doing so."""
    is_staying = replica.state is not ServerState.DRAINING
    return is_staying, replica.listed_at, replica.digest, replica.listed_by == listed_by


def _queue_limits(chosen: Replica, replicas: list[Replica]) -> QueueLimits:
    return replace(chosen.queue_limits, has_sessions=any(replica.queue_limits.has_sessions for replica in replicas))
