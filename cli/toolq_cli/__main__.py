"""The entry point."""

import atexit
import gc

_ALLOCATIONS_PER_COLLECTION = 50_000


def main() -> None:
    # By default, up to a third of the CPU for a start and an exit goes on looking for garbage among the modules.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)
    from toolq_cli.main import run

    run()


if __name__ == "__main__":
    main()
