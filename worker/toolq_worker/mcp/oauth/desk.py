"""Takes the requests of `toolq login` and of the gateway's pages, for the servers that this worker hosts."""

import logging
from collections.abc import Callable
from functools import partial

import anyio
from anyio.abc import TaskGroup

from toolq_broker.credentials import login_requests
from toolq_broker.credentials.keyring import Undecryptable
from toolq_broker.credentials.login_requests import EndLogin, LoginRequest
from toolq_config.launch import Launch
from toolq_core.errors import InvalidArguments, ServerUnavailable, ToolqError, UsageError
from toolq_worker.mcp.oauth import load_sdk
from toolq_worker.mcp.oauth.login import Login, Logins

log = logging.getLogger("toolq.worker")

_MOST_AT_ONCE = 64


class LoginDesk:
    def __init__(self, logins: Logins, launch_of: Callable[[str], Launch | None], tasks: TaskGroup) -> None:
        self._logins = logins
        self._launch_of = launch_of
        self._tasks = tasks
        self._open: set[str] = set()

    def notice(self, name: str) -> None:
        """A request is announced until a worker takes it, so a busy one may let it pass."""
        launch = self._launch_of(login_requests.server_of(name))
        if launch and name not in self._open and len(self._open) < _MOST_AT_ONCE:
            self._open.add(name)
            self._tasks.start_soon(self._answer, name, launch)

    async def _answer(self, name: str, launch: Launch) -> None:
        try:
            with self._logins.requesting_tokens():
                await login_requests.answer(self._logins.vault, name, partial(self._handle, launch))
        except (Undecryptable, UsageError, ToolqError) as error:
            log.warning("%s: a request about a login is left to other workers: %s", launch.name, error)
        except Exception:
            log.exception("%s: a request about a login met an unexpected error", launch.name)
        finally:
            self._open.remove(name)

    async def _handle(self, launch: Launch, request: LoginRequest) -> object:
        if not isinstance(request, EndLogin):  # a login may be left from an earlier config
            self._check(launch, request.user)
        await load_sdk()
        from toolq_worker.mcp.oauth import flows

        with anyio.move_on_after(login_requests.LONGEST_WORK_SECONDS):
            return await flows.handle(Login(self._logins, launch, request.user), request)
        raise ServerUnavailable("The server or its issuer didn't answer in time.")

    def _check(self, launch: Launch, user: str | None) -> None:
        name, is_for_users = launch.name, launch.settings.login == "user"
        if not self._logins.of(launch):
            raise InvalidArguments(f"Server {name!r} takes no login. That needs a `url`, and no other credentials.")
        if is_for_users and user is None:
            raise InvalidArguments(f"Each user has their own login to {name!r}. Name one with --user.")
        if user is not None and not is_for_users:
            advice = "Leave out --user, or give the server `oauth: {login: user}`."
            raise InvalidArguments(f"All users share one login to {name!r}. {advice}")
