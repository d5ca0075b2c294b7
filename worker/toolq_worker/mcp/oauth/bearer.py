"""Puts a login's access token on the requests of one connection, and deals with the server's refusals."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from functools import cached_property
from typing import Self

import anyio
import httpx2
import msgspec
from mcp.client.oauth import AuthorizationRequiredError, Challenge, OAuthError, OAuthUnavailableError, UserAuth
from msgspec.structs import replace

from toolq_broker.credentials.stored_login import ENDED, StoredLogin
from toolq_core.calls import TOOLS_CALL
from toolq_core.errors import LoginRequired, ToolqError
from toolq_core.text import one_line
from toolq_worker.mcp.interface import IssuerDown, ReconnectNow, Unreachable, Unsent
from toolq_worker.mcp.oauth import sdk_app
from toolq_worker.mcp.oauth.login import Login
from toolq_worker.mcp.oauth.metadata import has_oauth_metadata
from toolq_worker.mcp.oauth.store import LoginStore, has_expired

# The second token may be another worker's, and already out of date. The third is new.
_MOST_TOKENS_TRIED = 3
_MOST_TOKENS_OUTLASTED = 10
_REFRESH_LOST_SECONDS = 60.0
_WATCH_SECONDS = 10.0
_REGAIN_SECONDS = 2.0
# Calls work without these, and some servers refuse them whatever the token.
_OPTIONAL_METHODS = ("GET", "DELETE", "subscriptions/listen")
_CHANGED = "its login has changed"
_REJECTED = "the server rejects its tokens"
_CUT_SHORT = "a worker died while refreshing it, after the issuer had replaced its single-use token"


class _Message(msgspec.Struct):
    method: str = "POST"  # an answer to the server has none


class Bearer(httpx2.Auth):
    """A connection keeps the login that it opened with, or none. A session mustn't pass from one account to another.

    So when that login is replaced, removed or lost, the connection ends with `ReconnectNow`.
    """

    def __init__(self, login: Login, stored: StoredLogin | None, end: Callable[[Exception], None]) -> None:
        self._login = login
        self._opened_with = stored
        self._end = end
        self._store = LoginStore(login)
        self._was_accepted = False  # whether the server has accepted any of its requests

    @classmethod
    async def open(cls, login: Login, end: Callable[[Exception], None]) -> Self:
        """Raises `LoginRequired` if the config demands a login, and there is none."""
        demanded = login.launch.settings.login
        if demanded == "user" and login.user is None:
            raise LoginRequired("The server takes each user's own login, so the call must name a user.")
        stored = None if login.is_known_empty and not demanded else await login.read()
        if demanded and not stored:
            raise login.needed(None, None)
        return cls(login, stored, end)

    async def watch(self) -> None:
        """Ends the connection when its login changes, even if it is idle."""
        seen = self._opened_with
        while True:
            seen = await self._login.until_changed(seen, _WATCH_SECONDS)
            if not self._is_own(seen) or (seen and seen.lost):
                self._end(ReconnectNow(_CHANGED))
                return

    async def async_auth_flow(self, request: httpx2.Request) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        """Sends a request again after a 401, which says that it didn't run."""
        tried: list[str] = []
        token, outlasted = await self.token(), 0
        while True:
            if token:
                request.headers["Authorization"] = f"Bearer {token}"
            when_sent = self._store.latest
            response = yield request
            # A busy server may read a request only after its token has expired. That says nothing about the login.
            if response.status_code == 401 and has_expired(token, when_sent):
                if outlasted == _MOST_TOKENS_OUTLASTED:
                    raise Unsent("its tokens expire before the server reads them")
                token, outlasted = await self.token(token), outlasted + 1
                continue
            if response.is_success and request.method == "POST":  # many servers end a session whatever the token
                await self.note_accepted(request)
            if not (token := await self.next_token(response, token, tried, request)):
                return

    async def token(self, rejected: str | None = None, challenge: Challenge | None = None) -> str | None:
        """Returns the access token, which is refreshed if need be, or None on a connection that has no login.

        Raises `LoginRequired`, or `Unreachable` if the request should wait for another connection.
        """
        if not self._opened_with:
            return None
        try:
            with self._login.logins.requesting_tokens():
                token = await self._auth.get_access_token(rejected_token=rejected, challenge=challenge)
        except OAuthError as error:
            raise await self._without_token(error) from None
        if not self._is_own(self._store.latest):
            raise self._changed()
        self._login.launch.mask.add_token(token)
        return token

    async def next_token(
        self, response: httpx2.Response, sent: str | None, tried: list[str], request: httpx2.Request | None = None
    ) -> str | None:
        """Returns a token to send the request again with, or None if its response stands. It raises as `token` does."""
        challenge, stored = Challenge.from_response(response, self._login.url), self._store.latest
        if challenge is None:
            return None
        if sent is None:
            await self._raise_if_offered_login(challenge)
            return None
        if not stored or not self._is_own(stored):
            raise self._changed()
        if challenge.insufficient_scope:
            scopes = one_line(" ".join(challenge.scopes), 200)
            why = f"The present one lacks the scope {scopes}." if scopes else "The present one lacks a scope."
            if scopes and set(challenge.scopes) <= set(stored.scopes):  # or the advice would lead round in a circle
                why = f"The present one has the scope {scopes} that it asks for, so it may take another account."
            raise self._login.needed(why, await self._login.want_scopes(stored.id, challenge.scopes))
        tried.append(sent)
        is_hopeless = stored.lost and time.time() - stored.refreshed_at < _REFRESH_LOST_SECONDS
        if not is_hopeless and len(tried) < _MOST_TOKENS_TRIED:
            return await self.token(sent, challenge)
        method = _method_of(request) if self._was_accepted else None
        if method in _OPTIONAL_METHODS:
            return None
        raise await self._lost(stored, _REJECTED, method)

    async def note_accepted(self, request: httpx2.Request | None = None) -> None:
        """A lost login is regained if the issuer takes it, and the server accepts a call or what it had rejected.

        A handshake alone proves little, since many servers check the token only on other requests.
        """
        self._was_accepted = True
        before, now = self._opened_with, self._store.latest
        if not (before and before.lost and now and now.lost):
            return
        if now.rejected_method and _method_of(request) not in (now.rejected_method, TOOLS_CALL, None):
            return
        # The request has run, so trouble with Redis mustn't cost its answer. The next one will try again.
        with anyio.move_on_after(_REGAIN_SECONDS), suppress(OAuthError, ToolqError):
            if (await self._auth.status()).state == "authorized":
                await self._login.mark_working(before.id)
                self._opened_with = replace(before, lost=None)

    @cached_property
    def _auth(self) -> UserAuth:
        issuer = self._opened_with.issuer if self._opened_with else None
        return sdk_app.user_auth(self._login, self._store, issuer=issuer)

    def _is_own(self, stored: StoredLogin | None) -> bool:
        return (stored and stored.id) == (self._opened_with and self._opened_with.id)

    def _changed(self) -> Unreachable:
        self._end(ReconnectNow(_CHANGED))
        return Unreachable(_CHANGED)

    async def _raise_if_offered_login(self, challenge: Challenge) -> None:
        login = self._login
        if await login.read():
            raise self._changed()
        if challenge.resource_metadata_url or await has_oauth_metadata(login):
            login.logins.challenges[login.url] = challenge.params
            raise login.needed(None, None)

    async def _without_token(self, error: OAuthError) -> Exception:
        """Tells a lost login from one that will work again."""
        stored, said = self._store.latest, sdk_app.explain(error, self._login.launch)
        # The SDK gives up on a token endpoint that has failed for five minutes, but that may still be an outage.
        if isinstance(error, OAuthUnavailableError) or error.reason == "refresh_keeps_failing":
            return IssuerDown(f"its token can't be refreshed for now: {said}")
        if not stored or not self._is_own(stored):
            return self._changed()
        if not isinstance(error, AuthorizationRequiredError) and error.reason != "too_many_authorizations":
            return Unreachable(f"its token can't be refreshed: {said}")
        return await self._lost(stored, await self._why_lost(stored))

    async def _why_lost(self, stored: StoredLogin) -> str:
        failure = None
        with suppress(OAuthError):
            failure = (await self._auth.status()).failure
        if failure is None:
            return ENDED
        if failure.reason == "settings_changed":
            return "the server's `oauth` has changed"
        if stored.was_cut_short:
            return _CUT_SHORT
        return "the issuer refuses to refresh it" + (f" ({failure.error_code})" if failure.error_code else "")

    async def _lost(self, stored: StoredLogin, why: str, rejected_method: str | None = None) -> Exception:
        if not (marked := await self._login.mark_lost(stored.id, why, rejected_method)):
            return self._changed()
        self._end(ReconnectNow(_CHANGED))
        return self._login.needed(f"The last one was lost: {marked.lost}.", marked)


def _method_of(request: httpx2.Request | None) -> str | None:
    """The method of the MCP message in a request, or else its HTTP method. A WebSocket has no such requests."""
    if request is None:
        return None
    if request.method != "POST":
        return request.method
    # A request that follows a redirect has only the stream of the first one's body.
    return msgspec.json.decode(request.read(), type=_Message).method
