"""Checks a request against the catalog, and makes a submission of it.

A worker would refuse whatever is refused here. Refusing early tells the caller sooner, and keeps the queue clear.
"""

from contextlib import suppress

from toolq_broker.backend.live_catalog import LiveCatalog
from toolq_broker.calls import submit
from toolq_broker.calls.submit import Submission, session_digest
from toolq_core.arguments import encode_arguments
from toolq_core.calls import CallRequest
from toolq_core.errors import (
    BrokerUnavailable,
    Denied,
    InvalidArguments,
    LoginRequired,
    ServerUnavailable,
    ToolqError,
    UnknownTool,
)
from toolq_core.limits import QueueLimits
from toolq_core.names import checked_name
from toolq_core.skill_catalog import SKILL_TOOL
from toolq_core.tools import Tool, server_unavailable, session_required


async def prepare(catalog: LiveCatalog, request: CallRequest, *, is_retry: bool = False) -> Submission:
    agent, user, name, server = request.agent, request.options.user, str(request.name), request.server
    if user is not None:
        checked_name("user", user)  # now, because a refusal is audited under it
    await catalog.fresh()
    if server:  # a request for resources or prompts; the caller chose its server from this same catalog
        if not catalog.manifest.queue_limits_of(server):
            unavailable = catalog.current.for_agent(agent).unavailable
            raise server_unavailable(server, unavailable.get(server, "the fleet has no such server"))
        return _submission(catalog, request, Tool.for_method(server, name))
    if not (tool := catalog.current.find(agent, name)):
        await catalog.fresh(recheck=True)
    try:
        return as_submission(catalog, request, tool or require_tool(catalog, agent, name), is_retry=is_retry)
    except ToolqError as refusal:
        step = request if request.parent else None
        await audit_refusal(catalog, agent, name, request.arguments, refusal, user, request.options.key, step)
        await mention_key_holder(catalog, agent, request.options.key, refusal, user)
        raise


def require_tool(catalog: LiveCatalog, agent: str | None, name: str) -> Tool:
    current = catalog.current
    if name == SKILL_TOOL:
        raise InvalidArguments("The skill tool answers at once, and has no call to wait for. Use `call`.")
    if not catalog.stamp and not current.tools:
        raise ServerUnavailable(
            "No catalog has been published. Start `toolq registry` and a worker, or check the namespace."
        )
    if not (tool := current.find(agent, name) or current.find_unlisted(agent, name)):
        raise current.refusal(agent, name)
    return tool


def as_submission(catalog: LiveCatalog, request: CallRequest, tool: Tool, *, is_retry: bool = False) -> Submission:
    submission = _submission(catalog, request, tool)
    if submission.queue_limits.has_sessions and not submission.session and not is_retry:
        raise session_required(tool.server)
    return submission


async def mention_key_holder(
    catalog: LiveCatalog, agent: str | None, key: object, refusal: ToolqError, user: str | None = None
) -> None:
    """A resumed agent repeats its key. If its tool has gone since, it mustn't be told that the call never ran."""
    is_about_the_tool = isinstance(refusal, Denied | LoginRequired | ServerUnavailable | UnknownTool)
    if not (is_about_the_tool and isinstance(key, str) and key):
        return
    if holder := await submit.find_key_holder(catalog.link, agent, key, user):
        refusal.message += f" An earlier call with this key, {holder}, was accepted and may have run."
        refusal.args, refusal.call_id, refusal.may_have_run = (refusal.message,), holder, True


async def audit_refusal(
    catalog: LiveCatalog,
    agent: str | None,
    name: str,
    given: object,
    refusal: ToolqError,
    user: str | None = None,
    key: object = None,
    step: CallRequest | None = None,
) -> None:
    arguments = None
    with suppress(ToolqError):
        arguments = encode_arguments(given, catalog.manifest.limits)
    tool = catalog.current.tools.get(name)
    with suppress(BrokerUnavailable):
        await submit.audit_refusal(catalog.link, refusal, name, tool, agent, user, arguments, key, step)


def _submission(catalog: LiveCatalog, request: CallRequest, tool: Tool) -> Submission:
    manifest, session = catalog.manifest, request.options.session
    limits = manifest.queue_limits_of(tool.server) or QueueLimits()
    arguments = encode_arguments(request.arguments, manifest.limits, tool.input_schema)
    is_in_session = limits.has_sessions and session is not None
    digest = session_digest(request.agent, session, tool.server, request.options.user) if is_in_session else None
    return Submission(request, tool, arguments, limits, digest, agent_policy=manifest.policy.of(request.agent))
