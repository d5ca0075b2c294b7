"""The steps from opening a link to a connected account. Each gives the next page, or raises `DeadEnd`."""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import parse_qsl, urlsplit

from toolq_broker.credentials import logins
from toolq_broker.credentials.login_requests import NoHost
from toolq_broker.credentials.user_secrets import set_secret
from toolq_broker.credentials.vault import SECRET, VaultEntry
from toolq_broker.mcp_clients import changes
from toolq_core.errors import BrokerUnavailable, InvalidArguments, Overloaded, ServerUnavailable, ToolqError
from toolq_core.fleet import UserNeeds
from toolq_core.names import agent_as_actor
from toolq_gateway.connect import pages
from toolq_gateway.connect.browser import Browser
from toolq_gateway.connect.layout import FORM_TOKEN, DeadEnd, Form, Page, redirect
from toolq_gateway.connect.links import ConnectLink, Links
from toolq_gateway.connect.sign_in import SignIn, SignInFailed, SignInState
from toolq_gateway.connect.visits import Outcome, Visit, Visits
from toolq_gateway.issuer_keys import IssuerUnreachable

log = logging.getLogger("toolq.gateway")

SIGNED_IN_PATH = "signed-in"
CALLBACK_PATH = f"callback/{logins.ISSUER_HASH}"

_LONGEST_SECRET = 8192

Fields = Mapping[str, str]


