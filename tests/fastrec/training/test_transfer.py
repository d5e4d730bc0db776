from dataclasses import dataclass

import pytest
import torch

from fastrec.data.mind.batches import Sequences
from fastrec.training.transfer import map_tensors, through_one_buffer, to_device


@dataclass
class Holder:
    value: object


def awkward_batch():
    pairs = Sequences(torch.arange(3, dtype=torch.int32), torch.empty(0, 2))
    others = [torch.tensor([True, False, True]), torch.tensor(2.5), torch.arange(6.0).view(2, 3).T, None, 7]
    return {"pairs": pairs, "held": Holder(others), "strided": torch.arange(8).bfloat16()[1::8]}


def described(batch):
    return map_tensors(lambda tensor: (tensor.dtype, tensor.shape, tensor.tolist()), batch)


def test_a_batch_crosses_in_one_aligned_buffer():
    buffers = []
    moved = through_one_buffer(
        awkward_batch(), lambda buffer: buffers.append(buffer.clone()) or buffers[0], pin_memory=False
    )
    assert described(moved) == described(awkward_batch())
    tensors = []
    map_tensors(tensors.append, moved)
    assert (len(buffers), len(tensors)) == (1, 6)
    assert {tensor.untyped_storage().data_ptr() for tensor in tensors} == {buffers[0].data_ptr()}
    assert all(tensor.data_ptr() % 16 == 0 for tensor in tensors)


@pytest.mark.gpu
def test_a_batch_reaches_the_gpu():
    moved = to_device(awkward_batch(), "cuda")
    assert moved["pairs"].rows.is_cuda
    assert described(moved) == described(awkward_batch())
