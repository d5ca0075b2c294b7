"""The methods that list tools and call them."""

from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
from mcp.shared.inbound import validate_mcp_param_headers
from mcp_types import INVALID_PARAMS

from toolq_broker.backend.requests import audit_refusal, mention_key_holder
from toolq_core.apps import app_uri, declared_apps, is_visible_to
from toolq_core.arguments import read_object
from toolq_core.calls import CallOptions, CallRequest
from toolq_core.errors import UnknownTool
from toolq_core.results import Result
from toolq_core.skill_catalog import SKILL_TOOL
from toolq_core.tools import Tool, unknown_tool
from toolq_gateway import results, tool_views
from toolq_gateway.call_keys import key_from_call_id
from toolq_gateway.exchange import Exchange, Json, RpcError
from toolq_gateway.fleet import Fleet


class ToolMethods:
    def __init__(self, fleet: Fleet, relay: Callable[[Exchange, CallRequest, str], Awaitable[Result | Json]]) -> None:
        self._fleet = fleet
        self._relay = relay

    async def list(self, exchange: Exchange) -> Json:
        view = await self._view(exchange, recheck=True)
        # A client that shows no apps would offer the model the tools that are meant only for apps.
        listed = view.definitions(is_modern=exchange.is_modern, for_models=not declared_apps(exchange.capabilities))
        skill = None if exchange.caller.server else (await self._fleet.skills.snapshot(exchange.caller.agent)).tool
        return {"tools": [*listed, skill.definition] if skill else listed}

    async def call(self, exchange: Exchange) -> Json:
        name, arguments = exchange.params.get("name"), exchange.params.get("arguments")
        if name is None:
            raise RpcError(INVALID_PARAMS, "tools/call needs the tool's `name` in its params.")
        agent, view = exchange.caller.agent, await self._view(exchange)
        read = partial(read_object, arguments, self._fleet.manifest.limits)
        settings = self._fleet.manifest.policy.of(agent)
        limit = settings.max_output_bytes
        if name == SKILL_TOOL and not exchange.caller.server:
            return results.cut_text(await self._fleet.skills.run_tool(agent, arguments), limit)
        headers = exchange.headers or {}
        if not view.is_discovery_tool(name):
            tool = await self._find(exchange, view, name, arguments)
            mirrors = exchange.is_modern and headers and tool.has_header_params
            if mirrors and (rejection := validate_mcp_param_headers(tool.input_schema, read(), headers)):
                raise RpcError(rejection.code, rejection.message, status=400)
        elif name == tool_views.SEARCH:
            given = read()
            return await view.search(self._fleet, str(given.get("query", "")), given.get("limit"))
        else:
            given = read()
            arguments = given.get("arguments")
            try:
                is_call = name == tool_views.CALL
                tool = await self._find(exchange, view, given.get("name"), arguments, may_be_unlisted=is_call)
            except UnknownTool as error:
                return results.error_result(error)  # the model chose this name, so let it read the error
            if name == tool_views.DESCRIBE:
                return view.describe(tool)
        key = exchange.key
        if key is None and settings.keys_from_call_ids:
            key = key_from_call_id(exchange.meta, tool, arguments)
        if isinstance(arguments, dict):
            _shrink(arguments)
        options = CallOptions(key, session=exchange.tool_session, user=exchange.caller.user)
        request = CallRequest(agent, tool.name, arguments, options)
        if not isinstance(outcome := await self._relay(exchange, request, tool.server), Result):
            return outcome
        return results.tool_result(outcome, exchange.revision, max_output_bytes=limit)

    async def _find(
        self,
        exchange: Exchange,
        view: tool_views.View,
        name: object,
        arguments: object,
        *,
        may_be_unlisted: bool = True,
    ) -> Tool:
        name, agent, server = str(name), exchange.caller.agent, exchange.caller.server
        if tool := view.find(name) or (view := await self._view(exchange, recheck=True)).find(name):
            return tool
        if declared_apps(exchange.capabilities) and (tool := _called_by_an_app(view, name)):
            return tool
        current, public = await self._fleet.catalog.fresh(), view.public_name_of(name)
        if may_be_unlisted and (tool := current.find_unlisted(agent, public)) and server in (None, tool.server):
            return tool
        refusal = current.refusal(agent, public)
        is_elsewhere = public in current.tools and server not in (None, current.tools[public].server)
        if isinstance(refusal, UnknownTool) or is_elsewhere or current.find(agent, public):
            refusal = unknown_tool(name, view.by_name())  # suggests names in the form that this caller uses
        await audit_refusal(self._fleet.catalog, agent, public, arguments, refusal, exchange.caller.user)
        await mention_key_holder(self._fleet.catalog, agent, exchange.key, refusal, exchange.caller.user)
        raise refusal

    async def _view(self, exchange: Exchange, *, recheck: bool = False) -> tool_views.View:
        return tool_views.View(await self._fleet.catalog.fresh(recheck=recheck), exchange.caller)


def _shrink(arguments: Json) -> None:
    """Replaces each list and object among the arguments with its JSON, in place, so that the request lets go of it too.

    As Python objects, many small rows take twenty times the memory, and would be kept until the call ends.
    """
    for name, value in arguments.items():
        if type(value) in (list, dict):
            arguments[name] = msgspec.Raw(msgspec.json.encode(value))


def _called_by_an_app(view: tool_views.View, name: str) -> Tool | None:
    """Finds a tool by its server's own name for it, which is all that an app knows. The name must fit just one.

    Any client can say that it shows apps, so a renamed tool isn't found by its old name here either.
    """
    tools = view.by_name().values()
    with_apps = {tool.server for tool in tools if app_uri(tool.definition)}
    named = [tool for tool in tools if tool.server in with_apps and tool.remote_name == tool.short_name == name]
    return named[0] if len(named) == 1 and is_visible_to(named[0].definition, "app") else None
