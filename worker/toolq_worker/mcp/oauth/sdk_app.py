"""Sets up the SDK's OAuth for one login, and puts its errors into the words of toolq's config."""

import re
from collections.abc import Callable
from dataclasses import replace

import httpx2
from mcp.client.oauth import (
    Challenge,
    Discovery,
    OAuthApp,
    OAuthError,
    OAuthSteps,
    PreRegistrationRequiredError,
    RegisteredClient,
    ServerSettings,
    StepContext,
    UserAuth,
)

from toolq_config.launch import Launch, LaunchError
from toolq_config.server_settings import OAuth
from toolq_core.errors import ToolqError, describe
from toolq_core.proxies import ProxyTransport
from toolq_core.text import one_line
from toolq_worker.mcp.oauth.client_key import assertion_provider
from toolq_worker.mcp.oauth.login import Login
from toolq_worker.mcp.oauth.store import LoginStore
from toolq_worker.mcp.tls import ssl_context

RESOURCE_METADATA_PATH = b"/.well-known/oauth-protected-resource"

_TOKEN_SECONDS = 20
# The SDK's advice names its own classes and arguments.
_SDK_ADVICE = re.compile(r"\. [^.]*(ServerSettings|client_metadata_url).*")
_ADVICE = {
    "insecure_server_url": "A login needs HTTPS, except on loopback",
    "issuer_not_listed": "If you trust the change, set `oauth.issuer`, or log out first",
    "resource_mismatch": "Check the `url`, or set `oauth.resource`",
    "client_rejected": "Check `oauth.clientId`, and its `clientSecret` or `privateKeyFile`",
    "refresh_keeps_failing": "If the issuer is up, log in again",
}


class _Steps(OAuthSteps):
    def __init__(self, login: Login) -> None:
        self._login = login

    async def discover(self, ctx: StepContext, /) -> Discovery:
        return await super().discover(replace(ctx, challenge=ctx.challenge or known_challenge(self._login)))


def known_challenge(login: Login) -> Challenge | None:
    """Some servers name their metadata or their scopes only when they refuse certain requests.

    Without a challenge, the SDK asks for one with a POST, on which a WebSocket server may hang up.
    """
    params = dict(login.logins.challenges.get(login.url, {}))
    if login.launch.transport == "websocket":
        params.setdefault("resource_metadata", str(resource_metadata_url(login)))
    return Challenge(server_url=login.url, params=params) if params else None


def resource_metadata_url(login: Login) -> httpx2.URL:
    url = httpx2.URL(login.url)
    return url.copy_with(raw_path=RESOURCE_METADATA_PATH + url.raw_path.partition(b"?")[0].rstrip(b"/"))


def http_clients(launch: Launch) -> Callable[[], httpx2.AsyncClient]:
    """Makes clients for metadata and tokens. They have the server's proxy and TLS settings, but not its headers."""
    verify = ssl_context(launch)
    return lambda: httpx2.AsyncClient(transport=ProxyTransport(launch.settings.proxy, verify=verify))


def user_auth(
    login: Login, store: LoginStore, *, issuer: str | None, redirect_uri: str | None = None, url: str | None = None
) -> UserAuth:
    """A client from the config goes only to `oauth.issuer`, or else to `issuer`. With neither, it is left out."""
    oauth = login.launch.settings.oauth or OAuth()
    client = None
    if oauth.client_id and (its_issuer := oauth.issuer or issuer):
        client = RegisteredClient(
            issuer=its_issuer,
            client_id=oauth.client_id,
            client_secret=oauth.client_secret,
            assertion_provider=assertion_provider(login.launch),
        )
    url = url or login.url
    try:
        settings = ServerSettings(
            client=client,
            issuer=oauth.issuer or None,
            resource=oauth.resource or None,
            scopes=oauth.scopes or None,
            redirect_uri=redirect_uri,
            allow_fixed_redirect_uri=True,  # a client that is registered beforehand has no other kind
            token_timeout=_TOKEN_SECONDS,
        )
        app = OAuthApp(
            "toolq",
            store=store,
            steps=_Steps(login),
            client_metadata_url=oauth.client_metadata_url,
            server_settings={url: settings},
            http_client_factory=http_clients(login.launch),
        )
        return app.auth(url, user_id=f"user {login.user}" if login.user else "shared")
    except (ValueError, OAuthError) as error:
        raise LaunchError(f"its `oauth` can't be used: {error}") from None


def explain(error: OAuthError, launch: Launch) -> str:
    """Says what went wrong and what to do, without a final full stop. It quotes nothing that an issuer wrote."""
    cause = error.__cause__
    if isinstance(error, PreRegistrationRequiredError):
        said = (
            f"The issuer {error.issuer} doesn't let toolq register itself. Register a client there, and set "
            "`oauth.clientId`, and `oauth.callbackPort` if it needs a fixed port"
        )
    elif isinstance(cause, ToolqError | httpx2.ProxyError):
        said = describe(cause)
    else:
        detail = f" ({describe(cause)})" if isinstance(cause, httpx2.ConnectError) else ""
        said = _SDK_ADVICE.sub("", str(error)).removeprefix("Refreshing keeps failing, so authorize again. ") + detail
        said += f". {advice}" if (advice := _ADVICE.get(error.reason)) else ""
    return one_line(launch.mask(said), 600).removesuffix(".")
