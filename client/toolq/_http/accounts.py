"""A user's accounts, on the gateway."""

from toolq._http.gateway import Gateway, naming, segment
from toolq_core import api
from toolq_core.accounts import AccountInfo

# A worker revokes the login at its issuer, and may take this long.
_DISCONNECT_SECONDS = 70


class HttpAccounts:
    def __init__(self, gateway: Gateway) -> None:
        self._ask = gateway.ask

    async def list(self, agent: str | None, user: str | None) -> list[AccountInfo]:
        return (await self._ask("GET", "/v1/accounts", api.ListedAccounts, headers=naming(user))).accounts

    async def connect_link(self, agent: str | None, server: str, user: str | None) -> str:
        path = f"/v1/accounts/{segment(server)}/link"
        return (await self._ask("POST", path, api.NewLink, headers=naming(user))).url

    async def disconnect(self, agent: str | None, server: str, user: str | None) -> bool:
        path = f"/v1/accounts/{segment(server)}"
        return (await self._ask("DELETE", path, api.Applied, headers=naming(user), takes=_DISCONNECT_SECONDS)).applied
