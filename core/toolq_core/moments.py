"""A time as an operator writes it."""

import re
import time
from datetime import datetime

from toolq_core.errors import UsageError


def moment(since: str | None) -> float | None:
    """Reads an age or an ISO time, as seconds since the epoch."""
    if since is None:
        return None
    if age := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([smhd]?)", since):
        return time.time() - float(age[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}[age[2]]
    try:
        return datetime.fromisoformat(since).timestamp()
    except ValueError:
        raise UsageError(f"--since takes an age such as 15m, or an ISO time; {since!r} is neither.") from None
