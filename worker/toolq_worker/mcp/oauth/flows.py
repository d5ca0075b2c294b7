"""Starts, finishes and revokes a login, by talking to the server and its issuer."""

from contextlib import suppress

from mcp.client.oauth import OAuthError, OAuthUnavailableError, UserAuth

from toolq_broker.credentials.keyring import Undecryptable
from toolq_broker.credentials.login_requests import EndLogin, FinishLogin, LoginRequest, StartLogin
from toolq_broker.credentials.logins import ISSUER_HASH, Logout
from toolq_broker.credentials.stored_login import StoredLogin, read_login
from toolq_config.launch import LaunchError
from toolq_config.server_settings import OAuth
from toolq_core.errors import Denied, InvalidArguments, LoginRequired, ServerError, ServerUnavailable, ToolqError
from toolq_worker.mcp.oauth.login import Login
from toolq_worker.mcp.oauth.sdk_app import explain, known_challenge, user_auth
from toolq_worker.mcp.oauth.store import LoginStore

_WRONG_CALLBACKS = ("unknown_state", "wrong_user", "wrong_session", "wrong_server", "invalid_callback", "expired")


async def handle(login: Login, request: LoginRequest) -> object:
    try:
        match request:
            case StartLogin():
                return await _start(login, request)
            case FinishLogin():
                await _finish(login, request)
            case EndLogin():
                return await _log_out(login, request.by)
    except OAuthError as error:
        raise _as_toolq_error(error, login) from None
    except LaunchError as error:
        raise ServerError(f"The server's config has a problem: {login.launch.mask(str(error))}.") from None
    return None


async def _start(login: Login, request: StartLogin) -> str:
    stored, challenge = await _present(login), known_challenge(login)
    auth = await _auth_for_login(login, stored, redirect_uri=_redirect_uri(login, request))
    wanted = stored.wanted_scopes if stored else ()
    return (await auth.start_authorization(challenge, session_id=request.browser, additional_scopes=wanted)).url


async def _finish(login: Login, request: FinishLogin) -> None:
    auth = await _auth_for_login(login, await _present(login), by=request.by)
    await auth.finish_authorization(request.callback_url, session_id=request.browser)


async def _log_out(login: Login, by: str | None) -> Logout:
    vault = login.logins.vault
    try:
        stored = await read_login(vault, login.launch.name, login.user)
        why = await _delete_and_revoke(login, stored, by) if stored else "it had just been removed"
    except (Undecryptable, LaunchError) as error:
        await vault.delete(login.entry, action=login.action("logged_out", by=by))
        why = login.launch.mask(str(error))
    return Logout(why)


async def _delete_and_revoke(login: Login, stored: StoredLogin, by: str | None) -> str | None:
    """Returns why the tokens weren't revoked, if they weren't."""
    auth = user_auth(login, LoginStore(login, by), issuer=stored.issuer, url=stored.url)
    tokens = await auth.get_tokens()
    if await auth.delete_tokens():
        return None
    if tokens and not tokens.authorization_server.revocation_endpoint:
        return "the issuer has no revocation endpoint"
    return "the issuer is down, or refused"


async def _present(login: Login) -> StoredLogin | None:
    with suppress(LoginRequired):
        return await login.read()
    return None


async def _auth_for_login(
    login: Login, stored: StoredLogin | None, *, redirect_uri: str | None = None, by: str | None = None
) -> UserAuth:
    """Other clients' configs name a client and not its issuer. Then the first login's issuer is kept for the next."""
    oauth, store = login.launch.settings.oauth or OAuth(), LoginStore(login, by)
    issuer = stored.issuer if stored else None
    if oauth.client_id and not (oauth.issuer or issuer):
        issuer = (await user_auth(login, store, issuer=None).discover()).authorization_server.issuer
    return user_auth(login, store, issuer=issuer, redirect_uri=redirect_uri)


def _redirect_uri(login: Login, request: StartLogin) -> str:
    oauth = login.launch.settings.oauth
    if not (oauth and request.is_from_terminal):
        return request.redirect_uri
    if oauth.redirect_uri:
        return oauth.redirect_uri
    if oauth.callback_port:
        return f"http://localhost:{oauth.callback_port}/callback"
    is_registered = oauth.client_id or oauth.client_metadata_url  # with any port on loopback, but with one path
    return request.redirect_uri.replace(f"/{ISSUER_HASH}", "") if is_registered else request.redirect_uri


def _as_toolq_error(error: OAuthError, login: Login) -> ToolqError:
    if error.reason == "access_denied":
        return Denied("The login was declined at the issuer.")
    said = f"{explain(error, login.launch)}."
    if isinstance(error, OAuthUnavailableError) or isinstance(error.__cause__, OAuthUnavailableError):
        return ServerUnavailable(said)
    return InvalidArguments(said) if error.reason in _WRONG_CALLBACKS else ServerError(said)
