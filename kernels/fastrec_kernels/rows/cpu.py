"""Rows on the CPU: packing a mask, and finding and summing the rows that share a source."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrec_kernels.cpu.calls import borrowing
from fastrec_kernels.cpu.host import LANES, LINE
from fastrec_kernels.cpu.jit import helper, jit, parallel, share, share_segments, task_count
from fastrec_kernels.cpu.pages import on_huge_pages
from fastrec_kernels.cpu.vector import load, prefetch, store
from fastrec_kernels.rows.form import Rows

NO_INDEX, NO_MASK, NO_FLOATS = np.empty(0, np.int64), np.empty(0, np.bool_), np.empty(0, np.float32)
NO_ROWS = np.empty((0, 0), np.float32)
_CPU = torch.device("cpu")
MIN_GAP_FLOATS = 2**16  # fewer are zeroed sooner as a whole
GOLDEN_RATIO = 0x61C8864680B583EB  # 2**64 / phi**2: multiplying by it spreads any run of ids over the upper bits


def array_or(tensor: Tensor | None, absent: np.ndarray) -> np.ndarray:
    """Kernels take an empty array for None, which would otherwise be compiled as another type."""
    return absent if tensor is None else tensor.numpy()


def floats(*shape: int) -> Tensor:
    """Uninitialised, whatever torch's default dtype and device are."""
    return on_huge_pages(torch.empty(shape, dtype=torch.float32, device=_CPU))


@helper
def source_of(index: np.ndarray, row: int) -> int:
    return index[row] if len(index) else row


@helper
def sequence_at(offsets: np.ndarray, row: int) -> int:
    low, high = 0, len(offsets) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if offsets[middle] <= row else (low, middle)
    return low


@borrowing
def fetch_row(values: np.ndarray, index: np.ndarray, row: int) -> None:
    """Start to bring a row into the cache. It may lie past the end."""
    if len(index) == 0 or row < len(index):
        source = source_of(index, row)
        for j in range(0, values.shape[1], LINE):
            prefetch(values, (source, j))


@jit
def _pack(mask: np.ndarray, index: np.ndarray, offsets: np.ndarray) -> None:
    batch, length = mask.shape
    size = offsets[0] = 0
    for b in range(batch):
        if len(index) == mask.size:  # a full mask needs no reading
            for position in range(np.uint64(size), np.uint64(size + length)):
                index[position] = position
            size += length
        else:
            for position in range(length):
                if size < len(index):  # written whether valid or not, since a branch on the mask would be mispredicted
                    index[np.uint64(size)] = b * length + position
                    size += mask[b, position] != 0
        offsets[b + 1] = size


def pack(mask: Tensor) -> tuple[Tensor, Tensor]:
    valid = mask.numpy()
    index, offsets = np.empty(np.count_nonzero(valid), np.int64), np.empty(len(valid) + 1, np.int64)
    _pack(valid.view(np.uint8), index, offsets)
    return torch.from_numpy(index), torch.from_numpy(offsets)


@jit
def _zero_gaps(task: int, tasks: int, flat: np.ndarray, width: int, index: np.ndarray) -> None:
    position, last = share(len(flat) // width, task, tasks)
    row = sequence_at(index, position) if len(index) else 0
    while position < last:
        stop = min(index[row], last) if row < len(index) else last
        gap = flat[position * width : stop * width]
        for j in range(len(gap)):
            gap[j] = 0
        position, row = max(position, stop + 1), row + 1


def zero_under_mask(rows: Rows) -> None:
    if rows.values.numel() < MIN_GAP_FLOATS:
        rows.values.zero_()
        return
    values = rows.values.numpy()
    parallel(_zero_gaps, task_count(values.size / 8), values.reshape(-1), rows.dim, array_or(rows.index, NO_INDEX))


class Groups(NamedTuple):
    """Rows, grouped by their source. The groups are in order of first appearance."""

    sources: np.ndarray  # [U]
    offsets: np.ndarray  # [U + 1], into `members`
    members: np.ndarray  # [N] the rows, rising within each group
    of_row: np.ndarray  # [N] each row's group


@jit
def _group(
    index: np.ndarray,
    bits: int,
    slots: np.ndarray,
    sources: np.ndarray,
    offsets: np.ndarray,
    members: np.ndarray,
    of_row: np.ndarray,
) -> int:
    """`slots` is a hash table of group + 1, so that the time does not grow with the vocabulary."""
    count, last_slot = 0, (1 << bits) - 1
    for row in range(len(index)):
        slot = np.int64(np.uint64(index[row]) * np.uint64(GOLDEN_RATIO) >> np.uint64(64 - bits))
        while slots[slot] and sources[slots[slot] - 1] != index[row]:
            slot = (slot + 1) & last_slot
        if not slots[slot]:
            sources[count] = index[row]
            count += 1
            slots[slot] = count
        of_row[row] = slots[slot] - 1
        offsets[of_row[row]] += 1
    for g in range(count):
        offsets[g + 1] += offsets[g]
    for row in range(len(index) - 1, -1, -1):
        offsets[of_row[row]] -= 1
        members[offsets[of_row[row]]] = row
    return count


def group(index: np.ndarray, limit: int) -> Groups:
    """Group the rows by `index`, whose values are below `limit`."""
    most = min(len(index), limit)
    bits = most.bit_length() + 1
    sources, offsets = np.empty(most, np.int64), np.zeros(most + 1, np.int64)
    members, of_row = np.empty_like(index), np.empty_like(index)
    count = _group(index, bits, np.zeros(1 << bits, np.int32), sources, offsets, members, of_row)
    return Groups(sources[:count], offsets[: count + 1], members, of_row)


@jit
def _sum_groups(
    task: int, tasks: int, d: np.ndarray, sources: np.ndarray, offsets: np.ndarray, members: np.ndarray, out: np.ndarray
) -> None:
    first, last = share_segments(offsets, task, tasks)
    for g in range(first, last):
        source = sources[g]
        for member in range(offsets[g], offsets[g + 1]):
            row = members[member]
            for j in range(0, d.shape[1], LANES):
                store(out, (source, j), load(out, (source, j)) + load(d, (row, j)))


def scatter_sum(d: Tensor, index: Tensor, size: int) -> Tensor:
    out = floats(size, d.shape[1]).zero_()
    tasks = task_count(d.shape[0] * (4 + d.shape[1] / 4))
    parallel(_sum_groups, tasks, d.numpy(), *group(index.numpy(), size)[:3], out.numpy())
    return out
