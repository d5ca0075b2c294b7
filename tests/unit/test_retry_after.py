"""The header by which a server, or a webhook's receiver, asks for a pause."""

import time
from email.utils import formatdate

import pytest

from toolq_core.retry_after import seconds_to_wait


@pytest.mark.parametrize(("text", "seconds"), [("7", 7), (" 0 ", 0), ("Wed, 21 Oct 2015 07:28:00 GMT", 0)])
def test_it_is_seconds_or_a_date(text, seconds):
    assert seconds_to_wait({"retry-after": text}) == seconds


def test_a_date_counts_from_now():
    assert 3000 < seconds_to_wait({"retry-after": formatdate(time.time() + 3600, usegmt=True)}) <= 3600


@pytest.mark.parametrize("text", ["", "soon", "-1", "²", "1 Jan 99999999999999999999 00:00:00 GMT"])
def test_anything_else_asks_for_nothing(text):
    assert seconds_to_wait({"retry-after": text}) is None
