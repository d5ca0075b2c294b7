"""One tree of errors. Each code that a caller can meet has its own class."""

from typing import Any, ClassVar


class ToolqError(Exception):
    """A call has no result. A tool's own failure is not one of these: it is a result with `is_error`."""

    code: ClassVar[str] = "error"
    upstream: dict[str, Any] | None = None  # the server's own JSON-RPC error, if that is the cause

    def __init__(
        self, message: str, *, call_id: str | None = None, may_have_run: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.call_id = call_id
        self.may_have_run = may_have_run
        self.retry_after = retry_after


class UnknownTool(ToolqError):
    code = "unknown_tool"


class InvalidArguments(ToolqError):
    code = "invalid_arguments"


class Denied(ToolqError):
    code = "denied"


class RateLimited(ToolqError):
    code = "rate_limited"


class Overloaded(ToolqError):
    code = "overloaded"


class TooLarge(ToolqError):
    code = "too_large"


class KeyConflict(ToolqError):
    code = "key_conflict"


class ServerUnavailable(ToolqError):
    code = "server_unavailable"


class ServerError(ToolqError):
    code = "server_error"


class Timeout(ToolqError):
    code = "timeout"


class Expired(ToolqError):
    code = "expired"


class Cancelled(ToolqError):
    code = "cancelled"


class Interrupted(ToolqError):
    code = "interrupted"


class SessionRequired(ToolqError):
    code = "session_required"


class SessionLost(ToolqError):
    code = "session_lost"


class UnknownCall(ToolqError):
    code = "unknown_call"


class UnknownSkill(ToolqError):
    code = "unknown_skill"


class BrokerUnavailable(ToolqError):
    code = "broker_unavailable"


class UsageError(ValueError):
    """A setting, a flag or a file is wrong, and whoever gave it has to change it."""


_BY_CODE = {kind.code: kind for kind in ToolqError.__subclasses__()}


def error_class(code: str) -> type[ToolqError]:
    """The class for a stored code. A code from a newer release gets the base class."""
    return _BY_CODE.get(code, ToolqError)


def root_cause(error: BaseException) -> BaseException:
    """The first real error inside the groups that task groups wrap around it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def describe(error: BaseException) -> str:
    """An error as one phrase, also for those whose `str` is empty."""
    error = root_cause(error)
    return str(error) or type(error).__name__
