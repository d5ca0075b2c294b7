import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def folder_for_all():
    """Makes folders that another user can enter, which pytest's own are not."""

    def make():
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        return folder

    with ExitStack() as stack:
        yield make
