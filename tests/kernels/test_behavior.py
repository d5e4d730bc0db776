"""The routines that need no log. The others are tested through `EventLog`, which checks their input."""

import numpy as np
import pytest

from fastrec_kernels.behavior import frequent_groups, pad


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
    with pytest.raises(ValueError, match="length must not be negative"):
        pad(values, offsets, -1)
