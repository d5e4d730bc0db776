"""Adam on the touched rows of a table, in place and in one pass, on the CPU."""

import numpy as np

from fastrec_kernels.cpu.jit import jit, parallel, share, task_count

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


def update_rows(
    table: np.ndarray, moments: np.ndarray, ids: np.ndarray, gradients: np.ndarray, step: float, learning_rate: float
) -> None:
    """`gradients[i]` belongs to row `ids[i]` of `table` [V, D]; ids may repeat. `moments` is [2, V, D]."""
    if len(ids) == 0:
        return
    # Sorting id and position together keeps the order of the sums fixed, and is quicker than a stable argsort.
    shift = len(ids).bit_length()
    keys = np.sort(ids << shift | np.arange(len(ids)))
    if keys[0] < 0 or keys[-1] >> shift >= len(table):
        raise IndexError(f"a sparse gradient names a row outside its table of {len(table)}")
    step_size, correction = np.float32(learning_rate / (1 - BETA1**step)), np.float32((1 - BETA2**step) ** -0.5)
    tasks = task_count(nanoseconds=gradients.size + 30 * len(ids))
    parallel(_update, tasks, table, *moments, keys >> shift, keys % (1 << shift), gradients, step_size, correction)


@jit
def _update(
    task: int,
    tasks: int,
    table: np.ndarray,
    first_moments: np.ndarray,
    second_moments: np.ndarray,
    sorted_ids: np.ndarray,
    sources: np.ndarray,
    gradients: np.ndarray,
    step_size: np.float32,
    correction: np.float32,
) -> None:
    width = table.shape[1]
    total = np.empty(width, np.float32)
    start, stop = share(len(sorted_ids), task, tasks)
    for position in range(start, stop):
        row = sorted_ids[position]
        if position and sorted_ids[position - 1] == row:  # whoever has a row's first mention does all of it
            continue
        for column in range(width):
            total[column] = 0
        mention = position
        while mention < len(sorted_ids) and sorted_ids[mention] == row:
            gradient = gradients[sources[mention]]
            for column in range(width):
                total[column] += gradient[column]
            mention += 1
        values, first, second = table[row], first_moments[row], second_moments[row]
        for column in range(width):
            mean = np.float32(BETA1) * first[column] + np.float32(1 - BETA1) * total[column]
            square = np.float32(BETA2) * second[column] + np.float32(1 - BETA2) * total[column] * total[column]
            first[column], second[column] = mean, square
            values[column] -= step_size * mean / (np.sqrt(square) * correction + np.float32(EPSILON))
