"""Embedding look-ups that share one gradient.

Each call of an `nn.Embedding` fills a gradient as large as its table, and autograd then adds them up. A model that
encodes one article at a time does so a hundred times a step. Here all look-ups of a backward pass add to one buffer.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fastrec_kernels.operation import must_dispatch

Buffers = dict[int, Tensor]  # by backward pass: passes may nest, fail halfway, or run in several threads


class _Collector:
    """Joins a table's look-ups to the table. Their graph owns it, so it lives as long as they do."""

    def __init__(self, table: Tensor) -> None:
        self.table, self.form = table, _form(table)
        self.buffers: Buffers = {}
        self.link = _Release.apply(table, self.buffers)


_collectors: WeakValueDictionary[int, _Collector] = WeakValueDictionary()


class _Release(torch.autograd.Function):
    """Autograd runs this after every look-up that depends on it, when the buffer is complete."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, buffers: Buffers) -> Tensor:
        ctx.buffers, ctx.key = buffers, id(table)
        return table.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None]:
        _collectors.pop(ctx.key, None)  # the next step starts a graph of its own
        return ctx.buffers.pop(torch._C._current_graph_task_id(), None), None


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, collector: _Collector, ids: Tensor, padding: int | None) -> Tensor:
        ctx.collector, ctx.padding = collector, padding
        ctx.save_for_backward(ids)
        return collector.table.index_select(0, ids)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor | None, ...]:
        buffers, this_pass, (ids,) = ctx.collector.buffers, torch._C._current_graph_task_id(), ctx.saved_tensors
        if this_pass not in buffers:
            buffers[this_pass] = torch.zeros_like(ctx.collector.table)
        if ctx.padding is not None:
            d_rows = d_rows.masked_fill((ids == ctx.padding)[:, None], 0)
        buffers[this_pass].index_add_(0, ids, d_rows)
        return d_rows.new_zeros(()), None, None, None


def look_up(embedding: Any, ids: Tensor) -> Tensor:
    """`embedding(ids)` for ids [N] and an embedding with no option but `padding_idx`."""
    table = embedding.weight
    # Adding many repeats of a word in 16 bits would lose them.
    if must_dispatch() or not (torch.is_grad_enabled() and table.requires_grad) or table.element_size() < 4:
        return torch.nn.functional.embedding(ids, table, embedding.padding_idx)
    collector = _collectors.get(id(table))
    if collector is None or collector.form != _form(table):
        collector = _collectors[id(table)] = _Collector(table)
    return _LookUp.apply(collector.link, collector, ids, embedding.padding_idx)


def _form(table: Tensor) -> tuple[Any, ...]:
    return table.shape, table.dtype, table.device
