"""Verifies an issuer's JWTs, and reads what each grants."""

import time
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import jwt

from toolq_config.fleet_settings import JwtSettings
from toolq_core.errors import InvalidArguments
from toolq_core.names import checked_name
from toolq_gateway.identity import Identity
from toolq_gateway.issuer_keys import IssuerKeys

# HMAC is left out: anyone could sign a token with the issuer's public key as the secret.
_ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)] + ["EdDSA"]
_LEEWAY_SECONDS = 30
_MOST_REMEMBERED = 10_000

Claims = dict[str, Any]


class BadToken(Exception):
    """A token was refused. The message quotes nothing from the token, so it is safe to show."""


class Grant(NamedTuple):
    """What a valid token says."""

    identity: Identity
    servers: frozenset[str] | None  # those at whose /mcp/SERVER it is valid; None if it is for the whole gateway
    missing_scopes: list[str]
    good_until: float


class Issuer:
    def __init__(self, settings: JwtSettings, endpoints: Collection[str] = ()) -> None:
        """`endpoints` are the URLs of the gateway's /mcp. Each is an audience, and so is its /mcp/SERVER."""
        self.settings = settings
        self._audiences = {*settings.audience, *endpoints, *(f"{each}/" for each in endpoints)}
        self._endpoints = endpoints
        self.public_keys = IssuerKeys(settings)
        self._grants: dict[bytes, tuple[int, Grant]] = {}  # by the token's digest, with the version of the keys

    async def grant_of(self, token: str, digest: bytes) -> Grant:
        await self.public_keys.keep_fresh()
        known = self._grants.get(digest)
        if known is None or known[0] != self.public_keys.version or time.time() >= known[1].good_until:
            claims = await self.verify(token)
            if len(self._grants) >= _MOST_REMEMBERED:
                self._grants.clear()
            known = self._grants[digest] = (self.public_keys.version, self._grant(claims))
        return known[1]

    async def verify(self, token: str) -> Claims:
        """Checks the signature, the times, the issuer and the audience. Raises `BadToken` or `IssuerUnreachable`."""
        await self.public_keys.keep_fresh()
        try:
            claims = await self._decode(token)
        except jwt.ExpiredSignatureError:
            raise BadToken("it has expired") from None
        except jwt.InvalidIssuerError:
            raise BadToken("it has another issuer") from None
        except jwt.exceptions.InvalidSubjectError:
            raise BadToken("its `sub` isn't a string") from None
        except (jwt.PyJWTError, ValueError, OverflowError):
            raise BadToken("it is no agent's token, and no valid JWT") from None
        if self._servers_in(claims) == frozenset():
            advice = ". See jwt.audience and jwt.resource in the gateway's config" if self._endpoints else ""
            raise BadToken(f"it has another audience{advice}")
        return claims

    async def _decode(self, token: str) -> Claims:
        header = jwt.get_unverified_header(token)
        if header.get("alg") not in _ALGORITHMS:
            raise BadToken("it isn't signed with a public-key algorithm")
        for key in await self.public_keys.named(header.get("kid")):
            try:
                return jwt.decode(
                    token,
                    key.key,
                    [header["alg"]],
                    options={"require": ["exp", "iss", "aud"], "verify_aud": False},
                    issuer=self.settings.issuer,
                    leeway=_LEEWAY_SECONDS,
                )
            except (jwt.InvalidSignatureError, jwt.InvalidKeyError, TypeError):
                continue  # the last two mean that this key is for another algorithm
        raise BadToken("no key of the issuer has signed it")

    def _grant(self, claims: Claims) -> Grant:
        agent_claim, user_claim = self.settings.agent_claim, self.settings.user_claim
        user = _name_in(claims, user_claim, "a user") if user_claim and user_claim in claims else None
        if user and is_unverified(claims, user_claim):
            raise BadToken("the issuer hasn't verified its email address")
        identity = Identity(_name_in(claims, agent_claim, "an agent"), user)
        missing = [scope for scope in self.settings.scopes if not _has_scope(claims, scope)]
        return Grant(identity, self._servers_in(claims), missing, float(claims["exp"]) + _LEEWAY_SECONDS)

    def _servers_in(self, claims: Claims) -> frozenset[str] | None:
        audiences = [claims["aud"]] if isinstance(claims["aud"], str) else _texts(claims["aud"])
        if self._audiences.intersection(audiences):
            return None
        starts = [f"{endpoint}/" for endpoint in self._endpoints]
        paths = (each.removeprefix(start) for each in audiences for start in starts if each.startswith(start))
        return frozenset(unquote(path.removesuffix("/")) for path in paths)


def is_unverified(claims: Mapping[str, Any], claim: str | None) -> bool:
    """Some issuers let anyone enter any email address, and then say that they haven't verified it."""
    return claim == "email" and claims.get("email_verified", True) not in (True, "true")


def _name_in(claims: Claims, claim: str, whose: str) -> str:
    try:
        return checked_name(claim, claims.get(claim))
    except InvalidArguments:
        raise BadToken(f"its `{claim}` claim isn't {whose}'s name") from None


def _has_scope(claims: Claims, scope: str) -> bool:
    """Entra wants to be asked for `api://APP/tools.call`, and then writes only `tools.call` in `scp` or `roles`."""
    entras = {*_texts(claims.get("scp")), *_texts(claims.get("roles"))}
    if scope in entras or scope in _texts(claims.get("scope")):
        return True
    return "://" in scope and scope.rpartition("/")[2] in entras


def _texts(claim: object) -> list[str]:
    """The items of a claim that is a list, or a text with spaces between them. Anything else has none."""
    items = claim.split(" ") if isinstance(claim, str) else claim if isinstance(claim, list) else []
    return [item for item in items if isinstance(item, str) and item]
