"""The config's `search`."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator

from toolq_config.values import Block, Text, not_boolean

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_STARTS_OF_PATHS = (".", "/", "~")


class SearchSettings(Block):
    """Search goes by words. With an embedding model, which the registry runs, it also goes by meaning."""

    model: Text | None = None
    """A name on the Hugging Face hub, such as Xenova/all-MiniLM-L6-v2, or a folder that starts with ./, / or ~."""
    min_similarity: Annotated[float, Field(gt=0, le=1), BeforeValidator(not_boolean)] = 0.25
    """How near in meaning a tool must be to a query with which it shares no word."""

    @field_validator("model")
    @classmethod
    def _is_a_name_or_a_folder(cls, model: str | None) -> str | None:
        if model is not None and not is_folder(model) and not _HUB_NAME.fullmatch(model):
            raise ValueError("must be a name such as Xenova/all-MiniLM-L6-v2, or a folder that starts with ./, / or ~")
        return model

    @property
    def source(self) -> str | Path:
        return Path(self.model).expanduser() if self.model and is_folder(self.model) else self.model or ""


def is_folder(model: object) -> bool:
    return isinstance(model, str) and model.startswith(_STARTS_OF_PATHS)


def is_ours(value: object) -> bool:
    """Whether a `search` in another client's file is meant for toolq."""
    return isinstance(value, dict) and "model" in value
