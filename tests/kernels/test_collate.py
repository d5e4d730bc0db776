import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrec_kernels import collate
from fastrec_kernels.collate import bins, distinct, matches

histories = st.lists(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 2)), max_size=12), max_size=6)


@pytest.mark.parametrize("tasks", [1, 3])
@settings(derandomize=True, deadline=None, max_examples=40)
@given(histories=histories, candidates=st.integers(0, 3), items=st.sampled_from([10, 5000]))
def test_routines_agree_with_numpy(tasks, histories, candidates, items):
    rng = np.random.default_rng(len(histories))
    lengths = np.array([len(history) for history in histories], np.int64)
    offsets, sample = np.r_[0, lengths.cumsum()], np.arange(len(lengths)).repeat(lengths)
    item, category = np.array([key for keys in histories for key in keys], np.int32).reshape(-1, 2).T.copy()
    usual, wanted = np.zeros(items, np.int32), rng.integers(-1, 10, (len(lengths), candidates), np.int32)
    usual.flags.writeable = False
    times, edges = rng.integers(-50, 50, len(lengths)), np.array([1, 3, 8])
    age = rng.integers(1, 12, len(item))
    age = age[np.lexsort((-age, sample))]
    out = np.full((2, len(item)), 99, np.uint8)

    with pytest.MonkeyPatch.context() as patch:
        for module in bins, distinct, matches:
            patch.setattr(module, "task_count", lambda nanoseconds: tasks)
        pair_item, pair_category, index = collate.distinct_keys(item, category, usual)
        found = collate.find_matches(offsets, item, wanted)
        collate.age_bins(offsets, times[sample] - age, times, edges, out[0])
        collate.table_bins(item, np.array([7, 5, 6], np.uint8), out[1])

    assert pair_item[index].tolist() == item.tolist()
    assert pair_category[index].tolist() == category.tolist()
    if items == 10:
        assert len(set(index[category == 0])) == len(set(item[category == 0]))
    assert sorted(found) == np.flatnonzero(item[:, None] == wanted[sample]).tolist()
    assert out.tolist() == [np.searchsorted(edges, age).tolist(), np.take([7, 5, 6], item, mode="clip").tolist()]
