"""Pretrained word vectors, in the text formats of GloVe, word2vec and fastText."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastrec.data.mind.lines import numbered_lines
from fastrec.data.mind.split import FIRST_WORD
from fastrec.data.mind.text import fold
from fastrec.files import PathLike
from fastrec.progress import counted


class WordVectors(NamedTuple):
    ids: np.ndarray  # int64 [found], rising
    values: np.ndarray  # float32 [found, dim]


def read_word_vectors(path: PathLike, words: Sequence[str]) -> WordVectors:
    """The vectors of those of a lexicon's `words` that the file has. `paris` wins over `Paris`, if both are there."""
    path = Path(path)
    id_of = {word: number for number, word in enumerate(words, start=FIRST_WORD)}
    found: dict[int, np.ndarray] = {}
    dim = 0
    for number, line in numbered_lines(path):
        if not dim:
            fields = line.split()
            if len(fields) == 2 and all(map(str.isdecimal, fields)):  # word2vec starts with its count and width
                dim = int(fields[1])
                continue
            dim = len(fields) - 1
            if not dim:
                raise ValueError(f"{path}, line {number}: expected a word and its numbers, separated by spaces")
        word = line.split(maxsplit=1)[0]
        word_id = id_of.get(fold(word))
        if word_id is None or (word_id in found and word != fold(word)):
            continue
        numbers = line.split()[1:]
        if len(numbers) > dim and _parse(numbers[:1]) is None:  # a phrase: GloVe has a few, such as ". . ."
            continue
        if len(numbers) != dim or (vector := _parse(numbers)) is None:
            raise ValueError(f"{path}, line {number}: expected {counted(dim, 'finite number')} after {word!r}")
        found[word_id] = vector
    if not found:
        raise ValueError(f"{path} has a vector for none of the articles' words")
    ids = sorted(found)
    return WordVectors(np.array(ids, np.int64), np.stack([found[word_id] for word_id in ids]))


def _parse(numbers: list[str]) -> np.ndarray | None:
    try:
        vector = np.array(numbers, np.float32)
    except ValueError:
        return None
    return vector if np.isfinite(vector).all() else None
