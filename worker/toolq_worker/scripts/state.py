"""How far a script has got. This is the content of its checkpoint, so a later release must be able to read it."""

import msgspec

OPEN = "open"
COMPLETED = "completed"
UNKNOWN = "unknown"


class StepNote(msgspec.Struct, array_like=True):
    """What is remembered of each step, for the report of an error."""

    tool: str
    line: int  # 0 if it is unknown
    status: str = OPEN  # COMPLETED, `tool_error`, or an error's code
    may_have_run: bool = True


class OpenStep(msgspec.Struct, array_like=True):
    """A step whose outcome the script hasn't had yet."""

    future: int  # the sandbox's id for it
    arguments: str | None  # as JSON, until it is known that Redis has accepted the step
    timeout: float | None
    raises: bool  # the script made it with `call`, and not with `try_call`


class ScriptState(msgspec.Struct):
    """Times are seconds since the epoch. Steps are numbered from 1."""

    code: str
    snapshot: bytes = b""  # the sandbox's own, taken while the script awaits something
    printed: str = ""
    seconds: float = 0  # of its timeout that are used up
    slept: float = 0  # seconds, with those of the sleeps that have begun
    steps: list[StepNote] = []
    open: dict[int, OpenStep] = {}
    spent: list[int] = []  # steps whose outcomes it has had, and that it may not have let go of yet
    refused_since: float | None = None  # since when a limit has kept its next step out
    sleeps: dict[int, float] = {}  # when each ends, by its future

    def line_at(self, offset: int) -> int:
        return self.code.encode().count(b"\n", 0, offset) + 1
