"""Gives an MCP client a connect link: by URL elicitation if it declares that, and otherwise in the error's text."""

import time
from collections.abc import Awaitable, Callable

import anyio
import msgspec
from mcp_types import INVALID_PARAMS, URL_ELICITATION_REQUIRED

from toolq_core.accounts import advice_to_models
from toolq_core.errors import Denied, LoginRequired, ToolqError
from toolq_gateway.changes import Changes
from toolq_gateway.connect.links import ConnectLink, Links, retold
from toolq_gateway.connect.visits import Outcome, Visits
from toolq_gateway.exchange import ROUND_PARAMS, Exchange, Json, RpcError

_SINCE = "2025-11-25"
_METHODS = ("tools/call", "resources/read", "prompts/get")  # those that may ask for input
_STATE_PREFIX = "toolq-connect:"
# Clients give up on a request after a minute, and on a call after ten rounds.
_ROUND_SECONDS = 30
_MOST_ROUNDS = 8
_POLL_SECONDS = 0.5


class _ConnectRound(msgspec.Struct, array_like=True):
    """The `requestState` of a 2026 client whose user is connecting."""

    link: ConnectLink
    number: int = 0


class Elicitation:
    def __init__(self, links: Links, changes: Changes) -> None:
        self._links = links
        self._changes = changes
        self._visits = Visits(links.vault)

    async def run(self, handler: Callable[[Exchange], Awaitable[Json]], exchange: Exchange) -> Json:
        """Runs a request. A 2026 client sends it again when its user has agreed to connect, and it then waits."""
        state = exchange.params.get("requestState")
        is_first_round = state is None and "inputResponses" not in exchange.params
        is_ours = isinstance(state, str) and state.startswith(_STATE_PREFIX)
        if is_ours and (next_round := await self._wait_for_user(exchange, str(state))):
            return next_round
        try:
            return await handler(exchange)
        except LoginRequired as error:
            link = await self._links.for_error(error, exchange.caller)
            # A client repeats a request by itself after an elicitation, which is safe only if nothing has run.
            if link and is_first_round and not error.may_have_run and (asked := self._ask(link, exchange)):
                return asked
            raise self._in_words(error, link, exchange) from None

    async def explain(self, error: ToolqError, exchange: Exchange) -> ToolqError:
        """For a task that has failed, and so can't ask any more."""
        if isinstance(error, LoginRequired):
            return self._in_words(error, await self._links.for_error(error, exchange.caller), exchange)
        return error

    def _ask(self, link: ConnectLink, exchange: Exchange) -> Json | None:
        declared = exchange.capabilities.get("elicitation")
        takes_urls = isinstance(declared, dict) and "url" in declared and exchange.revision >= _SINCE
        link = msgspec.structs.replace(link, session=exchange.session)
        if not (takes_urls and exchange.method in _METHODS and (url := self._url(link, exchange))):
            return None
        params = {"mode": "url", "url": url, "message": f"Connect your {link.server} account, as {link.user}."}
        if not exchange.is_modern:
            data = {"elicitations": [params | {"elicitationId": link.id}]}
            raise RpcError(URL_ELICITATION_REQUIRED, f"{LoginRequired.code}: {_not_connected(link)}", data)
        question = {"method": "elicitation/create", "params": params}
        return self._input_required(_ConnectRound(link)) | {"inputRequests": {"connect": question}}

    async def _wait_for_user(self, exchange: Exchange, state: str) -> Json | None:
        """Returns the next round, or None when the user has connected and the request can run."""
        caller, round_ = exchange.caller, self._links.unseal(state.removeprefix(_STATE_PREFIX), _ConnectRound)
        if not round_ or ((link := round_.link).agent, link.user) != (caller.agent, caller.user):
            raise RpcError(INVALID_PARAMS, "The `requestState` belongs to no such call.")
        match exchange.params.get("inputResponses"):
            case {"connect": {"action": "decline" | "cancel"}}:
                raise _declined(link)
        exchange.params = {name: value for name, value in exchange.params.items() if name not in ROUND_PARAMS}
        deadline = anyio.current_time() + _ROUND_SECONDS
        while not (outcome := await self._visits.outcome(link)):
            if round_.number >= _MOST_ROUNDS or (time.time() > link.expires and not await self._visits.of(link)):
                fresh = await self._links.make(caller, link.server)
                raise self._in_words(LoginRequired(_not_connected(link)), fresh, exchange)
            if anyio.current_time() > deadline or self._changes.is_closing:
                return self._input_required(_ConnectRound(link, round_.number + 1))
            await anyio.sleep(_POLL_SECONDS)
        if outcome is Outcome.DECLINED:
            raise _declined(link)
        return None

    def _input_required(self, round_: _ConnectRound) -> Json:
        return {"resultType": "input_required", "requestState": _STATE_PREFIX + self._links.seal(round_)}

    def _in_words(self, error: LoginRequired, link: ConnectLink | None, exchange: Exchange) -> LoginRequired:
        if link is None:  # no user can mend it, and the message says what an operator can do
            return error
        url = self._url(link, exchange)
        return retold(error, f"{error.message} {advice_to_models(url)}", url, is_for_models=url is not None)

    def _url(self, link: ConnectLink, exchange: Exchange) -> str | None:
        try:
            return self._links.url_of(link, exchange.headers) if self._links.are_for_models else None
        except Denied:
            return None


def _not_connected(link: ConnectLink) -> str:
    return f"The user {link.user!r} has yet to connect their account on the server {link.server!r}."


def _declined(link: ConnectLink) -> LoginRequired:
    return LoginRequired(f"The user declined to connect {link.server!r}. Don't call it again unless they ask you to.")
