"""Routes each MCP method to its handler, and shapes the result or error for the caller's protocol revision."""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version

from mcp_types import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    MISSING_REQUIRED_CLIENT_CAPABILITY,
    SERVER_INFO_META_KEY,
    URL_ELICITATION_REQUIRED,
)
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, MODERN_PROTOCOL_VERSIONS

from toolq_broker.backend.resources import LISTS
from toolq_broker.mcp_clients.sessions import McpSessions
from toolq_core.apps import APPS, declared_apps
from toolq_core.calls import CallContext, CallOptions, CallRequest, unknown_call
from toolq_core.errors import Denied, InvalidArguments, SessionRequired, ToolqError, UnknownTool
from toolq_core.names import public_name
from toolq_core.results import Result
from toolq_gateway import results
from toolq_gateway.changes import Changes
from toolq_gateway.connect.elicitation import Elicitation
from toolq_gateway.connect.links import Links
from toolq_gateway.exchange import ROUND_PARAMS, TASKS, Exchange, Json, RpcError, forwarded_capabilities
from toolq_gateway.fleet import Fleet
from toolq_gateway.identity import with_user
from toolq_gateway.relay import LOG_LEVELS, relay
from toolq_gateway.revisions import readable_prompt
from toolq_gateway.skills import EXTENSION as SKILLS
from toolq_gateway.skills import SkillMethods
from toolq_gateway.subscriptions import SubscriptionMethods
from toolq_gateway.tasks import TaskMethods
from toolq_gateway.tools import ToolMethods

Handler = Callable[[Exchange], Awaitable[Json]]

_INFO = {"name": "toolq", "version": version("toolq")}
_CACHEABLE = {"server/discover", "tools/list", "resources/read", "skills/list", "skills/get", *LISTS}
_UNCACHED = {"ttlMs": 0, "cacheScope": "private"}
_LEGACY_NOT_FOUND = -32002
_CLIENT_ERRORS = (MISSING_REQUIRED_CLIENT_CAPABILITY, URL_ELICITATION_REQUIRED)
_HOW_TO_NAME_A_SESSION = (
    'Have the MCP client send the header `Toolq-Session: NAME` or `_meta["toolq/session"]`, with any name, or set '
    "`defaultSession: NAME` for this agent in toolq's config."
)
# Servers may join after a client has connected, so the gateway declares everything that a server might offer.
_CAPABILITIES: dict[str, Json] = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True, "subscribe": True},
    "completions": {},
    "logging": {},
    "extensions": {SKILLS: {"directoryRead": True}, APPS: {}},
}


