"""`AsyncCall` without `await`, with the same docstrings."""

from collections.abc import Iterator, Mapping
from typing import Any

from toolq._call import AsyncCall
from toolq._portal import Portal
from toolq_core.calls import CallInfo, State
from toolq_core.events import Event
from toolq_core.results import Result


class Call:
    """A handle on one call, from the client's `submit` or `get`. The call goes on whether or not anyone holds one.

    Every method raises `BrokerUnavailable` if Redis or the gateway can't be reached or used.

    Attributes:
        id: The call's id, by which any process can `get` it.
    """

    def __init__(self, call: AsyncCall, portal: Portal) -> None:
        self.id = call.id
        self._call = call
        self._portal = portal

    def __repr__(self) -> str:
        return repr(self._call)

    def info(self) -> CallInfo:
        """Returns the call's record as it is now.

        Raises:
            UnknownCall: The id is wrong, or the call is past retention.
        """
        return self._portal.run(self._call.info())

    def state(self) -> State:
        """Returns the call's state as it is now.

        Raises:
            UnknownCall: The id is wrong, or the call is past retention.
        """
        return self._portal.run(self._call.state())

    def result(self) -> Result:
        """Waits for the call to end, and returns its result. Giving up on the wait leaves the call alone.

        Raises:
            ToolqError: The call ended without a result, or is unknown. The subclass says why.
        """
        return self._portal.run(self._call.result())

    def questions(self) -> dict[str, dict[str, Any]]:
        """Waits until the server asks something. It asks only the kinds that `submit` named in `answers`.

        Returns:
            Each open question by its name, as an MCP request with `method` and `params`. It is empty once the call
            has ended.

        Raises:
            UnknownCall: The id is wrong, or the call is past retention.
        """
        return self._portal.run(self._call.questions())

    def answer(self, name: str, result: Mapping[str, Any]) -> bool:
        """Answers one of the server's questions. Only the agent that made the call may, for the same user.

        Args:
            name: The question's name, as `questions` gave it.
            result: The MCP result, such as `{"action": "decline"}`.

        Returns:
            False if the question isn't open to this agent and user.
        """
        return self._portal.run(self._call.answer(name, result))

    def late_result(self) -> Result | None:
        """Returns what the server answered to an interrupted call, if its worker came back with that, or else None."""
        return self._portal.run(self._call.late_result())

    def cancel(self, *, by: str | None = None) -> bool:
        """Cancels the call. If it is running, its server is told, but may have acted already.

        Args:
            by: An operator's name. If it is given, the audit trail records who cancelled the call.

        Returns:
            Whether the call is now cancelled. One that had ended in another way stays as it is.

        Raises:
            UnknownCall: The call has no record. A Celery message with this id that is still on a queue won't run,
                unless the client has a user.
        """
        return self._portal.run(self._call.cancel(by=by))

    def arguments(self) -> dict[str, Any] | None:
        """Returns the arguments that would run: for a held call, what hooks made of the caller's.

        It returns None for a completed call, whose arguments aren't kept, and for an unknown one.
        """
        return self._portal.run(self._call.arguments())

    def script(self) -> str | None:
        """Returns the code of the script that this call is a step of. An approver gets it while the step is held.

        It returns None if the call is no step, if its script has completed, and for an unknown call.
        """
        return self._portal.run(self._call.script())

    def approve(self, *, by: str | None = None, reason: str | None = None) -> bool:
        """Lets a held call run, with exactly the arguments that `arguments` shows.

        Args:
            by: Who approves it, for the audit trail. By default it is USER@HOST. A gateway takes the token's name.
            reason: Why, for the audit trail.

        Returns:
            False if the call isn't held.

        Raises:
            Denied: At a gateway, the token is no approver's, or the call may be its own.
            UnknownCall: The id is wrong, or the call is past retention.
        """
        return self._portal.run(self._call.approve(by=by, reason=reason))

    def deny(self, *, by: str | None = None, reason: str | None = None) -> bool:
        """Refuses a held call, which then fails with `Denied`.

        Args:
            by: Who denies it, for the audit trail. By default it is USER@HOST. A gateway takes the token's name.
            reason: Why. The agent gets it in the error's message.

        Returns:
            False if the call isn't held.

        Raises:
            Denied: At a gateway, the token is no approver's, or the call may be its own.
            UnknownCall: The id is wrong, or the call is past retention.
        """
        return self._portal.run(self._call.deny(by=by, reason=reason))

    def retry(self, *, by: str | None = None) -> "Call":
        """Makes a call that ended without a result again, as a new call. Check `may_have_run` in its `info` first.

        Args:
            by: Who retries it, for the audit trail. By default it is USER@HOST.

        Returns:
            A handle on the new call. A call is retried only once, so asking again gives the same one.

        Raises:
            InvalidArguments: The call is open or has completed, or its arguments were never stored.
            ToolqError: The call is unknown, or the new one was refused.
        """
        return Call(self._portal.run(self._call.retry(by=by)), self._portal)

    def events(self) -> Iterator[Event]:
        """Yields this call's events, from its start to its `tool_result`, as far as they are still kept.

        Raises:
            UnknownCall: The id is wrong, or the call is past retention.
        """
        return self._portal.iterate(self._call.events())
