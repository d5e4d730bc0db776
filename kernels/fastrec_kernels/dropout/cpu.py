"""Dropout in Numba."""

import numpy as np
from torch import Tensor

from fastrec_kernels.conv.cpu_dropout import Draw, draw_of, drop
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import jit, parallel, share, task_count
from fastrec_kernels.cpu.vector import load, store


def dropout(values: Tensor, seed: int, rate: float) -> Tensor:
    out = values.new_empty(values.shape)
    tasks = task_count(nanoseconds=values.numel() / 4)
    parallel(_drop_rows, tasks, values.numpy(), draw_of(seed, rate), out.numpy())
    return out


@jit
def _drop_rows(task: int, tasks: int, values: np.ndarray, draw: Draw, out: np.ndarray) -> None:
    start, stop = share(len(values), task, tasks)
    for row in range(start, stop):
        for column in range(0, values.shape[1], LANES):
            store(out, (row, column), drop(load(values, (row, column)), draw, row, column))
