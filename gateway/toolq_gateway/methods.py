"""What each MCP method does."""

from collections.abc import Awaitable, Callable
from importlib.metadata import version

from mcp.shared.inbound import validate_mcp_param_headers
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND, MISSING_REQUIRED_CLIENT_CAPABILITY
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, MODERN_PROTOCOL_VERSIONS

from toolq._library import LISTS
from toolq._requests import audit_refusal, close_session, prepare_call, prepare_read
from toolq._skill_content import read_snapshot, run_skill_tool
from toolq_broker.calls import Submission
from toolq_core.errors import Denied, InvalidArguments, SessionLost, ToolqError, UnknownTool
from toolq_core.results import Result
from toolq_core.skill_catalog import SKILL_TOOL
from toolq_core.tools import Tool, unknown_tool
from toolq_gateway import results, views
from toolq_gateway.changes import Changes
from toolq_gateway.exchange import TASKS, Exchange, Json, RpcError
from toolq_gateway.fleet import Fleet
from toolq_gateway.relay import LOG_LEVELS, Relay
from toolq_gateway.sessions import Sessions
from toolq_gateway.skills import EXTENSION as SKILLS
from toolq_gateway.skills import Skills
from toolq_gateway.subscriptions import Subscriptions
from toolq_gateway.tasks import Tasks

Handler = Callable[[Exchange], Awaitable[Json]]

_INFO = {"name": "toolq", "version": version("toolq")}
_CACHEABLE = {"server/discover", "tools/list", "resources/read", "skills/list", "skills/get", *LISTS}
_LEGACY_NOT_FOUND = -32002
_URL_ELICITATION_REQUIRED = -32042
# Servers come and go during a client's session, so all that one of them might offer is declared.
_CAPABILITIES: dict[str, Json] = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True, "subscribe": True},
    "completions": {},
    "logging": {},
    "extensions": {SKILLS: {"directoryRead": True}},
}


