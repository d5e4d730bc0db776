"""Seeded, invented news data with the statistics of MIND-small that decide a step's cost.

Lengths, the share of repeated articles in a batch and the number of distinct words are matched to the real data.
There is something to learn: each user has a favourite category, which shapes both the history and the clicks.
"""

from typing import NamedTuple

import numpy as np

from fastrec.data.mind.packed import Packed
from fastrec.data.mind.split import BODY_LENGTH, FIRST_WORD, HISTORY_LENGTH, TITLE_LENGTH, Articles, Impressions, Split
from fastrec.data.mind.text import Lexicon

CATEGORIES, SUBCATEGORIES_EACH = 18, 15
FAVOURITE_SHARE = 0.6  # of a user's clicks


class Lengths(NamedTuple):
    """A log-normal distribution of lengths, and the share that is empty."""

    median: float
    sigma: float
    empty: float = 0.0

    def draw(self, rng: np.random.Generator, count: int, least: int, most: int) -> np.ndarray:
        lengths = np.rint(rng.lognormal(np.log(self.median), self.sigma, count)).clip(least, most).astype(np.int64)
        return np.where(rng.random(count) < self.empty, 0, lengths)


class Popularity(NamedTuple):
    """The Zipf-Mandelbrot law: the thing of rank r is drawn in proportion to (r + shift) ** -exponent."""

    exponent: float
    shift: float

    def draw(self, rng: np.random.Generator, count: int, things: int) -> np.ndarray:
        weights = (np.arange(things) + self.shift) ** -self.exponent
        return rng.choice(things, count, p=weights / weights.sum())


TITLES, BODIES = Lengths(11.2, 0.3), Lengths(34, 0.8, empty=0.048)
HISTORIES, CANDIDATES = Lengths(20, 1.1, empty=0.02), Lengths(24, 1.0)
TITLE_WORDS, BODY_WORDS = Popularity(1.9, 1000), Popularity(1.3, 80)
FUNCTION_WORDS, FUNCTION_WORD_SHARE = 20, 0.3  # "the", "of" and their like, on top of those
READ_ARTICLES, SHOWN_ARTICLES = Popularity(1.3, 11), Popularity(1.6, 4)  # within a category
EXTRA_CLICKS = 0.012  # for each candidate, beside the one click that every impression has


class SyntheticMind(NamedTuple):
    lexicon: Lexicon
    train: Split
    dev: Split


def synthetic_mind(
    impressions: int = 5_000,
    articles: int = 50_000,
    words: int = 40_000,
    seed: int = 0,
    *,
    title_length: int = TITLE_LENGTH,
    body_length: int = BODY_LENGTH,
    history_length: int = HISTORY_LENGTH,
) -> SyntheticMind:
    """A training split of `impressions`, and a development split a quarter of its size, on the same articles."""
    if articles < 2 * CATEGORIES:
        raise ValueError(f"synthetic data needs at least {2 * CATEGORIES} articles")
    rng = np.random.default_rng(seed)
    lexicon = Lexicon(
        [f"w{number}" for number in range(words)],
        [f"c{number}" for number in range(CATEGORIES)],
        [f"s{number}" for number in range(CATEGORIES * SUBCATEGORIES_EACH)],
        title_length,
        body_length,
    )

    def texts(lengths: Lengths, popularity: Popularity, limit: int) -> Packed:
        drawn = lengths.draw(rng, articles, 1, limit)
        tokens = popularity.draw(rng, int(drawn.sum()), words)
        common = rng.random(len(tokens)) < FUNCTION_WORD_SHARE
        tokens[common] = Popularity(1.0, 2).draw(rng, int(common.sum()), min(FUNCTION_WORDS, words))
        return Packed.of(FIRST_WORD + tokens, drawn)

    category = np.arange(articles, dtype=np.int32) % CATEGORIES
    subcategory = category * SUBCATEGORIES_EACH + rng.integers(SUBCATEGORIES_EACH, size=articles, dtype=np.int32)
    news = Articles(
        [f"N{number}" for number in range(articles)],
        1 + category,
        1 + subcategory,
        texts(TITLES, TITLE_WORDS, title_length),
        texts(BODIES, BODY_WORDS, body_length),
    )
    counts = impressions, max(1, impressions // 4)
    return SyntheticMind(lexicon, *(Split(news, _impressions(rng, n, articles, history_length)) for n in counts))


def _impressions(rng: np.random.Generator, count: int, articles: int, history_length: int) -> Impressions:
    favourite, per_category = rng.integers(CATEGORIES, size=count), articles // CATEGORIES

    def pick(lengths: np.ndarray, ranks: np.ndarray, chosen_by_user: np.ndarray | bool) -> Packed:
        loyal = chosen_by_user & (rng.random(len(ranks)) < FAVOURITE_SHARE)
        category = np.where(loyal, favourite.repeat(lengths), rng.integers(CATEGORIES, size=len(ranks)))
        return Packed.of(ranks * CATEGORIES + category, lengths)

    read = HISTORIES.draw(rng, count, 1, history_length)
    history = pick(read, READ_ARTICLES.draw(rng, int(read.sum()), per_category), True)

    shown = CANDIDATES.draw(rng, count, 2, 300)
    clicked = rng.random(shown.sum()) < EXTRA_CLICKS
    clicked[shown.cumsum() - 1 - rng.integers(shown)] = True
    # Counted from the other end, because what is shown today is seldom what was read before.
    fresh = per_category - 1 - SHOWN_ARTICLES.draw(rng, len(clicked), per_category)
    return Impressions([str(number + 1) for number in range(count)], history, pick(shown, fresh, clicked), clicked)
