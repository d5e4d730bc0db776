import pytest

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
