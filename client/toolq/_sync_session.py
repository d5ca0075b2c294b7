"""`AsyncSession` without `await`, with the same docstrings."""

from typing import Any, Self

from toolq._arguments import Arguments
from toolq._async_session import AsyncSession
from toolq._portal import Portal
from toolq._sync_call import Call
from toolq_core.results import Result


class Session:
    """Calls that share one private connection to each stateful server. Get one from the client's `session`.

    Its calls to one such server run in the order in which they were accepted. Its calls to other servers are ordinary
    ones. It belongs to the client's agent and user.

    Attributes:
        name: The name by which any process of that agent and user can use it.
    """

    def __init__(self, session: AsyncSession, portal: Portal) -> None:
        self.name = session.name
        self._session = session
        self._portal = portal

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, name: str, arguments: Arguments = None, **options: Any) -> Result:
        """Submits a call in this session, and waits for its result.

        Args:
            name: The tool's public name, as the catalog has it.
            arguments: A mapping, a pydantic model, a dataclass or the like, or a JSON object as text or bytes.
            **options: Those of the client's `call`, except for `session`.

        Raises:
            SessionLost: The session was closed, or its server's state is gone.
            ToolqError: The call was refused, or ended without a result.
        """
        return self._portal.run(self._session.call(name, arguments, **options))

    def submit(self, name: str, arguments: Arguments = None, **options: Any) -> Call:
        """Submits a call in this session, and returns a handle on it once it is accepted.

        Args:
            name: The tool's public name, as the catalog has it.
            arguments: A mapping, a pydantic model, a dataclass or the like, or a JSON object as text or bytes.
            **options: Those of the client's `submit`, except for `session`.

        Raises:
            SessionLost: The session was closed, or its server's state is gone.
            ToolqError: The call was refused.
        """
        return Call(self._portal.run(self._session.submit(name, arguments, **options)), self._portal)

    def run(self, code: str, **options: Any) -> Result:
        """Runs a script whose steps are in this session, and waits for its result.

        Args:
            code: Python that calls tools with `await call(name, arguments)`. Its last expression is its result.
            **options: Those of the client's `run`, except for `session`.

        Raises:
            SessionLost: The session was closed.
            ToolqError: The script was refused, or ended without a result.
        """
        return self._portal.run(self._session.run(code, **options))

    def close(self) -> bool:
        """Ends the session's connections, once its accepted calls have run. Returns False if it had none."""
        return self._portal.run(self._session.aclose())
