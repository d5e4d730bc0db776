"""The backward pass of additive attention pooling on the CPU: one pass over the rows, a block at a time."""

import math

import numpy as np
import torch
from torch import Tensor

from fastrec_kernels.additive.cpu_forward import has_few_rows
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, jit, parallel, share, task_count
from fastrec_kernels.cpu.matmul import accumulate, gather_rows, matmul, product_nanoseconds, row_step
from fastrec_kernels.cpu.pages import on_huge_pages
from fastrec_kernels.cpu.panels import pack, product, sum_transposed
from fastrec_kernels.cpu.tile import BLOCK
from fastrec_kernels.cpu.vector import buffer, load, load_whole, splat, store, store_whole, total
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.cpu import NO_FLOATS, NO_INDEX, NO_ROWS, array_or, floats, sequence_at
from fastrec_kernels.rows.reference import gather


@helper
def _block_end(offsets: np.ndarray, start: int, last: int) -> int:
    """A block ends with a sequence, unless that would leave it half empty."""
    if last - start <= BLOCK:
        return last
    boundary = offsets[sequence_at(offsets, start + BLOCK)]
    return boundary if boundary - start >= BLOCK // 2 else start + BLOCK


@helper
def _through_tanh(
    d_scores: np.ndarray,
    hidden: np.ndarray,
    query: np.ndarray,
    d_z: np.ndarray,
    d_bias: np.ndarray,
    d_query: np.ndarray,
) -> None:
    for j in range(0, len(query), LANES):
        bias_sum, query_sum, q = splat(0), splat(0), load(query, j)
        for i in range(len(d_z)):
            h = load_whole(hidden, (i, j))
            d = d_scores[i] * q * (1 - h * h)
            store_whole(d_z, (i, j), d)
            bias_sum += d
            query_sum += d_scores[i] * h
        store(d_bias, j, load(d_bias, j) + bias_sum)
        store(d_query, j, load(d_query, j) + query_sum)


@jit
def _backward(
    task: int,
    tasks: int,
    values: np.ndarray,
    index: np.ndarray,
    offsets: np.ndarray,
    query: np.ndarray,
    pooled: np.ndarray,
    lse: np.ndarray,
    scores: np.ndarray,
    hidden: np.ndarray,
    d_pooled: np.ndarray,
    d_lse: np.ndarray,
    d_scores: np.ndarray,
    d_vectors: np.ndarray,
    weight: np.ndarray,
    d_values: np.ndarray,
    d_index: np.ndarray,
    d_weights: np.ndarray,
    d_hidden: np.ndarray,
) -> None:
    """Each task sums its own `d_weights` [D, H] and `d_vectors`, the gradients of the bias and of the query.

    Given `d_hidden`, it stops there and leaves both matrix products to the caller.
    """
    dim, width = values.shape[1], len(query)
    first, last = share(len(scores), task, tasks)
    start, b, per_row = first, sequence_at(offsets, first), buffer(2, BLOCK)
    attention, d_score = per_row[0], per_row[1]
    gathered, d_gathered, d_passing = buffer(BLOCK, dim), buffer(BLOCK, dim), buffer(BLOCK, row_step(width))
    if first == last and len(d_weights):
        accumulate(gathered[:0].T, d_passing[:0], d_weights[task], False)
    while start < last:
        stop = _block_end(offsets, start, last)
        x = gather_rows(values, index, start, stop, gathered)
        d_x = d_values[start:stop] if len(d_values) and not len(d_index) else d_gathered[: len(x)]
        d_z = d_hidden[start:stop] if len(d_hidden) else d_passing[: len(x)]
        low = start
        while low < stop:
            while offsets[b + 1] <= low:
                b += 1
            high, mean = min(offsets[b + 1], stop), np.float32(0)
            for i in range(low - start, high - start):
                attention[i] = math.exp(scores[start + i] - lse[b]) if scores[start + i] != -np.inf else 0
                pull = splat(0)
                for j in range(0, dim, LANES):
                    pull += (load(x, (i, j)) - load(pooled, (b, j))) * load(d_pooled, (b, j))
                    store(d_x, (i, j), attention[i] * load(d_pooled, (b, j)))
                d_score[i] = total(pull)
                mean += attention[i] * d_score[i]
            # Over a whole sequence the mean is zero but for the rounding of `pooled`, so taking it out gains digits.
            shift = -mean if high - low == offsets[b + 1] - offsets[b] else np.float32(0)
            shift += d_lse[b] if len(d_lse) else np.float32(0)
            for i in range(low - start, high - start):
                d_score[i] = attention[i] * (d_score[i] + shift)
                if len(d_scores) and scores[start + i] != -np.inf:
                    d_score[i] += d_scores[start + i]
            low = high
        _through_tanh(d_score, hidden[start:stop], query, d_z, d_vectors[task, 0], d_vectors[task, 1])
        if not len(d_hidden):
            accumulate(x.T, d_z, d_weights[task], start > first)
        if len(weight):
            matmul(d_z[:, :width], weight, d_x, d_x)
        for i in range(len(x) if len(d_index) else 0):
            for j in range(0, dim, LANES):
                store(d_values, (d_index[start + i], j), load(d_x, (i, j)))
        start = stop


def additive_pool_backward(
    rows: Rows,
    weight: Tensor,
    query: Tensor,
    pooled: Tensor,
    lse: Tensor,
    scores: Tensor,
    hidden: Tensor,
    d_pooled: Tensor,
    d_lse: Tensor | None,
    d_scores: Tensor | None,
    d_rows: Rows | None,
) -> tuple[Tensor, Tensor, Tensor]:
    size, (width, dim) = rows.size, weight.shape
    tasks = task_count(2 * product_nanoseconds(size, dim, width))
    d_weight, d_vectors = floats(width, dim), np.zeros((tasks, 2, width), np.float32)
    given = (
        rows.values.numpy(),
        array_or(rows.index, NO_INDEX),
        *(tensor.numpy() for tensor in (rows.offsets, query, pooled, lse, scores, hidden, d_pooled)),
        array_or(d_lse, NO_FLOATS),
        array_or(d_scores, NO_FLOATS),
        d_vectors,
    )
    if has_few_rows(rows, weight):
        d_x, d_hidden = np.empty((size, dim), np.float32), np.empty(hidden.shape, np.float32)
        parallel(_backward, tasks, *given, NO_FLOATS, d_x, NO_INDEX, NO_ROWS.reshape(0, 0, 0), d_hidden)
        d_z = np.ascontiguousarray(d_hidden[:, :width])
        product(d_z.T, gather(rows).numpy(), d_weight.numpy())
        if d_rows is not None:
            product(d_z, weight.numpy(), d_x, d_x)
            d_rows.values.numpy()[slice(None) if d_rows.index is None else d_rows.index.numpy()] = d_x
    else:
        d_weights, for_values = floats(tasks, dim, width).numpy(), (NO_FLOATS, NO_ROWS, NO_INDEX)
        if d_rows is not None:
            for_values = pack(weight.numpy()), on_huge_pages(d_rows.values).numpy(), array_or(d_rows.index, NO_INDEX)
        parallel(_backward, tasks, *given, *for_values, d_weights, NO_ROWS)
        sum_transposed(d_weights, d_weight.numpy())
    d_bias, d_query = d_vectors.sum(0) if tasks > 1 else d_vectors[0]
    return d_weight, torch.from_numpy(d_bias), torch.from_numpy(d_query)
