"""How often this process looks for reference cycles."""

import atexit
import gc

_PYTHONS_OWN = gc.get_threshold()
_ALLOCATIONS_PER_COLLECTION = 50_000


def collect_rarely() -> None:
    """By default, up to a third of the CPU for a start and an exit goes on looking for garbage among the modules."""
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)


def collect_promptly() -> None:
    """For a service whose old objects die in cycles, which would otherwise pile up for minutes."""
    gc.set_threshold(*_PYTHONS_OWN)
