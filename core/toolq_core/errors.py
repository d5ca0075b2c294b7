"""toolq's errors. Each error code that a caller can get has its own class."""

from typing import Any, ClassVar


class ToolqError(Exception):
    """The base class of toolq's errors: a call ended without a result, or a request was refused.

    A tool's own failure doesn't raise. It is a `Result` whose `is_error` is true.

    Check `may_have_run` before you send a call again. Each subclass says what is usual for it, but the attribute
    decides: an earlier attempt of a repeatable call, for example, may have reached the server.

    Example:
        try:
            result = fleet.call("mcp__git__git_commit", arguments)
        except toolq.ToolqError as error:
            print(error.code, error.message, error.may_have_run)

    Args:
        message: What went wrong, and usually how to fix it.
        call_id: The id of the call that the error is about, if there is one.
        may_have_run: Whether the tool may have run. If it is false, sending the call again is safe.
        retry_after: How many seconds to wait before trying again, if that is known.

    Attributes:
        code: The error's stable name, such as `"unknown_tool"`. Each argument above is an attribute too.
        upstream: The server's JSON-RPC error (`code`, `message` and `data`), if that is the cause.
    """

    code: ClassVar[str] = "error"
    upstream: dict[str, Any] | None = None

    def __init__(
        self, message: str, *, call_id: str | None = None, may_have_run: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.call_id = call_id
        self.may_have_run = may_have_run
        self.retry_after = retry_after


class UnknownTool(ToolqError):
    """No tool has this name.

    The tool didn't run. The message suggests the nearest names, and `fleet.tools()` lists them all.
    """

    code = "unknown_tool"


class InvalidArguments(ToolqError):
    """The arguments aren't valid JSON or don't fit the tool's schema, or another value given to toolq is invalid.

    Other such values are an option like `timeout`, and a skill that can't be read or published. The tool didn't run.
    Fix what the message names, and try again.
    """

    code = "invalid_arguments"


class Denied(ToolqError):
    """The policy, a hook or a person refused the call, or its tool is withheld because its server is pinned.

    The tool didn't run, unless an around-hook or an after-hook raised this afterwards. The same call will be refused
    until the cause is removed. `toolq tools --agent NAME --explain` shows what the policy allows.

    Raise it in a plugin's before-hook to refuse a call.
    """

    code = "denied"


class LoginRequired(ToolqError):
    """The server needs a login or a secret that is missing, or that it no longer accepts.

    The tool didn't run. If the credential is the user's own, send the user to `login_url`, and then make the call
    again. Otherwise the message names the command for an operator to run.

    Attributes:
        login_url: A single-use link at which the user connects their account, where the gateway may give one.
        is_url_for_models: Whether a model may be shown the link. If not, show it only to the user, yourself.
    """

    code = "login_required"
    login_url: str | None = None
    is_url_for_models: bool = False


class RateLimited(ToolqError):
    """The agent or its user is past a `rate` or `maxPending`, or the server kept answering HTTP 429.

    The tool didn't run. Wait `retry_after` seconds, and send the call again.
    """

    code = "rate_limited"


class Overloaded(ToolqError):
    """The server's queue, the session's queue or the fleet's share of Redis is full.

    The tool didn't run. Wait `retry_after` seconds and send the call again, or add workers. Publishing skills raises
    it too, when the fleet holds as many pushed skills as it can, or has no room for these. Then remove some.
    """

    code = "overloaded"


class TooLarge(ToolqError):
    """Arguments, a result or a skill is over one of the config's `limits`, in size or in nesting.

    If it was the arguments, the tool didn't run. If it was the result, the tool ran and the result was dropped. Send
    or ask for less, or raise the limit that the message names.
    """

    code = "too_large"


class KeyConflict(ToolqError):
    """The idempotency key already belongs to a call with another tool or other arguments.

    This call didn't run. `call_id` is the id of the call that has the key. Use a new key.
    """

    code = "key_conflict"


class ServerUnavailable(ToolqError):
    """The tool's server can't take calls.

    It is disabled or removed, no worker has ever served it, it didn't start for a session, or it kept answering
    HTTP 503. The tool didn't run. See `toolq status`, and send the call again when the server is back.
    """

    code = "server_unavailable"


class ServerError(ToolqError):
    """The call failed in the server or in the worker, and not in the tool's own logic.

    The server sent a JSON-RPC error (see `upstream`), an HTTP error or an unreadable result; an around-hook or an
    after-hook raised; or all three attempts of a repeatable call were cut short. Often the tool has run, so check
    `may_have_run` before you send the call again. `toolq logs` shows the server's output.
    """

    code = "server_error"


class Timeout(ToolqError):
    """The call ran past its timeout, or a question from the server wasn't answered in time.

    The server is told to stop, but it may not, so the tool may have run. toolq never sends such a call again. Check
    its effects, and then retry it with a longer `timeout`.
    """

    code = "timeout"


class Expired(ToolqError):
    """The call waited too long for a worker or for approval, or its result is no longer kept.

    If it waited too long, the tool didn't run: send the call again, perhaps with a longer `queue_timeout`. If its
    result is gone, as when an old idempotency key is used again, `may_have_run` is true: check the call's effects.
    """

    code = "expired"


class Cancelled(ToolqError):
    """Someone cancelled the call.

    A call that was still waiting didn't run. For a running one the server is told to stop, but it may not, so
    `may_have_run` is true. `Call.retry` runs it again as a new call.
    """

    code = "cancelled"


class Interrupted(ToolqError):
    """The call may have reached the server, but its worker or connection died before an answer came.

    The tool ran once or not at all. toolq didn't send the call again, because the tool isn't repeatable or the call
    was in a session. Check `Call.late_result` and the tool's effects, and then use `Call.retry` if need be.
    """

    code = "interrupted"


class SessionRequired(ToolqError):
    """The server keeps state for each session, and the call names no session.

    The tool didn't run. Make the call through `fleet.session()`, or pass `session=`.
    """

    code = "session_required"


class SessionLost(ToolqError):
    """The session's state is gone.

    Its process or worker died, it was idle for too long, its server was restarted or reconfigured, or it was closed.
    This call didn't run; one that was in flight at the time raises `Interrupted`. Start a new session, and repeat the
    calls that built up the state.
    """

    code = "session_lost"


class UnknownCall(ToolqError):
    """Redis has no call with this id: the id is wrong, the call is past retention, or Redis lost its data.

    toolq can't tell whether the tool ran. Check the id and the namespace, and check the tool's effects before you
    send the call again.
    """

    code = "unknown_call"


class UnknownSkill(ToolqError):
    """The agent sees no skill with this name, or the skill to remove wasn't pushed.

    No tool ran. `fleet.skills.list()` shows the agent's skills, and the source of each.
    """

    code = "unknown_skill"


class BrokerUnavailable(ToolqError):
    """Redis or the gateway can't be reached, or can't be used as it is set up.

    If `may_have_run` is true, the call may have been accepted and may still be running. When it is back, ask for
    the call with `fleet.get(error.call_id)` before you send it again. Otherwise no call was submitted.
    """

    code = "broker_unavailable"


class UsageError(ValueError):
    """A setting, a command-line flag or a file is wrong, and the user has to fix it."""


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
    """Returns the message of the error's root cause, or its class name if the message is empty."""
    error = root_cause(error)
    return str(error) or type(error).__name__
