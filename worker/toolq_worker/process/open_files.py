"""The limit on this process's open files. Its usual soft value, 1,024, is too low for a connection for each user."""

import resource
from contextlib import suppress

_FOR_ALL_ELSE = 256
_AMPLE = 65_536  # children inherit the limit, and some loop over every possible descriptor


def allow_open_files(count: int) -> str | None:
    """Raises the soft limit within the hard one. Returns a warning if that leaves no room for `count` more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = count + _FOR_ALL_ELSE
    wanted = max(needed, _AMPLE) if hard == resource.RLIM_INFINITY else min(max(needed, _AMPLE), hard)
    if soft == resource.RLIM_INFINITY or soft >= max(wanted, needed):
        return None
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        soft = wanted
    if soft >= needed:
        return None
    return f"its users may need {needed:,} open files, and the limit is {soft:,}; raise `ulimit -n`, or lower users.max"
