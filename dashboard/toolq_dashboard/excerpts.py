"""Paging and truncation, which bound how much is sent to a page."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from toolq_core.backend import Json
from toolq_core.text import readable_code, readable_json

LONGEST_TEXT = 20_000
_LONGEST_ESCAPE = 6  # \uXXXX


class Search(NamedTuple):
    """What an operator has typed to narrow a list, and where their page of it begins."""

    text: str = ""
    start: int = 0
    size: int = 15

    def finds(self, *texts: str) -> bool:
        return all(any(word in text.lower() for text in texts) for word in self.text.lower().split())

    def start_among(self, total: int) -> int:
        """If the list has since become too short for `start`, the page is its last one."""
        return max(0, min(self.start, (total - 1) // self.size * self.size))

    def page(self, items: Sequence[Any], total: int) -> Json:
        return {"items": items, "total": total, "start": self.start_among(total), "size": self.size}

    def page_of(self, found: Sequence[Any]) -> Json:
        start = self.start_among(len(found))
        return self.page(found[start : start + self.size], len(found))


def excerpt(text: str, limit: int = LONGEST_TEXT) -> Json:
    return {"text": text[:limit], "isCut": len(text) > limit}


def document(json: bytes, limit: int = LONGEST_TEXT, indent: int = 2) -> Json:
    """Formats a JSON document for display. It is sent as text, because a browser's parser would round big integers."""
    enough = (limit + 1) * 2 * _LONGEST_ESCAPE  # a character beyond the basic plane takes two escapes
    start = json[:enough] if len(json) > enough else msgspec.json.format(json, indent=indent)
    return excerpt(readable_json(start[:enough].decode(errors="ignore")), limit)


def script(code: str | None) -> Json | None:
    if code is None:
        return None
    return {"text": readable_code(code[:LONGEST_TEXT]), "isCut": len(code) > LONGEST_TEXT}
