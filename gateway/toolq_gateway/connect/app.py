"""Takes a browser's request under /connect/ to its step, and sends the page."""

from collections.abc import Mapping
from urllib.parse import parse_qsl, urlencode

from toolq_broker.credentials.keyring import Undecryptable
from toolq_broker.credentials.logins import ISSUER_HASH
from toolq_core.errors import Denied, Overloaded, RateLimited, ToolqError
from toolq_gateway.connect import pages
from toolq_gateway.connect.browser import Browser
from toolq_gateway.connect.flow import CALLBACK_PATH, SIGNED_IN_PATH, ConnectFlow
from toolq_gateway.connect.layout import HEADERS, DeadEnd, Page, read_form, redirect
from toolq_gateway.connect.links import CONNECT_PREFIX, ConnectLink, Links
from toolq_gateway.connect.sign_in import SignIn, SignInState
from toolq_gateway.connect.visits import Visits
from toolq_gateway.exchange import Json
from toolq_gateway.reply import Message, Reply

_CLIENT_DOCUMENT = "client.json"
_TERMINALS_CALLBACK = "http://127.0.0.1/callback"  # that of `toolq login`, on any port


class ConnectApp:
    """Its requests bring no token. The link, and then the cookie, say what a browser may do."""

    def __init__(self, links: Links) -> None:
        self.sign_in: SignIn | None = None
        self._links = links

    async def serve(self, scope: Message, reply: Reply, headers: Mapping[str, str]) -> None:
        reply.headers += HEADERS
        try:
            base_url = self._links.base_url(headers)
            if scope["path"] == CONNECT_PREFIX + _CLIENT_DOCUMENT:
                return await reply.finish(200, _client_document(base_url))
            page = await self._route(scope, reply, base_url, Browser(headers.get("cookie", ""), base_url))
        except DeadEnd as end:
            page = end.page
        except Denied as error:
            page = pages.not_set_up(error.message)
        except Undecryptable as error:
            page = pages.not_set_up(f"What Redis holds of this link can't be read: {error}.")
        except (RateLimited, Overloaded) as error:
            page = pages.busy(429, error.message)
        except ToolqError as error:  # its message may have the address of Redis
            page = pages.busy(503, error.code)
        return await page.send(reply)

    async def _route(self, scope: Message, reply: Reply, base_url: str, browser: Browser) -> Page:
        def flow(link: ConnectLink) -> ConnectFlow:
            return ConnectFlow(self._links, self.sign_in, base_url, browser, link)

        path, query = scope["path"].removeprefix(CONNECT_PREFIX), scope["query_string"].decode("latin-1")
        answer = dict(parse_qsl(query))
        match scope["method"], path.split("/"):
            case "GET" | "HEAD", [token, "start"] if link := self._links.unseal(token, ConnectLink):
                reply.headers.append((b"set-cookie", browser.cookie))
                return await flow(link).show()
            case "POST", [token, "start"] if link := self._links.unseal(token, ConnectLink):
                return await flow(link).submit(await read_form(reply))
            case "GET", [name] if name == SIGNED_IN_PATH:
                if state := self._links.unseal(answer.get("state", ""), SignInState):
                    if isinstance(state.goal, ConnectLink):
                        return await flow(state.goal).finish_sign_in(state, answer)
                    return redirect(f"../approvals?{urlencode(answer)}")  # so the issuer needs only one redirect URI
            case "GET", ["callback", _]:
                link = await Visits(self._links.vault).link_of_login(answer.get("state", ""))
                return await flow(link).finish_login(f"{base_url}{path}?{query}", answer) if link else pages.EXPIRED
        return pages.INVALID


def _client_document(base_url: str) -> Json:
    """A Client ID Metadata Document, which a server's `oauth.clientMetadataUrl` may name."""
    return {
        "client_id": base_url + _CLIENT_DOCUMENT,
        "client_name": "toolq",
        "redirect_uris": [base_url + CALLBACK_PATH.replace(ISSUER_HASH, "cimd"), _TERMINALS_CALLBACK],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": "none",
    }