class Methods:
    def __init__(self, fleet: Fleet, sessions: McpSessions, changes: Changes, links: Links) -> None:
        self._fleet = fleet
        self._sessions = sessions
        subscriptions = SubscriptionMethods(fleet, sessions, changes)
        self._elicitation = Elicitation(links, changes)
        tasks = TaskMethods(fleet, self._elicitation)
        self._relay = partial(relay, fleet, sessions, tasks)
        tools = ToolMethods(fleet, self._relay)
        self._skills = SkillMethods(fleet)
        shared: dict[str, Handler] = {
            "skills/list": self._skills.list_skills,
            "skills/get": self._skills.get,
            "resources/directory/read": self._skills.read_directory,
            "tools/list": tools.list,
            "tools/call": tools.call,
            **dict.fromkeys(LISTS, self._list),
            **dict.fromkeys(("resources/read", "prompts/get", "completion/complete"), self._forward),
        }
        self._legacy = shared | {
            "initialize": self._initialize,
            "ping": self._ping,
            "logging/setLevel": self._set_log_level,
            "resources/subscribe": subscriptions.subscribe,
            "resources/unsubscribe": subscriptions.subscribe,
        }
        self._modern = shared | {
            "server/discover": self._discover,
            "subscriptions/listen": subscriptions.listen,
            "tasks/get": tasks.get,
            "tasks/update": tasks.update,
            "tasks/cancel": tasks.cancel,
        }

    async def handle(self, exchange: Exchange) -> Json:
        """Returns the request's result, or raises `RpcError`.

        The agent is checked on every request, because a stdio client's agent may have been removed from the config
        since it connected.
        """
        handlers = self._modern if exchange.is_modern else self._legacy
        handler = self._resume if exchange.accepted_id else handlers.get(exchange.method)
        if handler is None:
            status = 404 if exchange.is_modern else 200
            raise RpcError(METHOD_NOT_FOUND, "Method not found", exchange.method[:200], status=status)
        try:
            policy, agent = self._fleet.manifest.policy, exchange.caller.agent
            policy.require_agent(agent)
            if (named := exchange.meta.get("toolq/user")) is not None:
                exchange.caller = await with_user(self._fleet, exchange.caller, named, _subject(exchange))
            exchange.own_session = exchange.own_session or policy.of(agent).default_session
            result = await self._elicitation.run(handler, exchange)
        except ToolqError as error:
            result = self._explain(exchange, error)
        if not exchange.is_modern:
            return result
        if exchange.method in _CACHEABLE and "resultType" not in result:
            # A server doesn't know that it answered for a user. And `private` means one token, which users may share.
            return {"resultType": "complete", **(result | _UNCACHED if exchange.caller.user else _UNCACHED | result)}
        return {"resultType": "complete", **result}

    def _explain(self, exchange: Exchange, error: ToolqError) -> Json:
        """Returns a failed tool call as a result that the model can read. Raises `RpcError` for other failures."""
        if isinstance(error, SessionRequired):
            error = SessionRequired(f"{error.message} {_HOW_TO_NAME_A_SESSION}", call_id=error.call_id)
        upstream = error.upstream or {}
        code, is_tool_call = upstream.get("code"), exchange.method == "tools/call"
        # The client itself has to act on these errors, so they reach it as the server sent them.
        is_for_client = code in _CLIENT_ERRORS or exchange.params.keys() & ROUND_PARAMS
        if isinstance(code, int) and (is_for_client or not is_tool_call):
            code = INVALID_PARAMS if code == _LEGACY_NOT_FOUND and exchange.is_modern else code
            status = 400 if code == MISSING_REQUIRED_CLIENT_CAPABILITY and exchange.is_modern else 200
            raise RpcError(code, str(upstream.get("message")), upstream.get("data"), status=status)
        if is_tool_call and not isinstance(error, UnknownTool):
            return results.error_result(error)
        uri = {"uri": exchange.params["uri"]} if "uri" in exchange.params else {}
        data = {"toolq/error": results.error_fields(error), **uri}
        is_callers_fault = isinstance(error, UnknownTool | InvalidArguments | Denied)
        raise RpcError(INVALID_PARAMS if is_callers_fault else INTERNAL_ERROR, f"{error.code}: {error.message}", data)

    async def _initialize(self, exchange: Exchange) -> Json:
        wanted, capabilities = exchange.params.get("protocolVersion"), exchange.params.get("capabilities", {})
        if not isinstance(wanted, str) or not isinstance(capabilities, dict):
            raise RpcError(INVALID_PARAMS, "`initialize` needs a `protocolVersion` and `capabilities`.")
        kept = forwarded_capabilities(capabilities)
        if len(repr(kept)) > 2048:
            raise RpcError(INVALID_PARAMS, "The `capabilities` are too large.")
        revision = wanted if wanted in HANDSHAKE_PROTOCOL_VERSIONS else HANDSHAKE_PROTOCOL_VERSIONS[-1]
        exchange.session = await self._sessions.open(exchange.opener, kept, revision)
        result = {"protocolVersion": revision, "capabilities": _CAPABILITIES, "serverInfo": _INFO}
        return result | self._instructions(exchange)

    async def _discover(self, exchange: Exchange) -> Json:
        return {
            "supportedVersions": MODERN_PROTOCOL_VERSIONS,
            "capabilities": _CAPABILITIES | {"extensions": {**_CAPABILITIES["extensions"], TASKS: {}}},
            "_meta": {SERVER_INFO_META_KEY: _INFO},
            **self._instructions(exchange),
        }

    def _instructions(self, exchange: Exchange) -> Json:
        listing = self._fleet.manifest.listed.get(exchange.caller.server or "")
        return {"instructions": listing.instructions} if listing and listing.instructions else {}

    async def _ping(self, exchange: Exchange) -> Json:
        return {}

    async def _set_log_level(self, exchange: Exchange) -> Json:
        if (level := exchange.params.get("level")) not in LOG_LEVELS:
            raise RpcError(INVALID_PARAMS, f"The `level` must be one of {', '.join(LOG_LEVELS)}.")
        await self._sessions.set_log_level(exchange.session or "", str(level))
        return {}

    async def _list(self, exchange: Exchange) -> Json:
        caller, apps = exchange.caller, declared_apps(exchange.capabilities)
        context = CallContext(capabilities=apps) if apps else None
        items = await self._fleet.resources.list_all(caller.agent, exchange.method, caller.server, context, caller.user)
        items = results.readable_list(items, exchange.method)
        return {LISTS[exchange.method][1]: [*items, *await self._skills.items(exchange)]}

    async def _forward(self, exchange: Exchange) -> Json:
        if from_skill := await self._skills.serve(exchange):
            return from_skill
        params = {name: value for name, value in exchange.params.items() if name not in ("_meta", *ROUND_PARAMS)}
        caller, ask = exchange.caller, partial(self._ask, exchange)
        return await self._fleet.resources.route(caller.agent, exchange.method, params, caller.server, ask, caller.user)

    async def _ask(self, exchange: Exchange, server: str, params: Json) -> Json:
        method, agent = exchange.method, exchange.caller.agent
        if method == "completion/complete" and server not in self._fleet.resources.servers_with("completions", agent):
            return {"completion": {"values": []}}
        options = CallOptions(session=exchange.tool_session, user=exchange.caller.user)
        request = CallRequest(agent, method, params, options, server)
        if not isinstance(outcome := await self._relay(exchange, request, server), Result):
            return outcome
        return _readable_item(outcome, exchange)

    async def _resume(self, exchange: Exchange) -> Json:
        if not exchange.resumes:
            raise unknown_call(
                exchange.accepted_id, " A stream resumes only for the agent, user and MCP session that began it."
            )
        if not isinstance(outcome := await self._relay(exchange, None, exchange.resumes.server), Result):
            return outcome
        if exchange.method != "tools/call":
            return _readable_item(outcome, exchange)
        limit = self._fleet.manifest.policy.of(exchange.caller.agent).max_output_bytes
        return results.tool_result(outcome, exchange.revision, max_output_bytes=limit)


def _subject(exchange: Exchange) -> str:
    """What the audit trail says that a request was for."""
    if exchange.method != "tools/call":
        return exchange.method
    name, server = str(exchange.params.get("name")), exchange.caller.server
    return public_name(server, name) if server else name


def _readable_item(outcome: Result, exchange: Exchange) -> Json:
    result = results.without_upstream_fields(outcome.raw)
    if exchange.method == "prompts/get":
        return readable_prompt(result, exchange.revision)
    return results.readable_contents(result)
