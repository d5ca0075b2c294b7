"""The vectors of the published tools and skills, in the registry's memory."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from toolq_core.ranking import STEPS
from toolq_core.skill_catalog import SkillInfo
from toolq_core.text import words
from toolq_core.tools import Tool
from toolq_registry.search.model import LONGEST_TEXT, EmbeddingModel, Vector

_TEXTS_AT_ONCE = 16
# Of texts that no list has any more. A server that goes away for a moment then costs nothing when it is back.
_MOST_SPARE_VECTORS = 2000


class Vectors:
    """A matrix for each published list, by its digest. A list that changes reuses the vectors of its unchanged items.

    Every method blocks. One thread may `compare` while another uses the rest.
    """

    def __init__(self, model: EmbeddingModel) -> None:
        self._model = model
        self._matrices: dict[str, Vector] = {}  # replaced, and never changed, since `compare` may be reading it
        self._texts: dict[str, list[str]] = {}
        self._to_embed: dict[str, list[str]] = {}
        self._by_text: dict[str, Vector] = {}

    def keep_only(self, lists: Mapping[str, Sequence[Tool | SkillInfo]]) -> None:
        """Forgets the lists that aren't among these, and notes the new ones for `embed_some`."""
        self._texts = {digest: self._texts.get(digest) or list(map(_text_of, items)) for digest, items in lists.items()}
        self._matrices = {digest: matrix for digest, matrix in self._matrices.items() if digest in lists}
        self._to_embed = {
            digest: [text for text in texts if text not in self._by_text]
            for digest, texts in self._texts.items()
            if digest not in self._matrices
        }
        used = {text for texts in self._texts.values() for text in texts}
        for text in [text for text in self._by_text if text not in used][:-_MOST_SPARE_VECTORS]:
            del self._by_text[text]

    def embed_some(self) -> bool:
        """Works briefly on the list with the least left, so a large one holds up no other. False if all are done."""
        if not self._to_embed:
            return False
        digest, left = min(self._to_embed.items(), key=lambda each: len(each[1]))
        self._embed(left[-_TEXTS_AT_ONCE:])
        del left[-_TEXTS_AT_ONCE:]
        if not left:
            rows = [self._by_text[text] for text in self._texts[digest]]
            self._matrices = self._matrices | {digest: np.array(rows, np.float32).reshape(-1, self._model.dimensions)}
            del self._to_embed[digest]
        return True

    def compare(self, query: str) -> dict[str, bytes]:
        """Returns the cosine similarity of each item that has its vector."""
        vector = self._model.embed(query)
        # Unlike `@`, einsum doesn't wake a BLAS thread on every core.
        cosines = {digest: np.einsum("ij,j->i", matrix, vector) for digest, matrix in self._matrices.items()}
        return {digest: _as_steps(each) for digest, each in cosines.items()}

    def _embed(self, texts: Iterable[str]) -> None:
        for text in texts:
            if text not in self._by_text:
                self._by_text[text] = self._model.embed(text)


def _as_steps(cosines: Vector) -> bytes:
    return np.rint(cosines * STEPS).clip(1, STEPS).astype(np.uint8).tobytes()


def _text_of(item: Tool | SkillInfo) -> str:
    """The name is written as words, since the model has read far more prose than code."""
    if isinstance(item, Tool):
        name, description = item.short_name, item.definition.get("description") or item.definition.get("title")
    else:
        name, description = item.name, item.description
    return f"{' '.join(words(name))}: {description or ''}"[:LONGEST_TEXT]
