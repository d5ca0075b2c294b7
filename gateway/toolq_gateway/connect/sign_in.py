"""Learns who is at a browser, by OpenID Connect's code flow."""

import asyncio
import base64
import hashlib
import logging
import os
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Self
from urllib.parse import quote_plus

import httpx2
import msgspec

from toolq_config.fleet_settings import JwtSettings, SignInSettings
from toolq_config.loading import Config
from toolq_config.variables import Variables
from toolq_core.errors import UsageError, describe
from toolq_gateway.connect.links import ConnectLink
from toolq_gateway.issuer import BadToken, Issuer, is_unverified
from toolq_gateway.issuer_keys import IssuerUnreachable, read_document

log = logging.getLogger("toolq.gateway")

_ANSWER_SECONDS = 10


class SignInFailed(Exception):
    """The issuer answered, and didn't say who it is. The message holds no code and no token."""


class SignInState(msgspec.Struct, array_like=True):
    """A sign-in under way. It goes to the issuer, sealed, as the `state`, so starting one stores nothing."""

    goal: ConnectLink | str  # the link to open, or the id of a call to decide on, which is empty for the list of them
    browser: str
    verifier: str = msgspec.field(default_factory=secrets.token_urlsafe)

    @property
    def nonce(self) -> str:
        return _digest(f"nonce {self.verifier}")


class SignIn:
    def __init__(self, settings: SignInSettings, client_id: str, client_secret: str | None) -> None:
        self.settings = settings
        self._client_id = client_id
        self._client_secret = client_secret
        tokens = {"issuer": settings.issuer, "audience": client_id, "caFile": settings.ca_file}
        self._issuer = Issuer(JwtSettings.model_validate(tokens))

    @classmethod
    def of(cls, config: Config | None) -> Self | None:
        if not config or not (settings := config.fleet.connect.sign_in):
            return None
        variables = Variables(os.environ, config.plugin_folder)
        client_id, secret = variables.expand(settings.client_id), variables.expand(settings.client_secret or "")
        if variables.missing:
            raise UsageError(f"Set the variable {min(variables.missing)}, which `connect.signIn` uses.")
        if not client_id:
            raise UsageError("`connect.signIn.clientId` is empty.")
        return cls(settings, client_id, secret.strip() or None)

    async def url_for(self, state: SignInState, sealed: str, redirect_uri: str, *, afresh: bool) -> str:
        """`afresh` has the issuer ask who it is even if the browser is signed in. Raises `IssuerUnreachable`."""
        params = {
            "response_type": "code",
            "client_id": self._client_id,
            "redirect_uri": redirect_uri,
            "scope": " ".join(dict.fromkeys(["openid", *self.settings.scopes])),
            "state": sealed,
            "nonce": state.nonce,
            "code_challenge": _digest(state.verifier),
            "code_challenge_method": "S256",
            **({"prompt": "login"} if afresh else {}),
        }
        async with self._talking() as http:
            about = await self._issuer.public_keys.discover(http, "authorization_endpoint")
            return str(httpx2.URL(about["authorization_endpoint"]).copy_merge_params(params))

    async def user_of(self, state: SignInState, answer: Mapping[str, str], redirect_uri: str) -> str:
        """`answer` is the query that the browser came back with. Raises `SignInFailed` or `IssuerUnreachable`."""
        if answer.get("iss", self.settings.issuer) != self.settings.issuer:
            raise SignInFailed("The answer came from another issuer.")
        if "code" not in answer:
            raise SignInFailed(f"The issuer answered {answer.get('error', '')[:100]!r}.")
        try:
            claims = await self._issuer.verify(await self._redeem(answer["code"], state.verifier, redirect_uri))
        except BadToken as error:
            raise SignInFailed(f"The ID token is refused: {error}.") from None
        if claims.get("nonce") != state.nonce or claims.get("azp", self._client_id) != self._client_id:
            raise SignInFailed("The ID token is that of another sign-in.")
        return _user_in(claims, self.settings.user_claim)

    async def _redeem(self, code: str, verifier: str, redirect_uri: str) -> str:
        form = {"grant_type": "authorization_code", "code": code, "redirect_uri": redirect_uri}
        form |= {"code_verifier": verifier, "client_id": self._client_id}
        async with self._talking() as http:
            about, login = await self._issuer.public_keys.discover(http, "token_endpoint"), None
            methods = about.get("token_endpoint_auth_methods_supported")
            if self._client_secret and isinstance(methods, list) and "client_secret_post" in methods:
                form["client_secret"] = self._client_secret
            elif self._client_secret:
                login = quote_plus(self._client_id), quote_plus(self._client_secret)
            async with http.stream("POST", about["token_endpoint"], data=form, auth=login) as response:
                if response.is_server_error:
                    response.raise_for_status()
                tokens = msgspec.json.decode(await read_document(response), type=dict[str, Any])
        if not isinstance(id_token := tokens.get("id_token"), str):
            raise SignInFailed(f"The issuer gave no ID token, and answered {str(tokens.get('error', ''))[:100]!r}.")
        return id_token

    @asynccontextmanager
    async def _talking(self) -> AsyncIterator[httpx2.AsyncClient]:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS), self._issuer.public_keys.connect() as http:
                yield http
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
            log.warning("Nobody can sign in at %s: %s", self.settings.issuer, describe(error))
            raise IssuerUnreachable from None


def _user_in(claims: Mapping[str, Any], claim: str) -> str:
    if not isinstance(user := claims.get(claim), str):
        raise SignInFailed(f"The ID token has no `{claim}` claim. See `connect.signIn.userClaim` and `scopes`.")
    if is_unverified(claims, claim):
        raise SignInFailed("The issuer hasn't verified this email address.")
    return user


def _digest(text: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
