import weakref

import numpy as np
import pytest
import torch

from fastrec.training import Runtime


@pytest.mark.parametrize("width", [(), (3,)])
@pytest.mark.parametrize("lengths", [[0], [0, 2, 0], [1, 1, 1, 1, 1], [2, 50, 1, 300]])
def test_results_of_any_length_are_joined_in_order(lengths, width):
    parts = [torch.randn(length, *width).bfloat16() for length in lengths]
    found = Runtime().infer(lambda numbers: parts[numbers[0]], lambda numbers: numbers, len(parts), 1, "")
    np.testing.assert_array_equal(found, torch.cat(parts).float().numpy(), strict=True)


def test_results_do_not_pile_up_as_small_tensors():
    alive = weakref.WeakSet()

    def count_alive(_):
        alive.add(result := torch.tensor([float(len(alive))]))
        return result

    assert Runtime().infer(count_alive, lambda numbers: numbers, 20, 1, "").max() <= 1
