"""Turns text into the terms that a search compares, so that the spellings and forms of one word meet."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from toolq_core.text import words

# English words that say nothing of a subject: articles, pronouns, auxiliaries, prepositions and conjunctions, and
# what is left of a contraction.
_STOP_WORDS = """
    a an the this that these those some any each every all both either another other such no not nor
    i me my mine myself we us our ours you your yours he him his she her it its they them their there here
    what which who whom whose when where why how
    am is are was were be been being do does did doing have has had having
    can could will would shall should may might must please
    about above after against among as at before below between by down during for from in into of off on onto out over
    per than through to under until up upon via with within without
    and or but if so because while whether then also just very too
    s t d m ll re ve don doesn didn isn aren
"""
STOP_WORDS = frozenset(_STOP_WORDS.split())

_ACCENT = re.compile("[\u0300-\u036f]")
_RUN = re.compile(r"[\u3040-\u9fff]+|[^\W_\u3040-\u9fff]+")
_VOWEL = re.compile("[aeiouy]")
_DOUBLED = re.compile(r"([^aeiouflsz])\1$")


def terms(text: str) -> Iterator[str]:
    """Yields each word's stem, or the word itself if it is a stop word.

    `GitHub` gives its parts and the whole. Chinese and Japanese have no spaces, so each character is a term, and so is
    each pair of neighbours.
    """
    for run in _RUN.findall(_without_accents(text)):
        yield from _terms_of(run)


def spelling(name: str) -> str:
    """What `get_time`, `getTime` and `Get time` have in common."""
    return "".join(_RUN.findall(_without_accents(name))).casefold()


def _without_accents(text: str) -> str:
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text)))


@lru_cache(maxsize=4096)
def _terms_of(run: str) -> tuple[str, ...]:
    parts = words(run)
    if "\u3040" <= run[0] <= "\u9fff":
        return (*parts, *map("".join, pairwise(parts)))
    return tuple(_stem(word.casefold()) for word in ([*parts, run] if len(parts) > 1 else parts))


def _stem(word: str) -> str:
    """Strips English inflections, as the first step of Porter's stemmer does: `queries` and `query` are `queri`."""
    if word in STOP_WORDS or len(word) <= 3:
        return word
    stem = word if word.endswith(("ss", "us", "is")) else word.removesuffix("s")
    for ending in ("ing", "ed"):
        rest = stem.removesuffix(ending)
        if rest != stem and len(rest) > 2 and _VOWEL.search(rest) and not stem.endswith("eed"):
            stem = rest[:-1] if len(rest) > 3 and _DOUBLED.search(rest) else rest
            break
    if len(stem) > 3:
        stem = stem[:-1] + "i" if stem.endswith("y") else stem.removesuffix("e")
    return word if stem in STOP_WORDS else stem
