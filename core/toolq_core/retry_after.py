"""How long an HTTP server asks its client to wait."""

import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime


def seconds_to_wait(headers: Mapping[str, str]) -> float | None:
    """Reads `Retry-After`, which is a number of seconds or a date. Returns None if it is missing or unreadable."""
    text = headers.get("retry-after", "").strip()
    try:
        return float(text[:9]) if text.isdigit() else max(0.0, parsedate_to_datetime(text).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None
