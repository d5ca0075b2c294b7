"""Encryption of credentials."""

from base64 import urlsafe_b64decode, urlsafe_b64encode

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from toolq_broker.credentials.keyring import Keyring, Undecryptable
from toolq_core.errors import UsageError

OLD, NEW = "an old and long enough key", "a new and long enough key"
STORED = "AYwQiKiUo6cMboxzjn8IMF28MzBZQzaOtQ-tO4fScHgtFSOc3PE="


@given(st.binary(), st.text())
def test_a_value_decrypts_under_any_list_that_has_its_key(plain, purpose):
    encrypted = Keyring([OLD]).encrypt(plain, purpose)
    assert Keyring.parse(f" {NEW} ,{OLD},\n").decrypt(encrypted, purpose) == plain


@given(st.text(), st.text())
def test_a_value_serves_no_other_purpose(purpose, other):
    assume(purpose != other)
    with pytest.raises(Undecryptable):
        Keyring([OLD]).decrypt(Keyring([OLD]).encrypt(b"token", purpose), other)


@given(st.integers(0, 37), st.integers(1, 255))
def test_an_altered_value_is_refused(place, flip):
    altered = bytearray(urlsafe_b64decode(Keyring([OLD]).encrypt(b"token", "a purpose")))
    altered[place] ^= flip
    with pytest.raises(Undecryptable):
        Keyring([OLD]).decrypt(urlsafe_b64encode(altered), "a purpose")


@given(st.text() | st.binary())
def test_anything_else_is_refused_in_the_same_way(junk):
    with pytest.raises(Undecryptable):
        Keyring([OLD]).decrypt(junk, "a purpose")


def test_a_stored_value_still_decrypts():
    assert Keyring([OLD]).decrypt(STORED, "secret\tcode_token\tann") == b"token"


@pytest.mark.parametrize("keys", [",", "hunter2", f"{NEW},hunter2"])
def test_a_short_key_is_refused_and_not_shown(keys):
    with pytest.raises(UsageError, match="at least 16 characters") as caught:
        Keyring.parse(keys)
    assert "hunter2" not in str(caught.value)