class Methods:
    def __init__(self, fleet: Fleet, sessions: Sessions, changes: Changes) -> None:
        self._fleet = fleet
        self._sessions = sessions
        subscriptions = Subscriptions(fleet, sessions, changes)
        self._tasks = Tasks(fleet)
        self._skills = Skills(fleet)
        shared: dict[str, Handler] = {
            "skills/list": self._skills.list,
            "skills/get": self._skills.get,
            "resources/directory/read": self._skills.read_directory,
            "tools/list": self._list_tools,
            "tools/call": self._call_tool,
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
            "tasks/get": self._tasks.get,
            "tasks/update": self._tasks.update,
            "tasks/cancel": self._tasks.cancel,
        }

    async def handle(self, exchange: Exchange) -> Json:
        """The result. Raises `RpcError`."""
        handler = (self._modern if exchange.is_modern else self._legacy).get(exchange.method)
        if handler is None:
            raise RpcError(
                METHOD_NOT_FOUND, "Method not found", exchange.method[:200], status=404 if exchange.is_modern else 200
            )
        try:
            self._fleet.manifest.policy.require_agent(exchange.caller.agent)  # a stdio client's may have been removed
            result = await handler(exchange)
        except ToolqError as error:
            result = self._explain(exchange, error)
        if not exchange.is_modern:
            return result
        freshness = (
            {"ttlMs": 0, "cacheScope": "private"}
            if exchange.method in _CACHEABLE and "resultType" not in result
            else {}
        )
        return {"resultType": "complete", **freshness, **result}

    def _explain(self, exchange: Exchange, error: ToolqError) -> Json:
        upstream = error.upstream or {}
        code, is_tool_call = upstream.get("code"), exchange.method == "tools/call"
        # These are the server's word to the client itself, which has to act on them.
        is_for_client = code in (MISSING_REQUIRED_CLIENT_CAPABILITY, _URL_ELICITATION_REQUIRED) or (
            exchange.params.keys() & {"inputResponses", "requestState"}
        )
        if isinstance(code, int) and (is_for_client or not is_tool_call):
            code = INVALID_PARAMS if code == _LEGACY_NOT_FOUND and exchange.is_modern else code
            status = 400 if code == MISSING_REQUIRED_CLIENT_CAPABILITY and exchange.is_modern else 200
            raise RpcError(code, str(upstream.get("message")), upstream.get("data"), status=status)
        if is_tool_call and not isinstance(error, UnknownTool):
            return results.error_result(error)
        data = (
            {"toolq/error": results.error_fields(error)} | {"uri": exchange.params["uri"]}
            if "uri" in exchange.params
            else None
        )
        is_callers_fault = isinstance(error, UnknownTool | InvalidArguments | Denied)
        raise RpcError(INVALID_PARAMS if is_callers_fault else INTERNAL_ERROR, f"{error.code}: {error.message}", data)

    async def _initialize(self, exchange: Exchange) -> Json:
        wanted, capabilities = exchange.params.get("protocolVersion"), exchange.params.get("capabilities", {})
        if not isinstance(wanted, str) or not isinstance(capabilities, dict):
            raise RpcError(INVALID_PARAMS, "`initialize` needs a `protocolVersion` and `capabilities`.")
        kept = {name: capabilities[name] for name in ("elicitation", "sampling", "roots") if name in capabilities}
        if len(repr(kept)) > 2048:
            raise RpcError(INVALID_PARAMS, "The `capabilities` are too large.")
        exchange.session = await self._sessions.open(exchange.caller, kept)
        revision = wanted if wanted in HANDSHAKE_PROTOCOL_VERSIONS else HANDSHAKE_PROTOCOL_VERSIONS[-1]
        return {
            "protocolVersion": revision,
            "capabilities": _CAPABILITIES,
            "serverInfo": _INFO,
            **self._instructions(exchange),
        }

    async def _discover(self, exchange: Exchange) -> Json:
        return {
            "supportedVersions": MODERN_PROTOCOL_VERSIONS,
            "capabilities": _CAPABILITIES | {"extensions": {**_CAPABILITIES["extensions"], TASKS: {}}},
            "_meta": {"io.modelcontextprotocol/serverInfo": _INFO},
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

    async def _view(self, exchange: Exchange, *, recheck: bool = False) -> views.View:
        agent, server = exchange.caller
        catalog = (await self._fleet.offering(recheck=recheck)).for_agent(agent)
        own = self._fleet.manifest.policy.of(agent)
        return views.view_of(catalog, server, own.discovery == "search", own.short_names)

    async def _list_tools(self, exchange: Exchange) -> Json:
        listed = (await self._view(exchange, recheck=True)).definitions(is_modern=exchange.is_modern)
        skill = None if exchange.caller.server else (await read_snapshot(self._fleet, exchange.caller.agent)).tool
        return {"tools": [*listed, skill.definition] if skill else listed}

    async def _call_tool(self, exchange: Exchange) -> Json:
        name, arguments = exchange.params.get("name"), exchange.params.get("arguments")
        agent, view = exchange.caller.agent, await self._view(exchange)
        given = arguments if isinstance(arguments, dict) else {}
        if name == SKILL_TOOL and not exchange.caller.server:
            return await run_skill_tool(self._fleet, agent, given)
        is_direct = not view.is_behind_search or name not in (views.SEARCH, views.DESCRIBE, views.CALL)
        if is_direct:
            tool = await self._find_tool(exchange, view, name, arguments)
            mirrors = exchange.is_modern and exchange.headers and tool.has_header_params
            if mirrors and (rejection := validate_mcp_param_headers(tool.input_schema, given, exchange.headers or {})):
                raise RpcError(rejection.code, rejection.message, status=400)
        elif name == views.SEARCH:
            return view.search(str(given.get("query", "")), given.get("limit"))
        else:
            arguments = given.get("arguments")
            try:
                tool = await self._find_tool(exchange, view, given.get("name"), arguments)
            except UnknownTool as error:
                return results.error_result(error)  # here the name is the model's argument
            if name == views.DESCRIBE:
                return view.describe(tool)
        key = exchange.meta.get("toolq/key") or (exchange.headers or {}).get("idempotency-key")
        submission = await prepare_call(
            self._fleet, agent, tool.name, arguments, key=key, session=exchange.tool_session
        )
        if not isinstance(outcome := await self._relay(exchange, submission), Result):
            return outcome
        limit = self._fleet.manifest.policy.of(agent).max_output_bytes
        return results.tool_result(outcome, is_modern=exchange.is_modern, max_output_bytes=limit)

    async def _find_tool(self, exchange: Exchange, view: views.View, name: object, arguments: object) -> Tool:
        name, (agent, server) = str(name), exchange.caller
        if tool := view.tools.get(name) or (view := await self._view(exchange, recheck=True)).tools.get(name):
            return tool
        offering, public = await self._fleet.offering(), view.public_name_of(name)
        refusal = offering.refusal(agent, public)
        is_elsewhere = public in offering.tools and server not in (None, offering.tools[public].server)
        if isinstance(refusal, UnknownTool) or is_elsewhere or public in offering.for_agent(agent):
            refusal = unknown_tool(name, view.tools)  # with the names that this caller knows them by
        await audit_refusal(self._fleet, agent, public, arguments, refusal)
        raise refusal

    async def _list(self, exchange: Exchange) -> Json:
        items = await self._fleet.library.list_all(exchange.caller.agent, exchange.method, exchange.caller.server)
        return {LISTS[exchange.method][1]: [*items, *await self._skills.items(exchange)]}

    async def _forward(self, exchange: Exchange) -> Json:
        if from_skill := await self._skills.serve(exchange):
            return from_skill
        method, (agent, server), library = exchange.method, exchange.caller, self._fleet.library
        params = {
            name: value
            for name, value in exchange.params.items()
            if name not in ("_meta", "inputResponses", "requestState")
        }
        server, params = await library.route(agent, method, params, server)
        if method == "completion/complete" and server not in library.servers_with("completions", agent):
            return {"completion": {"values": []}}
        outcome = await self._relay(
            exchange, prepare_read(self._fleet, agent, server, method, params, session=exchange.tool_session)
        )
        return results.without_upstream_marks(outcome.raw) if isinstance(outcome, Result) else outcome

    async def _relay(self, exchange: Exchange, submission: Submission) -> Result | Json:
        try:
            return await Relay(exchange, self._fleet, self._sessions, self._tasks).run(submission)
        except SessionLost as error:
            if exchange.own_session is None or exchange.tool_session != exchange.own_session:
                raise
            # A client can't rename the session that its connection stands for. It has been told, and starts afresh.
            await close_session(self._fleet, exchange.caller.agent, exchange.own_session, [submission.tool.server])
            told = error.message.partition(" Start a new session")[0] + " The next call starts with a fresh one."
            raise SessionLost(told, call_id=error.call_id, may_have_run=error.may_have_run) from None
