"""Ports for the servers that tests start."""

import itertools
import os
import random

from toolq_cli.stack import ports

# A port that the system picks may go to another connection before its server has started. These lie below all such
# ports, and each of pytest's workers has its own.
_FIRST, _EACH, _BLOCKS = 20_000, 1500, 8
_start = _FIRST + _EACH * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw7")[2:]) % _BLOCKS)
_candidates = itertools.cycle(random.SystemRandom().sample(range(_start, _start + _EACH), _EACH))


def free_port():
    return next(filter(ports.free_port, _candidates))
