"""The value types that the settings share, with their validation."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.alias_generators import to_camel

from toolq_config.documents import Written
from toolq_config.urls import check_trusted_url
from toolq_core import limits

LONGEST_MS = 2_147_483_647

_RATE = re.compile(r"([0-9]{1,7}) ?/ ?([0-9]{1,6})? ?([a-z]+)")
_UNITS_MS = {"s": 1000, "sec": 1000, "second": 1000, "m": 60_000, "min": 60_000, "minute": 60_000}
_UNITS_MS |= {"h": 3_600_000, "hour": 3_600_000, "d": 86_400_000, "day": 86_400_000}
_LARGEST_RATE = 1_000_000


def _as_text(value: object) -> object:
    if isinstance(value, Written):
        return value.text
    return str(value).lower() if isinstance(value, bool | int) else value


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _as_words(value: object) -> object:
    return value.replace(", ", " ").split() if isinstance(value, str) else value


def _is_scope(text: str) -> str:
    if not re.fullmatch(r"[!#-\[\]-~]+", text):
        raise ValueError("should be one scope, in ASCII and with no space, quote or backslash")
    return text


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("must not hold a NUL character")
    return text


def not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def parse_rate(text: str) -> limits.Rate:
    found = _RATE.fullmatch(text.strip().lower())
    if not found or found[3] not in _UNITS_MS:
        raise ValueError("should look like 50/s, 100/m, 5000/h, 10000/d or 20/10s")
    rate = limits.Rate(int(found[1]), int(found[2] or 1) * _UNITS_MS[found[3]])
    if not (0 < rate.count <= _LARGEST_RATE and 0 < rate.span_ms <= LONGEST_MS):
        raise ValueError(f"should allow 1 to {_LARGEST_RATE:,} calls, in a span of up to 24 days")
    return rate


def _is_rate(text: str) -> str:
    parse_rate(text)
    return text


Text = Annotated[
    str, BeforeValidator(_as_text, json_schema_input_type=str | float | bool), AfterValidator(_without_nul)
]
Count = Annotated[int, Field(gt=0), BeforeValidator(not_boolean)]
Milliseconds = Annotated[float, Field(gt=0, le=LONGEST_MS, allow_inf_nan=False), BeforeValidator(not_boolean)]
RateText = Annotated[Text, AfterValidator(_is_rate)]
Name = Annotated[Text, Field(pattern=r"^\PC{1,200}$")]
Pattern = Annotated[Text, Field(min_length=1, max_length=300)]
Texts = Annotated[list[Text], Field(min_length=1), BeforeValidator(_as_list, json_schema_input_type=Text | list[Text])]
Scope = Annotated[Text, AfterValidator(_is_scope)]
Scopes = Annotated[list[Scope], BeforeValidator(_as_words, json_schema_input_type=str | list[Scope])]
TrustedUrl = Annotated[Text, AfterValidator(check_trusted_url)]


class Block(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True
    )
