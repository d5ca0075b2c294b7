"""Takes a browser's request under /approvals to its step, and sends the page."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import parse_qsl, unquote

from toolq_core.api import NewDecision
from toolq_core.errors import Denied, InvalidArguments, ToolqError, UnknownCall
from toolq_core.policy import Policy
from toolq_gateway.access import Access
from toolq_gateway.approvals import pages
from toolq_gateway.approvals.desk import Desk
from toolq_gateway.approvals.sessions import StaffSession, StaffSessions
from toolq_gateway.connect.browser import Browser
from toolq_gateway.connect.flow import SIGNED_IN_PATH
from toolq_gateway.connect.layout import FORM_TOKEN, HEADERS, DeadEnd, Form, Page, read_form, redirect
from toolq_gateway.connect.links import Links
from toolq_gateway.connect.sign_in import SignIn, SignInFailed, SignInState
from toolq_gateway.issuer_keys import IssuerUnreachable
from toolq_gateway.reply import Message, Reply

log = logging.getLogger("toolq.gateway")

APPROVALS_PATH = "/approvals"

_CALLS_ON_A_PAGE = 25
_ISSUER_IS_DOWN = "The sign-in service can't be reached. Try again in a few minutes."

Fields = Mapping[str, str]


class ApprovalsRequest:
    """One request of a browser's, about the list or about one call. Its forms are sent back to the same address."""

    def __init__(
        self, links: Links, access: Access, sign_in: SignIn | None, scope: Message, reply: Reply, headers: Fields
    ) -> None:
        self._links = links
        self._sign_in = sign_in
        self._reply = reply
        self._headers = headers
        self._method = scope["method"]
        self._query = dict(parse_qsl(scope["query_string"].decode("latin-1")))
        rest = scope["raw_path"].decode("latin-1").removeprefix(APPROVALS_PATH)
        self._call_id = unquote(rest.strip("/"))
        self._home = "../" * rest.count("/") + APPROVALS_PATH.lstrip("/")
        url = access.public_url(headers)
        with suppress(Denied):  # only a sign-in at the issuer needs an address that the config vouches for
            url = links.base_url(headers)
        self._browser = Browser(headers.get("cookie", ""), url)
        self._sessions = StaffSessions(links, access, sign_in, self._browser)

    async def serve(self) -> None:
        self._reply.headers += HEADERS
        try:
            page = await self._route()
        except DeadEnd as end:
            page = end.page
        except UnknownCall as error:
            page = pages.ending(404, "There is no such call", error.message, self._home)
        except (Denied, InvalidArguments) as error:
            page = pages.ending(403, "That was refused", error.message, self._home)
        except ToolqError as error:  # its message may have the address of Redis
            doubt = "It isn't known whether your decision took effect." if error.may_have_run else "Nothing was done."
            page = pages.ending(503, "That didn't work just now", f"{doubt} Open the call again soon.", self._home)
        await page.send(self._reply)

    async def _route(self) -> Page:
        if problem := self._links.problem_with_key():
            return Page(503, "Nobody can sign in here yet", (f"Please tell whoever runs this service. {problem}",))
        if self._method == "POST":
            return await self._submit(await read_form(self._reply))
        # Another site's POST comes without the cookie. A new one in reply to that would sign the browser out.
        self._reply.headers.append((b"set-cookie", self._browser.cookie))
        if state := self._links.unseal(self._query.get("state", ""), SignInState):
            return await self._finish_sign_in(state)
        if not (session := self._sessions.resume()):
            return self._sign_in_page()
        desk, form = await self._desk(session), self._form(session)
        if self._call_id:
            return pages.review(await desk.read(self._call_id), self._home, form, session.name)
        held = await desk.held(after := self._query.get("after", ""), _CALLS_ON_A_PAGE)
        return pages.listing(held, self._home, form, session.name, is_first=not after)

    async def _submit(self, fields: Fields) -> Page:
        step, session = fields.get(pages.STEP), self._sessions.resume()
        is_signing_in = step in ("token", "issuer", "other-account")
        if not self._browser.has_sent(fields.get(FORM_TOKEN, ""), self._subject(None if is_signing_in else session)):
            told = "Nothing was done. Your sign-in has ended, or this site's cookie isn't allowed. Open the call again."
            return pages.ending(403, "This page is out of date", told, self._home)
        match step:
            case "token":
                try:
                    return await self._admit(await self._sessions.start_with_token(fields.get("token", "")))
                except Denied as refusal:
                    return self._sign_in_page(refusal.message, 403)
            case "issuer" | "other-account" if self._sign_in:
                return await self._start_sign_in(self._sign_in, afresh=step == "other-account")
            case "approve" | "deny" if session:
                return await self._decide(await self._desk(session), fields, approve=step == "approve")
            case "out":
                self._reply.headers.append((b"set-cookie", self._browser.session_cookie("")))
        return redirect(self._home)

    async def _decide(self, desk: Desk, fields: Fields, *, approve: bool) -> Page:
        if approve and not pages.readable_arguments(await desk.read(self._call_id))[1]:
            raise Denied("Arguments that are cut short can't be approved here.")
        # With the form's token as the request's id, a double tap gets the same answer twice.
        decision = NewDecision(fields.get("digest"), fields.get("reason", "").strip(), fields[FORM_TOKEN])
        return pages.decided(await desk.decide(self._call_id, decision, approve=approve), self._home)

    async def _start_sign_in(self, sign_in: SignIn, *, afresh: bool) -> Page:
        state = SignInState(self._call_id, self._browser.id)
        try:
            return redirect(await sign_in.url_for(state, self._links.seal(state), self._redirect_uri, afresh=afresh))
        except IssuerUnreachable:
            return self._sign_in_page(_ISSUER_IS_DOWN, 503)

    async def _finish_sign_in(self, state: SignInState) -> Page:
        self._call_id = state.goal if isinstance(state.goal, str) else ""
        try:
            return await self._admit(await self._sessions.start_at_issuer(state, self._query, self._redirect_uri))
        except IssuerUnreachable:
            return self._sign_in_page(_ISSUER_IS_DOWN, 503)
        except (SignInFailed, Denied, InvalidArguments) as error:
            log.warning("A sign-in to approve calls failed. %s", error)
            return self._sign_in_page(str(error), 403)

    async def _admit(self, session: StaffSession) -> Page:
        session.approver(await self._policy())
        self._reply.headers.append((b"set-cookie", self._browser.session_cookie(self._links.seal(session))))
        return redirect(pages.url_of(self._call_id, self._home))

    async def _desk(self, session: StaffSession) -> Desk:
        try:
            return Desk(self._links.fleet.link, session.approver(await self._policy()))
        except Denied as refusal:
            raise DeadEnd(self._sign_in_page(refusal.message, 403)) from None

    async def _policy(self) -> Policy:
        return (await self._links.fleet.catalog.fresh(recheck=True)).manifest.policy

    def _sign_in_page(self, problem: str | None = None, status: int = 200) -> Page:
        return pages.sign_in(
            self._form(None), self._sign_in.settings.issuer if self._sign_in else None, problem, status
        )

    def _form(self, session: StaffSession | None) -> Form:
        return Form(pages.url_of(self._call_id, self._home), self._browser.form_token(self._subject(session)))

    def _subject(self, session: StaffSession | None) -> str:
        """A form holds only for its call, and for whoever was signed in when it was shown."""
        return repr([APPROVALS_PATH, self._call_id, session and (session.agent, session.user)])

    @property
    def _redirect_uri(self) -> str:
        return self._links.base_url(self._headers) + SIGNED_IN_PATH
