"""The private fields of the SDK's stored tokens that `LoginStore` reads and writes. These fail if they change."""

import time

import msgspec
import pytest
from mcp.client.oauth._records import StoredLock
from mcp.client.oauth._token_state import TokenState

from toolq_worker.mcp.oauth.store import _PrivateFields, _with


@pytest.fixture
def state():
    context = {"server_url": "https://wiki.example.com/mcp", "user_id": "shared"}
    lock = StoredLock(id="a lock", expires_at=time.time() + 60)
    return TokenState(context=context, authorization_id="a login", lock=lock, rejections=3)


def test_the_sdk_names_the_login_and_its_lock(state):
    private = msgspec.json.decode(state.model_dump_json(), type=_PrivateFields)
    assert private.authorization_id == "a login"
    assert private.lock


def test_the_sdk_finds_no_lock_once_it_is_cleared(state):
    assert state.locked
    assert not TokenState.model_validate_json(_with(state.model_dump_json(), lock=None)).locked


def test_the_sdk_counts_no_rejections_once_they_are_cleared(state):
    assert state.rejections
    assert not TokenState.model_validate_json(_with(state.model_dump_json(), rejections=0)).rejections
