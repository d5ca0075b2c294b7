"""Runs a turn in a process that a test can kill. Its arguments are the framework, and the turn as JSON."""

import asyncio
import json
import sys
from pathlib import Path

import toolq
from tests.adapters.agents import Turn, load


async def main(framework, given):
    async with toolq.AsyncClient() as fleet:
        await load(framework).converse(fleet, Turn(**given | {"folder": Path(given["folder"])}))


asyncio.run(main(sys.argv[1], json.loads(sys.argv[2])))
