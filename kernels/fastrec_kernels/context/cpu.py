"""The context score in Numba: one dot product a key, and no work for a distinct key as such."""

import numpy as np
import torch
from torch import Tensor

from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, jit, parallel, share, task_count
from fastrec_kernels.cpu.vector import Vector, load, splat, store, total
from fastrec_kernels.rows.cpu import fetch_row

AHEAD = 12  # keys between asking for a row and reading it


def context_score(
    values: Tensor, index: Tensor, buckets: Tensor, category: Tensor, by_bucket: Tensor, by_category: Tensor
) -> Tensor:
    scores = values.new_empty(len(index))
    arrays = (tensor.numpy() for tensor in (values, index, buckets, category, by_bucket, by_category, scores))
    parallel(_forward, task_count(len(index) * (3 + values.shape[1] / 8)), *arrays)
    return scores


def context_score_backward(
    values: Tensor,
    index: Tensor,
    buckets: Tensor,
    category: Tensor,
    by_bucket: Tensor,
    by_category: Tensor,
    d_scores: Tensor,
) -> tuple[Tensor, ...]:
    """The gradients of `values`, `by_bucket` and `by_category`."""
    gradients = tuple(map(torch.zeros_like, (values, by_bucket, by_category)))
    tensors = values, index, buckets, category, by_bucket, by_category, d_scores, *gradients
    parallel(_backward, min(task_count(len(index) * 20), 2), *(tensor.numpy() for tensor in tensors))
    return gradients


@helper
def _context(
    buckets: np.ndarray, by_bucket: np.ndarray, by_category: np.ndarray, key: int, kind: int, j: int
) -> Vector:
    """The sum of a key's table rows, from column j."""
    summed = load(by_category, (kind, j)) if len(by_category) else splat(0)
    for term in range(len(buckets)):
        summed += load(by_bucket, (np.int64(buckets[term, key]), j))
    return summed


@jit
def _forward(
    task: int,
    tasks: int,
    values: np.ndarray,
    index: np.ndarray,
    buckets: np.ndarray,
    category: np.ndarray,
    by_bucket: np.ndarray,
    by_category: np.ndarray,
    scores: np.ndarray,
) -> None:
    start, stop = share(len(index), task, tasks)
    dim = values.shape[1]
    for key in range(start, stop):
        fetch_row(values, index, key + AHEAD)
        row, products = index[key], splat(0)
        kind = category[row]
        for j in range(0, dim, LANES):
            products += load(values, (row, j)) * _context(buckets, by_bucket, by_category, key, kind, j)
        constant = by_category[kind, dim] if len(by_category) else np.float32(0)
        for term in range(len(buckets)):
            constant += by_bucket[buckets[term, key], dim]
        scores[key] = total(products) + constant


@helper
def _add_key(d_table: np.ndarray, target: int, values: np.ndarray, row: int, d_score: float) -> None:
    """d_table[target] += d_score * [values[row], 1]"""
    dim = values.shape[1]
    for j in range(0, dim, LANES):
        store(d_table, (target, j), load(d_table, (target, j)) + load(values, (row, j)) * d_score)
    d_table[target, dim] += d_score


@jit
def _backward(
    task: int,
    tasks: int,
    values: np.ndarray,
    index: np.ndarray,
    buckets: np.ndarray,
    category: np.ndarray,
    by_bucket: np.ndarray,
    by_category: np.ndarray,
    d_scores: np.ndarray,
    d_values: np.ndarray,
    d_by_bucket: np.ndarray,
    d_by_category: np.ndarray,
) -> None:
    """Keys share their rows, so the work is divided by output: one task has the values, the other the tables."""
    if task == 0:
        for key in range(len(index)):
            fetch_row(d_values, index, key + AHEAD)
            row = index[key]
            for j in range(0, values.shape[1], LANES):
                context = _context(buckets, by_bucket, by_category, key, category[row], j)
                store(d_values, (row, j), load(d_values, (row, j)) + context * d_scores[key])
    if task == tasks - 1:
        for key in range(len(index)):
            fetch_row(values, index, key + AHEAD)
            row = index[key]
            for term in range(len(buckets)):
                _add_key(d_by_bucket, np.int64(buckets[term, key]), values, row, d_scores[key])
            if len(by_category):
                _add_key(d_by_category, category[row], values, row, d_scores[key])
