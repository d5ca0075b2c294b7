"""A caller's session with the servers that keep state."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol, Self

from toolq._arguments import Arguments
from toolq._call import AsyncCall
from toolq_core.backend import Backend
from toolq_core.calls import new_id
from toolq_core.errors import SessionLost
from toolq_core.names import checked_name
from toolq_core.results import Result


class _SessionClient(Protocol):
    """What a session needs of its `AsyncClient`."""

    agent: str | None
    user: str | None
    _backend: Backend

    @property
    def call(self) -> Callable[..., Awaitable[Result]]: ...
    @property
    def submit(self) -> Callable[..., Awaitable[AsyncCall]]: ...
    @property
    def run(self) -> Callable[..., Awaitable[Result]]: ...


class AsyncSession:
    """Calls that share one private connection to each stateful server. Get one from the client's `session`.

    Its calls to one such server run in the order in which they were accepted. Its calls to other servers are ordinary
    ones. It belongs to the client's agent and user.

    Attributes:
        name: The name by which any process of that agent and user can use it.
    """

    def __init__(self, client: _SessionClient, name: str | None) -> None:
        self.name = new_id() if name is None else checked_name("session", name)
        self._client = client
        self._users = {client.user}  # a call that names another user is in that user's session of this name
        self._is_closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def call(self, name: str, arguments: Arguments = None, **options: Any) -> Result:
        """Submits a call in this session, and waits for its result.

        Args:
            name: The tool's public name, as the catalog has it.
            arguments: A mapping, a pydantic model, a dataclass or the like, or a JSON object as text or bytes.
            **options: Those of the client's `call`, except for `session`.

        Raises:
            SessionLost: The session was closed, or its server's state is gone.
            ToolqError: The call was refused, or ended without a result.
        """
        return await self._client.call(name, arguments, session=self._name_if_open(options), **options)

    async def submit(self, name: str, arguments: Arguments = None, **options: Any) -> AsyncCall:
        """Submits a call in this session, and returns a handle on it once it is accepted.

        Args:
            name: The tool's public name, as the catalog has it.
            arguments: A mapping, a pydantic model, a dataclass or the like, or a JSON object as text or bytes.
            **options: Those of the client's `submit`, except for `session`.

        Raises:
            SessionLost: The session was closed, or its server's state is gone.
            ToolqError: The call was refused.
        """
        return await self._client.submit(name, arguments, session=self._name_if_open(options), **options)

    async def run(self, code: str, **options: Any) -> Result:
        """Runs a script whose steps are in this session, and waits for its result.

        Args:
            code: Python that calls tools with `await call(name, arguments)`. Its last expression is its result.
            **options: Those of the client's `run`, except for `session`.

        Raises:
            SessionLost: The session was closed.
            ToolqError: The script was refused, or ended without a result.
        """
        return await self._client.run(code, session=self._name_if_open(options), **options)

    async def aclose(self) -> bool:
        """Ends the session's connections, once its accepted calls have run. Returns False if it had none."""
        self._is_closed = True
        backend, agent = self._client._backend, self._client.agent
        closed = [await backend.close_session(agent, self.name, user=user) for user in list(self._users)]
        return any(closed)

    def _name_if_open(self, options: Mapping[str, Any]) -> str:
        if self._is_closed:
            raise SessionLost("This session was closed, and its state is gone. Start a new one.")
        if (user := options.get("user")) is not None:
            self._users.add(checked_name("user", user))
        return self.name
