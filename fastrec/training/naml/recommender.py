"""Scoring one user's candidates from Python."""

from collections.abc import Sequence

import numpy as np

from fastrec.data.mind.packed import Packed
from fastrec.data.mind.reader import read_news
from fastrec.data.mind.split import News
from fastrec.files import PathLike
from fastrec.training.naml.scoring import Scorer
from fastrec.training.naml.task import load_model
from fastrec.training.run import Run
from fastrec.training.runtime import Runtime


class Recommender:
    """A trained NAML run over a set of articles, which it need not have seen in training.

    `news` is a news.tsv, the folder that holds one, or a `News`. Each article is encoded once, when first used.
    """

    def __init__(self, run: PathLike, news: PathLike | News, device: str = "auto", dtype: str = "fp32") -> None:
        runtime = Runtime.alone(device, dtype)
        self.model, lexicon, options = load_model(Run.open(run), runtime)
        articles = lexicon.encode(news if isinstance(news, News) else read_news(news))
        self._history_length = options.history_length
        self._number_of = {article: number for number, article in enumerate(articles.ids)}
        self._scorer = Scorer(self.model, articles, runtime)

    def score(self, history: Sequence[str], candidates: Sequence[str]) -> np.ndarray:
        """A score for each candidate id. `history` holds the clicked ids, oldest first; with none, all scores are 0."""
        return self._scorer(self._numbers(history).last(self._history_length), self._numbers(candidates))

    def rank(self, history: Sequence[str], candidates: Sequence[str]) -> list[tuple[str, float]]:
        """The candidates with their scores, best first."""
        return sorted(zip(candidates, self.score(history, candidates).tolist(), strict=True), key=lambda pair: -pair[1])

    def _numbers(self, ids: Sequence[str]) -> Packed:
        if isinstance(ids, str):
            raise TypeError("give a list of article ids, not one string")
        try:
            return Packed.of_lists([[self._number_of[article] for article in ids]])
        except KeyError as error:
            raise ValueError(f"article {error} is not among the news that this recommender was given") from None
