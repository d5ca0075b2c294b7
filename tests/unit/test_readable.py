"""Text that a person reviews before they approve or accept it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolq_core.diffs import mark_words
from toolq_core.text import readable_json


@given(st.text('u0a"\\\n\0é請🙂'), st.booleans())
def test_visible_text_stays_the_same_json(text, is_escaped):
    assert json.loads(readable_json(json.dumps(text, ensure_ascii=is_escaped))) == text


@pytest.mark.parametrize("text", ["請求書", "naïve 🙂", "\\u6307"])
def test_letters_are_shown_as_they_are(text):
    assert readable_json(json.dumps(text)) == json.dumps(text, ensure_ascii=False)


@pytest.mark.parametrize("unseen", ["\u200b", "\u202e", "\u00a0", "\u3164", "\ufe0f", "\U000e0041", "\ud800"])
def test_an_invisible_character_is_spelled_out(unseen):
    assert readable_json(json.dumps(unseen, ensure_ascii=False)) == f'"{ascii(unseen)[1:-1]}"'


LINES = st.lists(st.text("ab 請\\", max_size=8), max_size=3)


@given(LINES, LINES)
def test_marking_keeps_every_line(removed, added):
    diff = [" before", *(f"-{line}" for line in removed), *(f"+{line}" for line in added), " after"]
    assert ["".join(stretch.text for stretch in line) for line in mark_words(diff)] == diff


@pytest.mark.parametrize(
    ("before", "after", "marked"),
    [
        ("Reads a file, and logs it", "Deletes a file, and hides it", [["Reads", "logs"], ["Deletes", "hides"]]),
        ("請求書を作成します", "請求書を削除します", [["作成"], ["削除"]]),
        ("a " * 5000 + "cat", "a " * 5000 + "c\u0430t", [["cat"], ["c\u0430t"]]),
    ],
    ids=["English", "Japanese", "a look-alike letter in a long text"],
)
def test_only_the_changed_words_are_marked(before, after, marked):
    lines = mark_words([f"-{before}", f"+{after}"])
    assert [[stretch.text for stretch in line if stretch.is_changed] for line in lines] == marked
