"""The MCP methods with which a client subscribes to changes."""

from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY
from mcp_types import INVALID_PARAMS

from toolq_broker.mcp_clients.sessions import McpSessions
from toolq_gateway.changes import LIST_CHANGES, Changes, ChangeStream
from toolq_gateway.exchange import Exchange, Json, RpcError, notification
from toolq_gateway.fleet import Fleet

_MOST_WATCHED = 100
_LONGEST_URI = 2048


class SubscriptionMethods:
    def __init__(self, fleet: Fleet, sessions: McpSessions, changes: Changes) -> None:
        self._fleet = fleet
        self._sessions = sessions
        self._changes = changes

    async def subscribe(self, exchange: Exchange) -> Json:
        if not exchange.session:
            raise RpcError(INVALID_PARAMS, "A subscription needs a session. Send `initialize` first.")
        uri = exchange.params.get("uri")
        if exchange.method == "resources/unsubscribe":
            await self._sessions.watch(exchange.session, str(uri)[:_LONGEST_URI], "")
        else:
            [(server, uri)] = resources = await self._locate(exchange, [uri])
            if server in self._fleet.manifest.user_needs:
                refusal = f"Server {server!r} has a connection for each user, and so tells of no changes to resources."
                raise RpcError(INVALID_PARAMS, refusal)
            if not await self._sessions.watch(exchange.session, uri, server):
                raise RpcError(INVALID_PARAMS, "This session has as many subscriptions as it may. End some.")
            await self._changes.watch(resources)
        return {}

    async def listen(self, exchange: Exchange) -> Json:
        wanted = exchange.params.get("notifications")
        if not isinstance(wanted, dict):
            raise RpcError(INVALID_PARAMS, "`subscriptions/listen` needs `notifications`.")
        honoured: Json = {name: True for name in LIST_CHANGES if wanted.get(name) is True}
        meta = {SUBSCRIPTION_ID_META_KEY: exchange.id}
        stream = ChangeStream(exchange.caller, [LIST_CHANGES[name] for name in honoured], exchange.send, meta)
        if uris := wanted.get("resourceSubscriptions"):
            # Workers subscribe only on shared connections. Users' own close when idle, and one URI may differ by user.
            per_user = self._fleet.manifest.user_needs
            stream.resources = {each for each in await self._locate(exchange, uris) if each[0] not in per_user}
            await self._changes.watch(stream.resources)
            watched = {uri for _, uri in stream.resources}
            honoured["resourceSubscriptions"] = [uri for uri in uris if uri in watched]
        acknowledged = {"notifications": honoured, "_meta": meta}
        exchange.send(notification("notifications/subscriptions/acknowledged", acknowledged))
        await self._changes.serve(stream)
        return {"_meta": meta}

    async def _locate(self, exchange: Exchange, uris: object) -> set[tuple[str, str]]:
        if (
            not isinstance(uris, list)
            or len(uris) > _MOST_WATCHED
            or not all(isinstance(uri, str) and len(uri) <= _LONGEST_URI for uri in uris)
        ):
            raise RpcError(INVALID_PARAMS, f"Give up to {_MOST_WATCHED} URIs, each of up to {_LONGEST_URI} characters.")
        caller = exchange.caller
        return await self._fleet.resources.locate(caller.agent, uris, caller.server, caller.user)
