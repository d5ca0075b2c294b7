"""Translates other MCP clients' ways of describing a login into toolq's `oauth` block."""

import re
from collections.abc import Callable
from typing import Any

from toolq_config.server_settings import OAuth

_ALIASES = {
    "client_id": "clientId",
    "client_secret": "clientSecret",  # Codex
    "callback_port": "callbackPort",
    "callback_url": "redirectUri",
    "CLIENT_ID": "clientId",
    "CLIENT_SECRET": "clientSecret",  # Cursor
    "scope": "scopes",
    "redirect_uri": "redirectUri",  # OpenCode
}
_KNOWN = {field.alias for field in OAuth.model_fields.values()}
# Only the blocks of interactive clients have these, so they never describe the client credentials grant.
_INTERACTIVE = {"enabled", "authorizationUrl", "authServerMetadataUrl"}
_WELL_KNOWN = re.compile(r"/\.well-known/(oauth-authorization-server|openid-configuration)")


def translate_oauth(entry: dict[str, Any], warn: Callable[[str], None]) -> None:
    """Gathers a server's keys about OAuth under `oauth`, in toolq's spelling."""
    written = _take_block(entry)
    if not isinstance(written, dict):
        entry |= {} if written in (None, True) else {"oauth": written}
        return
    if written.get("enabled") is False:
        entry["oauth"] = False
        return
    block = {_ALIASES.get(key, str(key)): value for key, value in written.items() if key != "enabled"}
    if isinstance(block.get("scopes"), str):
        block["scopes"] = block["scopes"].replace(", ", " ").split()  # some issuers do want `a,b` as it is
    if isinstance(url := block.get("authServerMetadataUrl"), str) and _WELL_KNOWN.search(url):
        block.setdefault("issuer", _WELL_KNOWN.sub("", block.pop("authServerMetadataUrl")))
    is_client_credentials = "issuer" in block and ("clientSecret" in block or "privateKeyFile" in block)
    # If a misspelt `login: user` were ignored, all users would share one account.
    has_login = "login" in block or any(block[key] == "user" for key in block.keys() - _KNOWN)
    if has_login or (is_client_credentials and _INTERACTIVE.isdisjoint(written)):
        entry["oauth"] = block  # it is toolq's own, so an unknown key is an error
    elif _has_authorization_header(entry):
        warn("`oauth` is ignored, because the server has an Authorization header")
    else:
        entry["oauth"] = _known_keys(block, warn) | ({"login": "shared"} if is_client_credentials else {})


def _take_block(entry: dict[str, Any]) -> object:
    block = entry.pop("oauth", None)
    auth = entry.get("auth")
    if auth == "oauth" or (isinstance(auth, dict) and not {"CLIENT_ID", "scopes"}.isdisjoint(auth)):
        del entry["auth"]  # Codex's default, or Cursor's block
        block = auth if block is None and isinstance(auth, dict) else block
    codex_keys = {"scopes": "scopes", "oauth_resource": "resource"}
    beside = {ours: entry.pop(theirs) for theirs, ours in codex_keys.items() if theirs in entry}
    return beside | (block or {}) if beside and (block is None or isinstance(block, dict)) else block


def _has_authorization_header(entry: dict[str, Any]) -> bool:
    headers = entry.get("headers")
    return isinstance(headers, dict) and any(str(name).lower() == "authorization" for name in headers)


def _known_keys(block: dict[str, Any], warn: Callable[[str], None]) -> dict[str, Any]:
    for key in sorted(block.keys() - _KNOWN):
        advice = " (toolq finds endpoints in the metadata of `oauth.issuer`)" if key.endswith("Url") else ""
        warn(f"`oauth.{key}` is not a setting{advice}; it is ignored")
    return {key: value for key, value in block.items() if key in _KNOWN}
