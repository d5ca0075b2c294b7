"""Finding the words that differ between the removed and the added lines of a unified diff."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby
from typing import NamedTuple

# Chinese and Japanese have no spaces, so each of their characters stands alone.
_TOKEN = re.compile(r"\\(?:x\w\w|u\w{4}|U\w{8})|\\.|[^\W\u3040-\u9fff]+|.", re.DOTALL)
_MOST_COMPARED = 1000  # tokens; the time to compare them grows with the square


class Stretch(NamedTuple):
    text: str
    is_changed: bool


def mark_words(diff: Sequence[str]) -> list[list[Stretch]]:
    """Splits each line into stretches. Where lines replace others, the words that differ are marked as changed."""
    lines: list[list[Stretch]] = []
    for is_edit, run in groupby(diff, lambda line: line.startswith(("-", "+"))):
        block = list(run)
        removed, added = ("\n".join(line[1:] for line in block if line.startswith(sign)) for sign in "-+")
        if is_edit and removed and added:
            old, new = zip(*_compare(removed, added), strict=True)
            lines += [*_as_lines("-", old), *_as_lines("+", new)]
        else:
            lines += [[Stretch(line, False)] for line in block]
    return lines


def _compare(before: str, after: str) -> Iterator[tuple[Stretch, Stretch]]:
    old, new = _TOKEN.findall(before), _TOKEN.findall(after)
    head = _common_length(old, new)
    tail = _common_length(old[head:][::-1], new[head:][::-1])
    same_head, same_tail = (Stretch("".join(tokens), False) for tokens in (old[:head], old[len(old) - tail :]))
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    yield same_head, same_head
    if max(len(old), len(new)) > _MOST_COMPARED:
        yield Stretch("".join(old), True), Stretch("".join(new), True)
    else:
        for kind, old_start, old_end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes():
            was, now = "".join(old[old_start:old_end]), "".join(new[new_start:new_end])
            yield Stretch(was, kind != "equal"), Stretch(now, kind != "equal")
    yield same_tail, same_tail


def _common_length(old: list[str], new: list[str]) -> int:
    differences = (place for place, (was, now) in enumerate(zip(old, new, strict=False)) if was != now)
    return next(differences, min(len(old), len(new)))


def _as_lines(sign: str, stretches: Sequence[Stretch]) -> list[list[Stretch]]:
    lines = [[Stretch(sign, False)]]
    for text, is_changed in stretches:
        for number, part in enumerate(text.split("\n")):
            lines += [[Stretch(sign, False)]] if number else []
            lines[-1] += [Stretch(part, is_changed)] if part else []
    return lines
