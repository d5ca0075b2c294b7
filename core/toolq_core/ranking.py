"""Ranks tools or skills for a query: by BM25 over their words, and by their meaning if a model has measured it."""

import heapq
import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, islice, repeat
from typing import Generic, NamedTuple, TypeVar

from toolq_core.errors import InvalidArguments
from toolq_core.terms import STOP_WORDS, spelling, terms

T = TypeVar("T")

LONGEST_QUERY = 1000
NAME_WEIGHT = 4
STEPS = 255

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.5
_PREFIX_WEIGHT, _STOP_WORD_WEIGHT = 0.4, 0.2
_SHORTEST_PREFIX = 3
_MOST_QUERY_TERMS = 64
_MEANING_SHARE = 0.8


@dataclass(frozen=True, slots=True)
class Document(Generic[T]):
    item: T
    key: str  # what `Similarities` knows it by
    names: Sequence[str]  # a query that is one of these finds it first
    texts: Iterable[tuple[str, float]]  # each with how much a word there counts
    is_counted: bool = True  # if not, it comes after the others, and has no effect on their order


class Similarities(NamedTuple):
    """How near in meaning documents are to one query, as a byte each, since there may be many thousands."""

    keys: list[str]
    steps: bytes  # from 1 for nothing in common to `STEPS` for the same meaning; 0 if there is no vector yet
    least: float  # from 0 to 1. Below this, a document is found only if it shares a word with the query

    def in_order_of(self, keys: list[str]) -> bytes:
        if keys == self.keys:
            return self.steps
        return bytes(map(dict(zip(self.keys, self.steps, strict=True)).get, keys, repeat(0)))


def checked_limit(limit: int | None) -> int | None:
    if limit is not None and (type(limit) is not int or limit < 0):
        raise InvalidArguments(f"A search's `limit` is a number of results, or None for all, and not {limit!r}.")
    return limit


class Index(Generic[T]):
    def __init__(self, documents: Iterable[Document[T]]) -> None:
        self._items: list[T] = []
        self._keys: list[str] = []
        self._lengths: list[int] = []
        self._uncounted: list[int] = []
        self._names: dict[str, list[tuple[int, str]]] = defaultdict(list)  # by their spelling
        self._postings: dict[str, dict[int, float]] = defaultdict(dict)
        for document in documents:
            self._add(document)
        self._vocabulary = sorted(self._postings)

    def search(
        self, query: str, limit: int | None, among: bytes | None = None, similarities: Similarities | None = None
    ) -> list[T]:
        """Returns the matching items, the best first. A word also matches, less strongly, words that start with it.

        `among` has a byte for each item. Those with a 0 are neither found, nor count in the ranking of the others.
        """
        query = query[:LONGEST_QUERY].strip()
        among = b"\1" * len(self._items) if among is None else among
        counted = bytearray(among)
        for number in self._uncounted:
            counted[number] = 0
        scores = self._score_words(query, among, counted)
        if similarities:
            scores = self._fuse(scores, similarities, among, counted)
        order = ((not counted[number], -score, number) for number, score in scores.items())
        best = (number for _, _, number in heapq.nsmallest(limit or len(scores), order))
        found = dict.fromkeys([*self._named(query, among), *best])
        return [self._items[number] for number in found][: limit or None]

    def _add(self, document: Document[T]) -> None:
        number, length = len(self._items), 0
        for text, weight in document.texts:
            for term, count in Counter(terms(text)).items():
                # In a name, even a stop word can matter, as in `turn_on` and `turn_off`.
                if term not in STOP_WORDS or weight >= NAME_WEIGHT:
                    postings = self._postings[term]
                    postings[number] = postings.get(number, 0) + weight * count
                    length += count
        for name in document.names:
            self._names[spelling(name) or name].append((number, name))
        if not document.is_counted:
            self._uncounted.append(number)
        self._items.append(document.item)
        self._keys.append(document.key)
        self._lengths.append(length)

    def _named(self, query: str, among: bytes) -> list[int]:
        """The items that have the query as a name. The very same text comes before another spelling of it."""
        named = self._names.get(spelling(query) or query, ())
        return [number for number, name in sorted(named, key=lambda each: each[1] != query) if among[number]]

    def _score_words(self, query: str, among: bytes, counted: bytearray) -> dict[int, float]:
        total, lengths = counted.count(1), self._lengths
        usual_length = sum(compress(lengths, counted)) / (total or 1) or 1
        base, per_word = _SATURATION * (1 - _LENGTH_WEIGHT), _SATURATION * _LENGTH_WEIGHT / usual_length
        wanted = list(islice(dict.fromkeys(terms(query)), _MOST_QUERY_TERMS))
        has_subject = not STOP_WORDS.issuperset(wanted)
        scores: dict[int, float] = defaultdict(float)
        # Stop words come last, because they only help to order what the other words have found.
        for term in sorted(wanted, key=STOP_WORDS.__contains__):
            is_minor = has_subject and term in STOP_WORDS
            counts = self._counts_of(term)
            rarity = math.log(1 + (total or 1) / (sum(map(counted.__getitem__, counts)) or 1))
            weight = rarity * (_STOP_WORD_WEIGHT if is_minor else 1)
            for number, count in counts.items():
                if number in scores if is_minor else among[number]:
                    scores[number] += weight * count / (count + base + per_word * lengths[number])
        return scores

    def _counts_of(self, term: str) -> Mapping[int, float]:
        """How often each item has the term. The words that start with it count as weaker uses of the same term."""
        counts = self._postings.get(term, {})
        if longer := list(self._starting_with(term)):
            counts = dict(counts)
            for each in longer:
                for number, count in self._postings[each].items():
                    counts[number] = counts.get(number, 0) + _PREFIX_WEIGHT * count
        return counts

    def _starting_with(self, term: str) -> Iterator[str]:
        if len(term) >= _SHORTEST_PREFIX and term not in STOP_WORDS:
            first, end = bisect_left(self._vocabulary, term + "\0"), bisect_left(self._vocabulary, term + "\U0010ffff")
            yield from (each for each in self._vocabulary[first:end] if each not in STOP_WORDS)

    def _fuse(
        self, by_words: dict[int, float], similarities: Similarities, among: bytes, counted: bytearray
    ) -> dict[int, float]:
        """A weighted mean of the two scores, each as a share of its best. Unlike ranks, these show a clear winner."""
        steps = similarities.in_order_of(self._keys)
        if not (nearest := max(compress(steps, counted), default=0)):
            return by_words
        best = max((score for number, score in by_words.items() if counted[number]), default=1)
        per_step = _MEANING_SHARE / nearest
        is_near = steps.translate(bytes(step >= similarities.least * STEPS for step in range(STEPS + 1)))
        fused = {number: steps[number] * per_step for number in compress(range(len(steps)), is_near) if among[number]}
        for number, score in by_words.items():
            share, step = score / best, steps[number]
            fused[number] = step * per_step + (1 - _MEANING_SHARE) * share if step else share
        return fused
