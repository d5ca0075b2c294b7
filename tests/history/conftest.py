import secrets

import pytest

from tests.support.postgres import FAST, Postgres


@pytest.fixture(scope="session")
def postgres():
    with Postgres(*FAST) as server:
        yield server


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def new_database(request, tmp_path_factory):
    """Makes an empty database, and returns its URL."""
    if request.param == "postgresql":
        return request.getfixturevalue("postgres").new_database
    folder = tmp_path_factory.mktemp("history")
    return lambda: f"sqlite:///{folder}/{secrets.token_hex(4)}.db"


@pytest.fixture
def url(new_database):
    return new_database()
