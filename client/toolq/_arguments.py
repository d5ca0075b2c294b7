"""The forms in which a caller may give a call's arguments."""

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

import msgspec


class _Model(Protocol):
    def model_dump(self) -> Any: ...


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


Arguments = Mapping[str, Any] | _Model | _Dataclass | msgspec.Struct | str | bytes | None
