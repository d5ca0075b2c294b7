"""Who has signed in at a browser. It is sealed into a cookie, without the token, and Redis holds nothing of it."""

import time
from collections.abc import Mapping

import msgspec

from toolq_core.errors import Denied
from toolq_core.names import checked_name
from toolq_core.policy import Policy
from toolq_gateway.access import Access
from toolq_gateway.approvals.approver import Approver
from toolq_gateway.connect.browser import COOKIE_SECONDS, Browser
from toolq_gateway.connect.links import Links
from toolq_gateway.connect.sign_in import SignIn, SignInState
from toolq_gateway.exchange import RpcError


class StaffSession(msgspec.Struct, array_like=True):
    browser: str
    agent: str | None  # None after a sign-in at the issuer, which names only a user
    user: str | None
    voucher: str  # what vouched for those names. The session ends if the config no longer trusts it
    expires: float

    @property
    def name(self) -> str:
        return self.user or self.agent or ""

    def approver(self, policy: Policy) -> Approver:
        """Raises `Denied` unless the policy, as it is now, lets them approve."""
        if self.agent is None:
            return Approver.signed_in(policy, self.name)
        return Approver.with_token(policy, self.agent, self.user)


class StaffSessions:
    """Starts and resumes the session of one browser."""

    def __init__(self, links: Links, access: Access, sign_in: SignIn | None, browser: Browser) -> None:
        self._links = links
        self._access = access
        self._sign_in = sign_in
        self._browser = browser

    def resume(self) -> StaffSession | None:
        session = self._links.unseal(self._browser.session, StaffSession)
        if not session or session.browser != self._browser.id or time.time() >= session.expires:
            return None
        if session.agent is None:
            return session if self._sign_in and session.voucher == _voucher_of(self._sign_in) else None
        return session if self._access.still_vouches(session.voucher, session.agent) else None

    async def start_with_token(self, token: str) -> StaffSession:
        """Raises `Denied` for a token that the gateway refuses."""
        try:
            identity, voucher, good_until = await self._access.voucher_for(
                token.strip().removeprefix("Bearer ").strip()
            )
        except RpcError as refusal:
            raise Denied(str(refusal).removeprefix("denied: ")) from None
        if identity.agent is None:
            raise Denied("That is no agent's token.")
        expires = min(good_until, time.time() + COOKIE_SECONDS)
        return StaffSession(self._browser.id, identity.agent, identity.user, voucher, expires)

    async def start_at_issuer(self, state: SignInState, answer: Mapping[str, str], redirect_uri: str) -> StaffSession:
        """Raises `Denied`, `SignInFailed` or `IssuerUnreachable`."""
        if not self._sign_in or state.browser != self._browser.id:
            raise Denied("This browser didn't start that sign-in.")
        user = checked_name("user", await self._sign_in.user_of(state, answer, redirect_uri))
        return StaffSession(self._browser.id, None, user, _voucher_of(self._sign_in), time.time() + COOKIE_SECONDS)


def _voucher_of(sign_in: SignIn) -> str:
    return f"{sign_in.settings.issuer} {sign_in.settings.user_claim}"
