"""What an agent's rules say about one call."""

import logging
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from toolq_core.errors import Denied
from toolq_core.policy import Rule
from toolq_core.rules.matching import Conditions, Unevaluable
from toolq_core.rules.wording import describe_rule
from toolq_core.text import one_line

log = logging.getLogger("toolq.rules")

_LONGEST_DENIAL = 2000
_LONGEST_HELD_REASON = 600


class Ruling(NamedTuple):
    """The rules that apply to a call, each in words. None of them quotes an argument's value."""

    denials: list[str]
    holds: list[str]

    @property
    def held_reason(self) -> str | None:
        return one_line(" ".join(self.holds), _LONGEST_HELD_REASON) or None

    def raise_if_denied(self, tool: str) -> None:
        if self.denials:
            why = one_line(" ".join(self.denials), _LONGEST_DENIAL)
            raise Denied(f"{tool} can't be called with these arguments. {why}")


async def judge(rules: Iterable[Rule], arguments: dict[str, Any]) -> Ruling:
    """A rule that can't be evaluated applies. All that apply are told, so that a model can meet them in one try."""
    ruling = Ruling([], [])
    for rule in rules:
        if told := await _why_it_applies(rule, arguments):
            (ruling.denials if rule.then == "deny" else ruling.holds).append(told)
    return ruling


def conditions_of(rule: Rule) -> Conditions:
    return _compiled(rule.conditions_json)


@lru_cache(maxsize=4096)
def _compiled(conditions_json: bytes) -> Conditions:
    return Conditions(*msgspec.json.decode(conditions_json))


async def _why_it_applies(rule: Rule, arguments: dict[str, Any]) -> str | None:
    try:
        return _in_words(rule) if await conditions_of(rule).apply_to(arguments) else None
    except Unevaluable as doubt:
        return f"{_in_words(rule)} This rule applies because it can't be evaluated: {doubt}."
    except Exception as error:
        log.error("The rule %s can't be evaluated: %s", rule.source, type(error).__name__)  # its text may have values
        return f"The rule {rule.source} applies because it can't be evaluated."


def _in_words(rule: Rule) -> str:
    reason = rule.reason and rule.reason + ("" if rule.reason.endswith((".", "!", "?")) else ".")
    return f"{reason or ''} A call {describe_rule(rule)}.".lstrip()
