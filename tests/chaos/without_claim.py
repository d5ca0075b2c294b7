"""Runs a worker that sends without claiming, to show that the chaos run's check can fail."""

import sys

from toolq_broker.delivery.deliveries import Delivery
from toolq_cli.__main__ import main


async def claim_nothing(delivery, tool, policy, **options):
    return True


Delivery.claim = claim_nothing
del sys.argv[0]
main()