class ConnectFlow:
    """One request of a browser's, about one link."""

    def __init__(
        self, links: Links, sign_in: SignIn | None, base_url: str, browser: Browser, link: ConnectLink
    ) -> None:
        self._links = links
        self._vault = links.vault
        self._visits = Visits(links.vault)
        self._sign_in = sign_in
        self._base_url = base_url
        self._browser = browser
        self._link = link
        self._form = Form(links.url_under(base_url, link), browser.form_token(link.id))

    async def show(self) -> Page:
        """It changes nothing, since a chat app fetches a link to preview it."""
        visit, needs = await self._open(is_new_page=True), await self._needs()
        if self._sign_in and not visit:
            return pages.before_sign_in(self._link, self._form, self._sign_in.settings.issuer)
        return await self._confirmation(needs)

    async def submit(self, fields: Fields) -> Page:
        if not self._browser.has_sent(fields.get(FORM_TOKEN, ""), self._link.id):
            return pages.OTHER_BROWSER
        visit, needs = await self._open(), await self._needs()
        if self._sign_in and not visit:
            return await self._start_sign_in(self._sign_in, afresh=pages.OTHER_ACCOUNT in fields)
        given = {name: value for name in needs.secrets if (value := fields.get(pages.SECRET_FIELD + name, "").strip())}
        if problem := _problem_with(given, await self._has_secrets(needs)):
            return await self._confirmation(needs, problem)
        await self._attempt()
        for name, value in given.items():
            await set_secret(self._vault, name, self._link.user, value, by=self._actor)
        return await self._start_login() if needs.login else await self._end(Outcome.CONNECTED)

    async def finish_sign_in(self, state: SignInState, answer: Fields) -> Page:
        """Only the link's own user can spend it, so it stays good if someone else tries."""
        if state.browser != self._browser.id or not self._sign_in:
            return pages.OTHER_BROWSER
        visit, needs = await self._open(), await self._needs()
        if visit:  # the page was reloaded
            return await self._confirmation(needs)
        if answer.get("error") == "access_denied":
            return pages.try_again(200, "The sign-in was declined", "Nothing was connected.", self._form)
        try:
            user = await self._sign_in.user_of(state, answer, self._base_url + SIGNED_IN_PATH)
        except IssuerUnreachable:
            return self._sign_in_is_down()
        except SignInFailed as error:
            log.warning("A sign-in for a connect link failed. %s", error)
            return pages.try_again(403, "The sign-in failed", "Nothing was connected.", self._form, str(error))
        if user != self._link.user:
            log.warning("%r signed in to open a connect link that is for %r", user[:200], self._link.user)
            return pages.wrong_person(self._link, self._form, user)
        await self._attempt()
        return await self._confirmation(needs) if needs.secrets else await self._start_login()

    async def finish_login(self, callback_url: str, answer: Fields) -> Page:
        visit, link = await self._visits.of(self._link), self._link
        if visit and visit.browser != self._browser.id:
            return pages.OTHER_BROWSER
        if not await self._open():
            return pages.EXPIRED
        await self._needs()
        if answer.get("error") == "access_denied":
            return await self._end(Outcome.DECLINED)
        await self._attempt()
        try:
            await logins.finish(self._vault, link.server, link.user, callback_url, self._browser.id, by=self._actor)
        except ToolqError as error:
            return self._login_failed(error)
        return await self._end(Outcome.CONNECTED)

    @property
    def _actor(self) -> str:
        asker = agent_as_actor(self._link.agent)
        return f"user {self._link.user}" if self._sign_in else f"a connect link of {asker}"

    async def _open(self, *, is_new_page: bool = False) -> Visit | None:
        """Returns this browser's unfinished visit, or None if the link is still unspent."""
        if self._link.needs_sign_in and not self._sign_in:
            problem = "The link needs a sign-in, and this gateway's config has no `connect.signIn`."
            raise DeadEnd(pages.not_set_up(problem))
        visit = await self._visits.of(self._link)
        if visit and visit.outcome and is_new_page:
            raise DeadEnd(pages.USED)
        if visit:
            return self._own(visit)
        if time.time() > self._link.expires:
            raise DeadEnd(pages.EXPIRED)
        return None

    async def _attempt(self) -> None:
        self._own(await self._visits.attempt(self._link, self._browser.id))

    def _own(self, visit: Visit) -> Visit:
        if visit.browser != self._browser.id:
            raise DeadEnd(pages.USED)
        if visit.outcome:  # as after a double click
            raise DeadEnd(self._page_of(visit.outcome))
        if time.time() > visit.until:
            raise DeadEnd(pages.EXPIRED)
        return visit

    async def _needs(self) -> UserNeeds:
        try:
            return await self._links.fleet.accounts.needs(self._link.agent, self._link.server)
        except InvalidArguments:
            raise DeadEnd(pages.WITHDRAWN) from None

    async def _has_secrets(self, needs: UserNeeds) -> dict[str, bool]:
        return {name: await self._vault.has(VaultEntry(SECRET, name, self._link.user)) for name in needs.secrets}

    async def _confirmation(self, needs: UserNeeds, problem: str | None = None) -> Page:
        secrets = await self._has_secrets(needs)
        return pages.confirmation(self._link, self._form, secrets, has_login=needs.login, problem=problem)

    async def _start_sign_in(self, sign_in: SignIn, *, afresh: bool) -> Page:
        state, back = SignInState(self._link, self._browser.id), self._base_url + SIGNED_IN_PATH
        try:
            return redirect(await sign_in.url_for(state, self._links.seal(state), back, afresh=afresh))
        except IssuerUnreachable:
            return self._sign_in_is_down()

    def _sign_in_is_down(self) -> Page:
        return pages.try_again(503, "The sign-in service can't be reached", "Nothing was connected.", self._form)

    async def _start_login(self) -> Page:
        link, back = self._link, self._base_url + CALLBACK_PATH
        try:
            url = await logins.start(self._vault, link.server, link.user, back, self._browser.id)
        except ToolqError as error:
            return self._login_failed(error)
        await self._visits.note_login(link, dict(parse_qsl(urlsplit(url).query))["state"])
        return pages.before_login(link, url)

    def _login_failed(self, error: ToolqError) -> Page:
        match error:
            case BrokerUnavailable() | Overloaded():
                raise error
            case NoHost():
                status, title = 503, f"Nothing here serves {self._link.server} just now"
            case ServerUnavailable():
                status, title = 503, f"The login to {self._link.server} can't be reached"
            case _:
                status, title = 502, f"The login to {self._link.server} failed"
        return pages.try_again(status, title, "The login wasn't finished.", self._form, error.message)

    async def _end(self, outcome: Outcome) -> Page:
        await self._visits.end(self._link, outcome)
        if self._link.session and outcome is Outcome.CONNECTED:
            with suppress(BrokerUnavailable):  # the client can try again unprompted
                await changes.announce(self._links.fleet.link, session=self._link.session, elicited=self._link.id)
        return self._page_of(outcome)

    def _page_of(self, outcome: Outcome) -> Page:
        return pages.connected(self._link) if outcome is Outcome.CONNECTED else pages.declined(self._link)


def _problem_with(given: Fields, has_secrets: Mapping[str, bool]) -> str | None:
    for name, is_set in has_secrets.items():
        if name not in given and not is_set:
            return f"Enter {name}."
        if len(value := given.get(name, "")) > _LONGEST_SECRET or not value.isprintable():
            return f"{name} must be one line of text, with at most {_LONGEST_SECRET:,} characters."
    return None
