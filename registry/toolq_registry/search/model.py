"""A sentence embedding model in ONNX form. Only this folder's modules import the packages of `toolq[search]`."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from tokenizers import Tokenizer, Truncation

from toolq_core.terms import STOP_WORDS
from toolq_core.text import words

Vector = NDArray[np.float32]

_TOKENIZER = "tokenizer.json"
_WEIGHTS = ("onnx/model_quantized.onnx", "model_quantized.onnx", "onnx/model.onnx", "model.onnx")
# Such models are trained on texts of about this length, and a tool's purpose is at the start of its description.
_MOST_TOKENS = 128
LONGEST_TEXT = 2000


class EmbeddingModel:
    """Every method blocks, and may be called from several threads. Each call uses one core."""

    def __init__(self, source: str | Path) -> None:
        """`source` is a folder, or a model's name on the Hugging Face hub."""
        tokenizer, weights = _in_folder(source) if isinstance(source, Path) else _from_hub(source)
        self._tokenizer = Tokenizer.from_file(tokenizer).compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(str(weights), options, providers=["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]
        self.dimensions = len(self.embed("A model that loads may still be of another kind, and then this raises."))

    def embed(self, text: str) -> Vector:
        """Returns the mean of the tokens' vectors, with a length of 1.

        Texts aren't batched: a quantized model scales a batch as a whole, so one tool would shift another's vector.
        """
        encoded = self._tokenizer.encode(text[:LONGEST_TEXT], padding=None, truncation=Truncation(_MOST_TOKENS))
        ids = np.array([encoded.ids], dtype=np.int64)
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        tokens = self._session.run(None, {name: given[name] for name in self._inputs})[0][0]
        vector: Vector = np.atleast_2d(tokens).mean(axis=0, dtype=np.float32)
        return vector / np.float32(np.linalg.norm(vector) or 1)

    def knows_a_word_of(self, text: str) -> bool:
        """Whether the vocabulary has one of its words whole, leaving out those that are too short or common to tell."""
        telling = (word for word in words(text) if word not in STOP_WORDS and (len(word) > 2 or not word.isascii()))
        # Some tokenizers mark the start of a word.
        return any(self._tokenizer.token_to_id(mark + word) is not None for word in telling for mark in ("", "▁", "Ġ"))


def _in_folder(folder: Path) -> tuple[Path, Path]:
    weights = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    if not weights or not (folder / _TOKENIZER).is_file():
        raise FileNotFoundError(f"{folder} must hold {_TOKENIZER}, and one of {', '.join(_WEIGHTS)}")
    return folder / _TOKENIZER, weights


def _from_hub(name: str) -> tuple[Path, Path]:
    """A model that was downloaded before is used as it is, so a restart needs no network and changes no ranking."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    def fetch(file: str, *, is_cached: bool) -> Path:
        return Path(hf_hub_download(name, file, local_files_only=is_cached))

    with suppress(FileNotFoundError):
        return _in_folder(fetch(_TOKENIZER, is_cached=True).parent)
    tokenizer = fetch(_TOKENIZER, is_cached=False)
    for file in _WEIGHTS:
        with suppress(RemoteEntryNotFoundError):
            return tokenizer, fetch(file, is_cached=False)
    raise FileNotFoundError(f"{name} has none of {', '.join(_WEIGHTS)}")
