"""The distinct (item, category) pairs among a batch's keys."""

import numpy as np

from fastrec_kernels.cpu.jit import jit, parallel, share, task_count

SPARSEST = 64  # with more items than this for each key, a pass over all the items costs more than it saves


def distinct_keys(
    item: np.ndarray, category: np.ndarray, usual_category: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `items` [M], `categories` [M] and `index` [N], where key n is pair `index[n]`.

    Keys that carry their item's usual category share a pair, and those pairs come first, in the order of the items,
    which walks an embedding table forwards. Any other key is a pair of its own.
    """
    if len(item) * SPARSEST < len(usual_category):
        return item, category, np.arange(len(item), dtype=np.int32)
    tasks = task_count(len(item) * 1.5)
    present, unusual = np.zeros(len(usual_category), np.bool_), np.zeros(tasks + 1, np.int64)
    parallel(_survey, tasks, item, category, usual_category, present, unusual)
    shared = np.flatnonzero(present)
    place = np.empty(len(usual_category), np.int32)
    place[shared] = np.arange(len(shared), dtype=np.int32)
    starts = unusual.cumsum() + len(shared)
    items, categories = np.empty((2, starts[-1]), np.int32)
    items[: len(shared)], categories[: len(shared)] = shared, usual_category[shared]
    index = np.empty(len(item), np.int32)
    parallel(_assign, tasks, item, category, usual_category, place, starts, items, categories, index)
    return items, categories, index


@jit
def _survey(
    task: int,
    tasks: int,
    item: np.ndarray,
    category: np.ndarray,
    usual_category: np.ndarray,
    present: np.ndarray,
    unusual: np.ndarray,
) -> None:
    start, stop = share(len(item), task, tasks)
    count = 0
    for key in range(np.uint64(start), np.uint64(stop)):
        code = np.uint32(item[key])
        count += category[key] != usual_category[code]
        if not present[code]:  # threads may race to set it, but writing less keeps the cache line shared
            present[code] = True
    unusual[task + 1] = count


@jit
def _assign(
    task: int,
    tasks: int,
    item: np.ndarray,
    category: np.ndarray,
    usual_category: np.ndarray,
    place: np.ndarray,
    starts: np.ndarray,
    items: np.ndarray,
    categories: np.ndarray,
    index: np.ndarray,
) -> None:
    start, stop = share(len(item), task, tasks)
    own, end = starts[task], starts[task + 1]
    for key in range(np.uint64(start), np.uint64(stop)):
        code = np.uint32(item[key])
        if own == end or category[key] == usual_category[code]:
            index[key] = place[code]
        else:
            index[key], items[own], categories[own] = own, item[key], category[key]
            own += 1
