"""The public keys of an issuer of JWTs, from its own pages or from a file."""

import asyncio
import logging
import math
import os
import ssl
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2
import jwt
import msgspec

from toolq_config.fleet_settings import JwtSettings
from toolq_config.urls import check_trusted_url
from toolq_config.variables import Variables, path_from
from toolq_core.errors import UsageError, describe
from toolq_core.proxies import ProxyTransport

log = logging.getLogger("toolq.gateway")

_FRESH_SECONDS = 300.0
_USABLE_SECONDS = 3600.0  # how long old keys are trusted while new ones can't be read
_PAUSE_SECONDS = 2.0  # between readings, so that tokens with made-up key ids can't flood the issuer
_FETCH_SECONDS = 5.0
_LONGEST_DOCUMENT = 1_000_000


class IssuerUnreachable(Exception):
    pass


class _KeySet(msgspec.Struct):
    keys: list[dict[str, Any]]


class IssuerKeys:
    def __init__(self, settings: JwtSettings) -> None:
        """Raises `UsageError` if a file that the settings name can't be used."""
        self.version = 0  # rises whenever the keys change
        self._settings = settings
        self._file, self._ca_file = _path(settings.jwks_file), _path(settings.ca_file)
        self._fresh_seconds = _PAUSE_SECONDS if self._file else _FRESH_SECONDS
        self._document = b""
        self._keys: list[jwt.PyJWK] = []
        self._read_at = self._tried_at = -math.inf
        self._reading = asyncio.Lock()
        try:
            if self._file:
                self._take(_read_file(self._file))
            elif self._ca_file:
                self._tls()
        except (OSError, ValueError, jwt.PyJWTError) as error:
            setting = "jwksFile" if self._file else "caFile"
            raise UsageError(f"Can't use {self._file or self._ca_file}, as the {setting}: {describe(error)}") from None

    async def keep_fresh(self) -> None:
        age = time.monotonic() - self._read_at
        # While one request reads new keys, the others go on with the old ones.
        if age > _USABLE_SECONDS or (age > self._fresh_seconds and not self._reading.locked()):
            await self._read_again()

    async def named(self, key_id: object) -> list[jwt.PyJWK]:
        """The keys with this id, or all of them for None. An unknown id may be that of a new key."""
        if not any(key_id in (None, key.key_id) for key in self._keys):
            await self._read_again()
        return [key for key in self._keys if key_id in (None, key.key_id)]

    async def _read_again(self) -> None:
        async with self._reading:
            if time.monotonic() - self._tried_at > _PAUSE_SECONDS:
                try:
                    async with asyncio.timeout(_FETCH_SECONDS):
                        self._take(await (asyncio.to_thread(_read_file, self._file) if self._file else self._fetch()))
                except (httpx2.HTTPError, httpx2.InvalidURL, jwt.PyJWTError, OSError, ValueError) as error:
                    log.warning("The keys of %s can't be read: %s", self._settings.issuer, describe(error))
                finally:
                    self._tried_at = time.monotonic()
        if time.monotonic() - self._read_at > _USABLE_SECONDS:
            raise IssuerUnreachable

    def _take(self, document: bytes) -> None:
        if not document or document != self._document:
            listed = msgspec.json.decode(document, type=_KeySet).keys
            if any("d" in key for key in listed):
                raise ValueError("one of the keys is a private key")
            keys = jwt.PyJWKSet(listed).keys if listed else []  # an empty set withdraws every key
            self._keys = [key for key in keys if key.public_key_use in (None, "sig")]
            self._document, self.version = document, self.version + 1
        self._read_at = time.monotonic()

    def _tls(self) -> ssl.SSLContext | bool:
        return ssl.create_default_context(cafile=self._ca_file) if self._ca_file else True

    async def _fetch(self) -> bytes:
        async with self.connect() as http:
            try:
                url = self._settings.jwks_url or (await self.discover(http, "jwks_uri"))["jwks_uri"]
            except ValueError as error:
                raise ValueError(f"{error}. Check jwt.issuer, or set jwt.jwksUrl or jwt.jwksFile") from None
            return await _get(http, url)

    def connect(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(transport=ProxyTransport(verify=self._tls()))

    async def discover(self, http: httpx2.AsyncClient, field: str) -> dict[str, Any]:
        """Returns the metadata that has a trusted URL in this field. It tries RFC 8414's, and then OpenID's."""
        issuer, faults = self._settings.issuer, []
        scheme, host, path, *_ = urlsplit(issuer.rstrip("/"))
        for page in (f"/.well-known/oauth-authorization-server{path}", f"{path}/.well-known/openid-configuration"):
            try:
                about = msgspec.json.decode(await _get(http, f"{scheme}://{host}{page}"), type=dict[str, Any])
            except httpx2.HTTPStatusError as error:
                faults.append(f"{page} gives HTTP {error.response.status_code}")
            except msgspec.DecodeError:
                faults.append(f"{page} isn't a JSON object")
            else:
                if about.get("issuer") != issuer:
                    faults.append(f"{page} is the metadata of {str(about.get('issuer'))[:200]!r}")
                elif not about.get(field):
                    faults.append(f"{page} has no `{field}`")
                else:
                    return about | {field: check_trusted_url(str(about[field]))}
        raise ValueError(", and ".join(faults))


def _path(written: str | None) -> Path | None:
    if written is None:
        return None
    variables = Variables(os.environ, Path.cwd())
    path = path_from(Path.cwd(), variables.expand(written))
    if variables.missing:
        raise UsageError(f"Set the variable {min(variables.missing)}, which an issuer's settings name in a path.")
    return path


def _read_file(path: Path) -> bytes:
    with path.open("rb") as file:
        if len(document := file.read(_LONGEST_DOCUMENT + 1)) > _LONGEST_DOCUMENT:
            raise ValueError(f"the file is over {_LONGEST_DOCUMENT:,} bytes")
    return document


async def _get(http: httpx2.AsyncClient, url: str) -> bytes:
    async with http.stream("GET", url) as response:
        return await read_document(response.raise_for_status())


async def read_document(response: httpx2.Response) -> bytes:
    body = b""
    async for chunk in response.aiter_bytes():
        if len(body := body + chunk) > _LONGEST_DOCUMENT:
            raise ValueError(f"{response.url} is over {_LONGEST_DOCUMENT:,} bytes")
    return body
