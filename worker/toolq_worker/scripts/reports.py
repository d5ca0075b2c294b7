"""What a script's caller is told: its value, or what went wrong and which steps had run by then."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

import msgspec

from toolq_core.backend import Json
from toolq_core.results import TOOL_ERROR, text_block
from toolq_core.text import one_line
from toolq_worker.scripts.state import COMPLETED, OPEN, ScriptState, StepNote

_LONGEST_ERROR = 2000
_PRINTED_IN_A_LINE = 200
_PRINTED_IN_A_FAILURE = 20_000  # characters. A loop that ran wild mustn't fill a model's context.
_NO_VALUE = "The script gave no value, and printed nothing. To get one, end it with an expression, such as a variable."


class ScriptFailure(Exception):
    """The script raised, or passed a limit. It ends as a tool does that reports its own failure."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.message = message[:_LONGEST_ERROR]
        self.line = line


class Report(NamedTuple):
    state: ScriptState
    step_id: Callable[[int], str]

    def success(self, value: bytes) -> Json:
        cancelled = list(self._steps_in_words(only=OPEN))
        notes = [*_labelled(self.state.printed), *(["Steps that it didn't wait for:", *cancelled] if cancelled else [])]
        is_silent = value == b"null" and not notes  # as when its `main` is never called
        notes = [_NO_VALUE, *self._steps()] if is_silent else [*self._warnings(), *notes]
        return {
            "content": [text_block("\n".join([value.decode(), *notes]))],
            "structuredContent": {"result": msgspec.Raw(value)},
            "isError": False,
        }

    def failure(self, failure: ScriptFailure) -> Json:
        error = f"Line {failure.line}: {failure.message}" if failure.line else failure.message
        printed = _ends_of(self.state.printed)
        listed = [
            {"id": self.step_id(number), "tool": step.tool, "line": step.line, "status": step.status}
            | {"mayHaveRun": step.may_have_run}
            for number, step in enumerate(self.state.steps, 1)
        ]
        facts = {"error": failure.message, "line": failure.line, "printed": printed, "steps": listed}
        text = "\n".join([error, *self._steps(), *_labelled(printed)])
        return {"content": [text_block(text)], "structuredContent": facts, "isError": True}

    def in_a_line(self, cause: str) -> str:
        """For the message of a toolq error."""
        steps = f"Steps: {'; '.join(self._steps_in_words())}." if self.state.steps else "No step had run."
        printed = self.state.printed[-_PRINTED_IN_A_LINE:]
        return f"{cause} {steps}" + (f" It last printed: {one_line(printed)}" if printed else "")

    def _warnings(self) -> Iterator[str]:
        """A script that ignores `is_error`, or never awaits its own functions, claims work that wasn't done."""
        steps = self.state.steps
        if failed := [step for step in steps if step.status not in (COMPLETED, OPEN)]:
            first = f"{failed[0].tool}, line {failed[0].line}: {_status_in_words(failed[0])}"
            yield f"Steps that failed: {len(failed)} of {len(steps)}. The first was {first}."
        elif not steps and "call(" in self.state.code:
            yield "It made no call."

    def _steps(self) -> list[str]:
        return ["Steps:", *self._steps_in_words()] if self.state.steps else ["No step had run."]

    def _steps_in_words(self, only: str | None = None) -> Iterator[str]:
        """Like steps that follow each other share a line."""
        for step, group in groupby(enumerate(self.state.steps, 1), key=lambda numbered: numbered[1]):
            first, *others = (number for number, _ in group)
            numbers = f"{first}-{others[-1]}" if others else first
            if only in (None, step.status):
                place = f", line {step.line}" if step.line else ""
                yield f"{numbers} {step.tool}{place}: {_status_in_words(step)}"


def _labelled(printed: str) -> list[str]:
    return ["Printed:", printed.removesuffix("\n")] if printed else []


def _ends_of(printed: str) -> str:
    if (left_out := len(printed) - _PRINTED_IN_A_FAILURE) <= 0:
        return printed
    half = _PRINTED_IN_A_FAILURE // 2
    return f"{printed[:half]}\n[{left_out:,} characters left out]\n{printed[-half:]}"


def _status_in_words(step: StepNote) -> str:
    if step.status == COMPLETED:
        return COMPLETED
    if step.status == OPEN:
        return "cancelled if still open, and may have run" if step.may_have_run else "never sent"
    if step.status == TOOL_ERROR:
        return "ran, and reported a failure"
    return f"{step.status}, and {'may have run' if step.may_have_run else 'did not run'}"
