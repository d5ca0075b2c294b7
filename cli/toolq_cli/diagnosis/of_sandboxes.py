"""Finds a sandbox that can change another server's program, and so have its own code run outside of it."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from toolq_config.launch import Launch
from toolq_config.loading import Problem
from toolq_worker.sandbox.layout import Mount, plan

_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".jar")


def writable_programs(launches: Mapping[str, Launch]) -> Iterator[Problem]:
    """Each of the `launches` must be known to have its program, and a sandbox that can be made."""
    for name, launch in launches.items():
        if not (launch.settings.sandbox and launch.settings.sandbox.write):
            continue
        layout = plan(launch, make_folders=False)
        for other in launches.values():
            for path in _programs_of(other):
                if layout.mount_of(path) is Mount.WRITE:
                    message = f"its sandbox can change {path}, which {other.name} runs; list that under `read`"
                    yield Problem(name, "warning", message)


def _programs_of(launch: Launch) -> list[Path]:
    if launch.transport != "stdio":
        return []
    scripts = (launch.cwd / word for word in launch.settings.args if word.endswith(_SCRIPTS))
    return [path.resolve() for path in (Path(launch.program()), *scripts) if os.path.isfile(path)]  # noqa: PTH113
