"""What a MIND split holds: articles, as text and as ids, and the impressions that refer to them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastrec.data.mind.packed import Packed

UNKNOWN_WORD, FIRST_WORD = 1, 2  # 0 is padding
NO_CATEGORY = 0
TITLE_LENGTH, BODY_LENGTH, HISTORY_LENGTH = 30, 50, 50


@dataclass(frozen=True)
class News:
    """Articles as text, one entry each in every field. An empty string is an absent view."""

    ids: Sequence[str]
    category: Sequence[str]
    subcategory: Sequence[str]
    title: Sequence[str]
    body: Sequence[str]

    def __post_init__(self) -> None:
        if len({len(column) for column in vars(self).values()}) > 1:
            raise ValueError("ids, category, subcategory, title and body must have one entry for each article")
        if len(set(self.ids)) < len(self.ids):
            raise ValueError("every article needs an id of its own")


@dataclass(frozen=True, eq=False)
class Articles:
    """Articles in a lexicon's ids. An article's number is its position here."""

    ids: Sequence[str]
    category: np.ndarray  # int32; NO_CATEGORY if absent or unknown
    subcategory: np.ndarray
    title: Packed
    body: Packed

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True, eq=False)
class Impressions:
    ids: Sequence[str]
    history: Packed  # article numbers, oldest first
    candidates: Packed  # article numbers
    clicked: np.ndarray | None  # bool, beside `candidates.values`; None if the labels were not read

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Split:
    articles: Articles
    impressions: Impressions
