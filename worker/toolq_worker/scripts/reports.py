"""What a script's caller is told: its value, or what went wrong and which steps had run by then."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import msgspec

from toolq_core.backend import Json
from toolq_core.calls import step_id
from toolq_core.results import text_block
from toolq_core.text import one_line
from toolq_worker.scripts.state import COMPLETED, OPEN, ScriptState, StepNote

_LONGEST_ERROR = 2000
_PRINTED_IN_A_LINE = 200


class ScriptFailure(Exception):
    """The script raised, or passed a limit. It ends as a tool does that reports its own failure."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.message = message[:_LONGEST_ERROR]
        self.line = line


class Report(NamedTuple):
    call_id: str
    state: ScriptState

    def success(self, value: bytes) -> Json:
        cancelled = list(self._steps_in_words(only=OPEN))
        notes = [*self._printed(), *(["Steps that it didn't wait for:", *cancelled] if cancelled else [])]
        return {
            "content": [text_block("\n".join([value.decode(), *notes]))],
            "structuredContent": {"result": msgspec.Raw(value)},
            "isError": False,
        }

    def failure(self, failure: ScriptFailure) -> Json:
        error = f"Line {failure.line}: {failure.message}" if failure.line else failure.message
        steps = ["Steps:", *self._steps_in_words()] if self.state.steps else ["No step had run."]
        listed = [
            {"id": step_id(self.call_id, number), "tool": step.tool, "line": step.line, "status": step.status}
            | {"mayHaveRun": step.may_have_run}
            for number, step in enumerate(self.state.steps, 1)
        ]
        facts = {"error": failure.message, "line": failure.line, "printed": self.state.printed, "steps": listed}
        text = "\n".join([error, *steps, *self._printed()])
        return {"content": [text_block(text)], "structuredContent": facts, "isError": True}

    def in_a_line(self, cause: str) -> str:
        """For the message of a toolq error."""
        steps = f"Steps: {'; '.join(self._steps_in_words())}." if self.state.steps else "No step had run."
        printed = self.state.printed[-_PRINTED_IN_A_LINE:]
        return f"{cause} {steps}" + (f" It last printed: {one_line(printed)}" if printed else "")

    def _printed(self) -> list[str]:
        return ["Printed:", self.state.printed.removesuffix("\n")] if self.state.printed else []

    def _steps_in_words(self, only: str | None = None) -> Iterator[str]:
        """Like steps that follow each other share a line."""
        for step, group in groupby(enumerate(self.state.steps, 1), key=lambda numbered: numbered[1]):
            first, *others = (number for number, _ in group)
            numbers = f"{first}-{others[-1]}" if others else first
            if only in (None, step.status):
                yield f"{numbers} {step.tool}, line {step.line}: {_status_in_words(step)}"


def _status_in_words(step: StepNote) -> str:
    if step.status == COMPLETED:
        return COMPLETED
    if step.status == OPEN:
        return "cancelled if still open, and may have run" if step.may_have_run else "never sent"
    if step.status == "tool_error":
        return "ran, and reported a failure"
    return f"{step.status}, and {'may have run' if step.may_have_run else 'did not run'}"
