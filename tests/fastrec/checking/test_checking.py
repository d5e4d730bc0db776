import pytest
import torch

from fastrec.checking.accuracy import Call, errors
from fastrec.nn import TextCNN
from fastrec_kernels.operation import kernels
from tests.support.cli import fastrec


def test_check_passes_and_names_what_it_ran():
    result = fastrec("check", "--device", "cpu")
    assert result.code == 0
    assert all(word in result.out for word in ("torch 2.", "device: cpu", "numba", "PartitionedAttention"))


def test_check_fails_on_a_slightly_wrong_gradient(monkeypatch):
    module = kernels("additive", "numba")
    right = module.additive_pool_backward

    def wrong(*args):
        d_weight, d_bias, d_query = right(*args)
        return d_weight, d_bias, d_query * 1.001

    monkeypatch.setattr(module, "additive_pool_backward", wrong)
    result = fastrec("check", "--device", "cpu")
    assert result.code == 1
    assert "MISMATCH in gradient of query" in result.out


@pytest.mark.parametrize(("distance", "passes"), [(1e-7, True), (1e-5, False)])
def test_only_rounding_may_move_an_input_across_a_kink(monkeypatch, distance, passes):
    layer, x = TextCNN(1, 1, 1), torch.tensor([[[0.25], [1.0], [2.0]]])
    layer.convs[0].weight.data.fill_(1)
    layer.convs[0].bias.data.fill_(distance - 0.25)
    module = kernels("conv", "numba")
    right = module.conv

    def flipping(*args):
        right(*args)
        args[-1].values[0] = 0

    monkeypatch.setattr(module, "conv", flipping)
    error = errors(Call(layer, {"x": x}), "numba", "cpu", torch.float32)["gradient of x"]
    assert error.found > 0.1 and error.passes == passes


FINE = {"arch": "sm_89", "sizes": "default", "dtype": "bfloat16", "kernel": "k", "file": "k.cubin"}
FINE |= {"spilled_bytes": 0, "shared_bytes": 99 * 1024, "multiplies": True, "matrix_instruction": "mma.sync"}


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"spilled_bytes": 8, "dtype": "float32"}, None),
        ({"spilled_bytes": 8}, "spills 8 bytes"),
        ({"shared_bytes": 99 * 1024 + 1, "sizes": "largest"}, "shared memory"),
        ({"matrix_instruction": ""}, "without tensor cores"),
        ({"kernel": "other"}, "k was never launched"),
    ],
)
def test_the_verdict_on_compiled_kernels(change, fault):
    pytest.importorskip("triton")
    from fastrec.checking.ahead_of_time import faults

    found = faults([FINE | change], {"k"})
    assert found == [] if fault is None else fault in found[0]
