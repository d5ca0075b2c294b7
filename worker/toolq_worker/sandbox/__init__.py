"""Runs a stdio server under bubblewrap, where it reaches only what its config lists."""

from toolq_config.launch import LaunchError
from toolq_core.fleet import NO_SANDBOX


class NoSandbox(LaunchError):
    """The sandbox can't be made, so the server isn't started."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{NO_SANDBOX}: {reason}")
