from itertools import chain

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrec.data.mind import Impressions, Split
from fastrec.data.mind.packed import Packed
from fastrec.training.naml import ranking
from tests.support.mind import official_metrics, small_mind

ARTICLES = small_mind().train.articles
CANDIDATE = st.tuples(st.floats(allow_nan=False, allow_infinity=False, width=32), st.booleans())


def split_of(candidates):
    names = [f"I{row}" for row in range(len(candidates))]
    return Split(ARTICLES, Impressions(names, Packed.of_lists([[] for _ in names]), Packed.of_lists(candidates), None))


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.lists(CANDIDATE, min_size=1, max_size=14), min_size=1, max_size=5))
def test_ranks_follow_the_scores_and_metrics_the_official_definitions(impressions):
    scores, clicked = zip(*chain(*impressions), strict=True)
    ranks = ranking.rank_candidates(split_of([range(len(row)) for row in impressions]), np.float32(scores))
    for row, candidates in enumerate(impressions):
        assert sorted(ranks[row]) == list(range(1, len(candidates) + 1))
        falling = sorted((score for score, _ in candidates), reverse=True)
        assert [candidates[place][0] for place in ranks[row].argsort()] == falling

    labels = [[label for _, label in candidates] for candidates in impressions]
    scored = [row for row in range(len(labels)) if len(set(labels[row])) == 2]
    metrics = ranking.ranking_metrics(ranks, np.array(clicked))
    assert (metrics.pop("impressions"), metrics.pop("left_out", 0)) == (len(scored), len(labels) - len(scored))
    expected = official_metrics([labels[row] for row in scored], [ranks[row] for row in scored]) if scored else {}
    assert metrics == pytest.approx(expected)


def test_equal_scores_are_not_ranked_by_position():
    ranks = ranking.rank_candidates(split_of([range(9), range(9)[::-1]]), np.float32([0.0, -0.0] * 9))
    assert ranks[0].tolist() == ranks[1][::-1].tolist()


def test_the_prediction_file_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(ranking, "IMPRESSIONS_PER_CHUNK", 2)
    split = split_of([[0, 1, 2], [3], [4, 5]])
    ranks = ranking.rank_candidates(split, np.float32([-1, 5, 2, 0, 1, 3]))
    ranking.write_predictions(tmp_path / "prediction.txt", split.impressions, ranks)
    assert (tmp_path / "prediction.txt").read_bytes() == b"I0 [3,1,2]\nI1 [1]\nI2 [2,1]\n"
