"""The routes for a user's own accounts on servers. The token or the Toolq-User header names the user."""

from toolq_core import api
from toolq_gateway.api.routes import ApiRequest, Parameters, Routes

routes = Routes()


class AccountQuery(Parameters):
    server: api.Name


@routes.add("GET /v1/accounts", api.ListedAccounts)
async def list_accounts(request: ApiRequest, query: Parameters) -> api.ListedAccounts:
    """Says of each server that takes users' own credentials whether the user has connected it."""
    return api.ListedAccounts(await request.fleet.accounts.list(request.agent, request.user))


@routes.add("POST /v1/accounts/{server}/link", api.NewLink, query=AccountQuery)
async def make_connect_link(request: ApiRequest, query: AccountQuery) -> api.NewLink:
    """Gives a link at which the user connects their account on the server. Show it to that user alone."""
    link = await request.links.make(request.identity, query.server)
    return api.NewLink(request.links.url_of(link, request.headers), link.expires * 1000)


@routes.add("DELETE /v1/accounts/{server}", api.Applied, query=AccountQuery)
async def disconnect_account(request: ApiRequest, query: AccountQuery) -> api.Applied:
    """Ends the user's login to the server, and removes the secrets that it uses. `applied` is false if none existed."""
    return api.Applied(await request.fleet.accounts.disconnect(request.agent, query.server, request.user))
