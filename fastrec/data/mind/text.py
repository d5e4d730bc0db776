"""From text in any script to word and category ids."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex

from fastrec.data.mind.packed import Packed
from fastrec.data.mind.split import BODY_LENGTH, FIRST_WORD, NO_CATEGORY, TITLE_LENGTH, UNKNOWN_WORD, Articles, News

# Saved runs depend on these rules: a change to them needs a new run format.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Extended_Pictographic}"
_TOKEN = regex.compile(rf"[\w--[{_UNSPACED}]]+|(?=[{_UNSPACED}])\X|[.,!?;|。、]", regex.VERSION1)


def fold(text: str) -> str:
    """One spelling for what differs only in case, character width or the composition of accents."""
    return unicodedata.normalize("NFKC", text).casefold()


def tokenize(text: str) -> list[str]:
    """Words and sentence punctuation. In scripts written without spaces, and for emoji, each character is a word."""
    return [token for chunk in fold(text).split() for token in _TOKEN.findall(chunk)]


def _tokenize_all(texts: Sequence[str], limit: int) -> tuple[pa.Array, Packed]:
    """The distinct words, and each text's first `limit` tokens as positions among them."""
    # The pattern is the slow part, so it runs once for each distinct stretch between spaces.
    chunks = pc.ascii_split_whitespace(pa.array(texts, pa.large_string()))
    coded_chunks = chunks.flatten().dictionary_encode()
    tokens = [tokenize(chunk)[:limit] for chunk in coded_chunks.dictionary.to_pylist()]
    tokens_by_chunk = pa.array(tokens, pa.list_(pa.large_string()))
    words = tokens_by_chunk.flatten().dictionary_encode()
    in_order = Packed.of_arrow(words.indices.to_numpy(), tokens_by_chunk).take(coded_chunks.indices.to_numpy())
    return words.dictionary, Packed(in_order.values, in_order.offsets[chunks.offsets.to_numpy()]).first(limit)


@dataclass(frozen=True)
class Lexicon:
    """The words and categories that a model knows, and how much of a text it reads."""

    words: list[str]  # word i has the id FIRST_WORD + i
    categories: list[str]  # category i has the id 1 + i
    subcategories: list[str]
    title_length: int = TITLE_LENGTH
    body_length: int = BODY_LENGTH

    @classmethod
    def fit(
        cls, news: News, title_length: int = TITLE_LENGTH, body_length: int = BODY_LENGTH, min_count: int = 1
    ) -> tuple["Lexicon", Articles]:
        """Learn the words that occur at least `min_count` times, most frequent first, and encode `news`."""
        views = _tokenize_all(news.title, title_length), _tokenize_all(news.body, body_length)
        counts = pa.concat_tables(
            pa.table({"word": words, "count": np.bincount(tokens.values, minlength=len(words))})
            for words, tokens in views
        )
        totals = counts.group_by("word").aggregate([("count", "sum")]).filter(pc.field("count_sum") >= min_count)
        words = totals.sort_by([("count_sum", "descending"), ("word", "ascending")])["word"].to_pylist()
        categories = sorted({fold(name) for name in set(news.category) if name})
        subcategories = sorted({fold(name) for name in set(news.subcategory) if name})
        lexicon = cls(words, categories, subcategories, title_length, body_length)
        return lexicon, lexicon._encode(news, views)

    @property
    def vocab_size(self) -> int:
        return FIRST_WORD + len(self.words)

    def encode(self, news: News) -> Articles:
        views = _tokenize_all(news.title, self.title_length), _tokenize_all(news.body, self.body_length)
        return self._encode(news, views)

    def _encode(self, news: News, views: Sequence[tuple[pa.Array, Packed]]) -> Articles:
        known = pa.array(self.words, pa.large_string())
        texts = []
        for words, tokens in views:
            ids = pc.add(pc.index_in(words, known), FIRST_WORD).fill_null(UNKNOWN_WORD).to_numpy().astype(np.int32)
            texts.append(Packed(ids[tokens.values], tokens.offsets))
        category = _category_ids(news.category, self.categories)
        return Articles(news.ids, category, _category_ids(news.subcategory, self.subcategories), *texts)


def _category_ids(names: Sequence[str], known: list[str]) -> np.ndarray:
    id_of = {name: number for number, name in enumerate(known, start=1)}
    return np.array([id_of.get(fold(name), NO_CATEGORY) for name in names], np.int32)
