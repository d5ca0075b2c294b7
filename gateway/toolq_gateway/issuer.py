"""Verifies JWTs against the public keys that their issuer publishes."""

import asyncio
import logging
import math
import time
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx2
import jwt
import msgspec

from toolq_config.fleet_settings import JwtSettings
from toolq_config.urls import check_trusted_url
from toolq_core.errors import InvalidArguments, describe
from toolq_core.names import checked_name
from toolq_core.proxies import ProxyTransport
from toolq_gateway.identity import Identity

log = logging.getLogger("toolq.gateway")

# HMAC is left out: anyone could sign a token with the issuer's public key as the secret.
_ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)] + ["EdDSA"]
_LEEWAY_SECONDS = 30
_KEYS_FRESH_SECONDS = 300.0
_KEYS_USABLE_SECONDS = 3600.0  # how long old keys are trusted while the issuer is unreachable
_FETCH_PAUSE_SECONDS = 2.0  # between fetches, so that tokens with made-up key ids can't flood the issuer
_FETCH_SECONDS = 5.0
_LONGEST_DOCUMENT = 1_000_000
_MOST_REMEMBERED = 10_000


class BadToken(Exception):
    """A token was refused. The message quotes nothing from the token, so it is safe to show."""


class IssuerUnreachable(Exception):
    pass


class Issuer:
    def __init__(self, settings: JwtSettings) -> None:
        self.settings = settings
        self._keys: list[jwt.PyJWK] = []
        self._fetched_at = self._tried_at = -math.inf
        self._fetching = asyncio.Lock()
        self._verified: dict[bytes, tuple[Identity, float]] = {}  # by the token's digest, with its expiry time

    async def identify(self, token: str, digest: bytes) -> Identity:
        age = time.monotonic() - self._fetched_at
        # While one request fetches new keys, the others go on with the old ones.
        if age > _KEYS_USABLE_SECONDS or (age > _KEYS_FRESH_SECONDS and not self._fetching.locked()):
            await self._fetch_keys()
        identity, good_until = self._verified.get(digest, (None, 0))
        if identity is None or time.time() >= good_until:
            claims, user_claim = await self._verify(token), self.settings.user_claim
            user = _name_in(claims, user_claim, "a user") if user_claim and user_claim in claims else None
            identity = Identity(_name_in(claims, self.settings.agent_claim, "an agent"), user)
            if len(self._verified) >= _MOST_REMEMBERED:
                self._verified.clear()
            self._verified[digest] = (identity, float(claims["exp"]) + _LEEWAY_SECONDS)
        return identity

    async def _verify(self, token: str) -> dict[str, Any]:
        settings = self.settings
        decode = partial(jwt.decode, audience=settings.audience, issuer=settings.issuer, leeway=_LEEWAY_SECONDS)
        try:
            header = jwt.get_unverified_header(token)
            if header.get("alg") not in _ALGORITHMS:
                raise BadToken("it isn't signed with a public-key algorithm")
            if not self._keys_for(header):
                await self._fetch_keys()
            for key in self._keys_for(header):
                try:
                    return decode(token, key.key, [header["alg"]], options={"require": ["exp", "iss", "aud"]})
                except (jwt.InvalidSignatureError, jwt.InvalidKeyError, TypeError):
                    continue  # the last two mean that this key is for another algorithm
        except jwt.ExpiredSignatureError:
            raise BadToken("it has expired") from None
        except (jwt.InvalidAudienceError, jwt.InvalidIssuerError):
            raise BadToken("it has another audience or issuer") from None
        except (jwt.PyJWTError, ValueError, OverflowError):
            raise BadToken("it is no agent's token, and no valid JWT") from None
        raise BadToken("no key of the issuer has signed it")

    def _keys_for(self, header: dict[str, Any]) -> list[jwt.PyJWK]:
        return [key for key in self._keys if header.get("kid") in (None, key.key_id)]

    async def _fetch_keys(self) -> None:
        async with self._fetching:
            if time.monotonic() - self._tried_at > _FETCH_PAUSE_SECONDS:
                try:
                    async with asyncio.timeout(_FETCH_SECONDS), httpx2.AsyncClient(transport=ProxyTransport()) as http:
                        document = await _get(http, self.settings.jwks_url or await self._discover(http))
                    keys = jwt.PyJWKSet.from_dict(document).keys
                    self._keys = [key for key in keys if key.public_key_use in (None, "sig")]
                    self._fetched_at, self._verified = time.monotonic(), {}
                except (httpx2.HTTPError, jwt.PyJWTError, TimeoutError, ValueError) as error:
                    log.warning("The keys of %s can't be read: %s", self.settings.issuer, describe(error))
                finally:
                    self._tried_at = time.monotonic()
        if time.monotonic() - self._fetched_at > _KEYS_USABLE_SECONDS:
            raise IssuerUnreachable

    async def _discover(self, http: httpx2.AsyncClient) -> str:
        scheme, host, path, *_ = urlsplit(self.settings.issuer)
        path = path.rstrip("/")
        try:
            about = await _get(http, f"{scheme}://{host}/.well-known/oauth-authorization-server{path}")
        except (httpx2.HTTPStatusError, msgspec.DecodeError):
            about = await _get(http, f"{scheme}://{host}{path}/.well-known/openid-configuration")
        if about.get("issuer") != self.settings.issuer:
            raise ValueError(f"its metadata is that of {str(about.get('issuer'))[:200]!r}")
        return check_trusted_url(str(about.get("jwks_uri")))


def _name_in(claims: dict[str, Any], claim: str, whose: str) -> str:
    try:
        return checked_name(claim, claims.get(claim))
    except InvalidArguments:
        raise BadToken(f"its `{claim}` claim isn't {whose}'s name") from None


async def _get(http: httpx2.AsyncClient, url: str) -> dict[str, Any]:
    body = b""
    async with http.stream("GET", url) as response:
        async for chunk in response.raise_for_status().aiter_bytes():
            if len(body := body + chunk) > _LONGEST_DOCUMENT:
                raise ValueError(f"{url} is over {_LONGEST_DOCUMENT:,} bytes")
    return msgspec.json.decode(body, type=dict[str, Any])
