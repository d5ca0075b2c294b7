"""Compares the published rules with the published tools, for `toolq status`."""

import asyncio
from collections.abc import Mapping, Sequence
from itertools import islice

from toolq_core.fleet import Manifest
from toolq_core.rules.mismatches import rule_mismatches
from toolq_core.text import one_line
from toolq_core.tools import Tool

_MOST_WARNINGS = 20


class RuleWarnings:
    """It compares in the background, so that many rules and tools never delay a new policy."""

    def __init__(self) -> None:
        self._compared: object = None
        self._comparing: asyncio.Future[tuple[str, ...]] | None = None

    def about(self, manifest: Manifest, lists: Mapping[str, Sequence[Tool]]) -> tuple[str, ...]:
        """Returns none until the comparison has ended. `lists` has the tool lists that are known so far, by digest."""
        if "rules" not in manifest.policy.guards or (self._comparing and not self._comparing.done()):
            return ()
        wanted = manifest.policy, manifest.digests, set(manifest.unavailable)
        if self._comparing and wanted == self._compared:
            return self._comparing.result()
        if lists.keys() >= set(manifest.digests.values()):
            self._compared, self._comparing = wanted, asyncio.create_task(asyncio.to_thread(_compare, manifest, lists))
        return ()


def _compare(manifest: Manifest, lists: Mapping[str, Sequence[Tool]]) -> tuple[str, ...]:
    listed = {server: lists[digest] for server, digest in manifest.digests.items()}
    try:
        found = rule_mismatches(manifest.policy, listed, manifest.unavailable)
        return tuple(one_line(text, 500) for text in islice(found, _MOST_WARNINGS))
    except Exception as error:  # no server's odd schema may stop the publishing
        return (f"The rules couldn't be compared with the tools: {type(error).__name__}.",)
