import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrec.data.mind import Clicks, Impressions, Split, synthetic_mind
from fastrec.data.mind.packed import Packed
from fastrec_kernels.news import distinct
from tests.support.mind import small_mind


def lists(packed):
    return [packed[row].tolist() for row in range(len(packed))]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.lists(st.integers(0, 9), max_size=6), max_size=5), st.integers(1, 4))
def test_packed_sequences_behave_as_lists(rows, limit):
    packed = Packed.of_lists(rows)
    assert lists(packed.first(limit)) == [row[:limit] for row in rows]
    assert lists(packed.last(limit)) == [row[-limit:] for row in rows]
    assert lists(packed.take(np.arange(len(rows))[::-1])) == rows[::-1]
    assert lists(packed.where(packed.values > 4)) == [[value for value in row if value > 4] for row in rows]
    values, index = distinct(packed.values)
    assert values.tolist() == list(dict.fromkeys(packed.values.tolist()))
    assert values[index].tolist() == packed.values.tolist()


def test_negatives_come_from_the_impression_and_repeat_only_where_there_are_too_few():
    shown = Packed.of_lists([[10, 11, 12, 13, 14, 15, 16, 17], [20, 21, 22], [30, 31], [40, 41]])
    clicked = np.isin(shown.values, [11, 17, 20, 30, 31])
    impressions = Impressions(list("abcd"), Packed.of_lists([[1, 2], [], [3], [4]]), shown, clicked)
    clicks = Clicks(Split(small_mind().train.articles, impressions))
    assert (len(clicks), clicks.left_out) == (3, 2)
    assert lists(clicks.draw(np.arange(3), 0)[0]) == [[1, 2], [1, 2], []]

    draws = np.stack([clicks.draw(np.arange(3), seed)[1] for seed in range(600)])
    assert (draws[:, :, 0] == [11, 17, 20]).all()
    assert all(len(set(row)) == 4 for row in draws[:, 0, 1:])
    assert set(draws[:, 2, 1:].flat) == {21, 22}
    articles, counts = np.unique(draws[:, 0, 1:], return_counts=True)
    assert articles.tolist() == [10, 12, 13, 14, 15, 16]
    assert counts == pytest.approx(400, abs=45)
    assert clicks.draw(np.array([2, 0]), 5)[1].tolist() == draws[5, [2, 0]].tolist()


def test_synthetic_batches_cost_what_minds_do():
    clicks = Clicks(synthetic_mind().train)
    batches = [clicks.batch(samples, 0) for samples in np.random.default_rng(0).choice(len(clicks), (30, 32))]

    def mean(measure):
        return np.mean([measure(batch) for batch in batches])

    assert mean(lambda batch: len(batch.history.rows) / 32 + 5) / 55 == pytest.approx(0.53, abs=0.04)
    assert mean(lambda batch: len(batch.articles.views.offsets) - 1) / 32 / 55 == pytest.approx(0.44, abs=0.04)
    assert mean(lambda b: len(b.articles.title.rows) + len(b.articles.body.rows)) == pytest.approx(36_000, rel=0.1)
    assert mean(lambda batch: len(batch.articles.words)) == pytest.approx(9_100, rel=0.1)
