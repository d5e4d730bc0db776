"""The routines that need no log. The others are tested through `EventLog`, which checks their input."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrec_kernels.behavior import deduplicate, frequent_groups, pad

quick = settings(derandomize=True, deadline=None, max_examples=60)


@quick
@given(st.data(), st.sampled_from([np.int32, np.int64]), st.booleans())
def test_deduplicate_keeps_first_appearances(data, dtype, narrow):
    lowest, highest = (-3, 9) if narrow else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    pool = data.draw(st.lists(st.integers(int(lowest), int(highest)), min_size=1, max_size=40))
    ids = data.draw(st.lists(st.sampled_from(pool), max_size=90))
    distinct, index = deduplicate(np.array(ids, dtype))
    assert distinct.tolist() == list(dict.fromkeys(ids))
    assert distinct[index].tolist() == ids


def test_deduplicate_keeps_the_shape_of_strided_ids():
    ids = np.random.default_rng(0).integers(0, 5_000_000, (30, 8))[:, ::2]
    distinct, index = deduplicate(ids)
    np.testing.assert_array_equal(distinct[index], ids)
    with pytest.raises(TypeError, match="float64"):
        deduplicate(ids / 2)


def test_frequent_groups_rank_by_count_then_code():
    category = np.array([4, 4, 4, 1, 1, 3, 3, 0])
    assert frequent_groups(category, 6, groups=2).tolist() == [2, 1, 2, 2, 0, 2]
    assert frequent_groups(category, 6, groups=9).tolist() == [3, 1, 9, 2, 0, 9]


def test_pad_keeps_the_newest_rows():
    values, offsets = np.arange(1, 6), np.array([0, 3, 3, 4, 5])
    assert pad(values, offsets).tolist() == [[1, 2, 3], [0, 0, 0], [4, 0, 0], [5, 0, 0]]
    assert pad(values, offsets, 2, "left").tolist() == [[2, 3], [0, 0], [0, 4], [0, 5]]
    assert pad(np.ones((5, 7)), offsets, 4).shape == (4, 4, 7)
    with pytest.raises(ValueError, match="4 values for 5"):
        pad(values[:4], offsets)
