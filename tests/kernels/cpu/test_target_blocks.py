"""What is particular to the CPU's target attention: blocks, tasks, kept layers and long sums."""

import os
import platform

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrec.nn import PartitionedAttention, Rows, TargetAttention
from fastrec.nn import functional as F
from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.pool import cpu as pool
from fastrec_kernels.target import cpu as target
from fastrec_kernels.target.mlp import Activation, Dense
from tests.support.processes import run_python
from tests.support.sites import FORMS, Site, quick, sequences

NUMBA = Site("numba", "cpu")
# Blocks of short runs, which are not folded; groups of folded runs; and a sequence of several blocks and tasks.
MIXED = [0, *[1, 2, 0, 3] * 12, *[40, 25] * 5, 500, 0, 0, 4, 0]


def history(form, lengths, dim, candidates):
    return {"query": torch.randn(len(lengths), candidates, dim)} | sequences(form, lengths, dim, "keys")


def step(layer, query, keys, **arguments):
    inputs = [query.clone().requires_grad_(), keys.clone().requires_grad_()]
    out = layer(*inputs, **arguments)
    return out.detach(), *torch.autograd.grad(out.sum(), [*inputs, *layer.parameters()])


@pytest.mark.parametrize("activation", ["prelu", "dice"])
@pytest.mark.parametrize("form", ["packed", "gathered"])
def test_short_and_long_runs_in_three_tasks(three_threads, form, activation):
    NUMBA.check(TargetAttention(17, (20, 9), activation), **history(form, MIXED, 17, 2))


@quick
@given(
    form=st.sampled_from(FORMS),
    lengths=st.lists(st.sampled_from([0, 1, 6, 15, 119, 241, 481]), min_size=1, max_size=5),
    candidates=st.integers(1, 3),
    dim=st.sampled_from([3, 16, 40, 100]),
    hidden=st.lists(st.sampled_from([5, 16, 36, 90]), min_size=1, max_size=3),
)
def test_any_sizes_in_three_tasks(three_threads, form, lengths, candidates, dim, hidden):
    torch.manual_seed(0)
    NUMBA.check(TargetAttention(dim, hidden, "silu"), **history(form, lengths, dim, candidates))


def test_more_tasks_than_threads(monkeypatch):
    monkeypatch.setattr(target, "PAIRS_PER_TASK", 64)
    monkeypatch.setattr(target, "MIN_TASK_ROWS", 64)
    NUMBA.check(TargetAttention(17, (20, 9), "dice"), **history("packed", MIXED, 17, 2))


@pytest.mark.parametrize("hidden", [(20,), (20, 9)], ids=len)
@pytest.mark.parametrize("floats", [0, 15_000, 40_000])
def test_a_layer_is_kept_for_some_rows_only(monkeypatch, floats, hidden):
    monkeypatch.setattr("fastrec_kernels.target.op.KEPT_FLOATS", {"numba": floats})
    NUMBA.check(TargetAttention(17, hidden), **history("packed", [300, 7, 900], 17, 2))


def test_an_index_that_only_begins_and_ends_like_a_range():
    index = torch.cat([torch.tensor([0]), 1 + torch.randperm(58), torch.tensor([59])])
    keys = Rows(torch.randn(60, 17), index, torch.tensor([0, 60]))
    NUMBA.check(TargetAttention(17, (20, 9)), query=torch.randn(1, 17), keys=keys, need_weights=True)


def test_a_cut_sequence_with_partitions_that_some_pieces_lack(monkeypatch):
    monkeypatch.setattr(pool, "MAX_PIECE", 64)
    partition = torch.stack([torch.arange(503) // 200, 4 + torch.randint(3, (503,))], 1)
    for softmax in True, False:
        layer = PartitionedAttention(17, 8, (20, 9), softmax=softmax)
        NUMBA.check(layer, **history("packed", [3, 0, 500, 0], 17, 2), partition=partition)


@pytest.mark.parametrize("activation", ["prelu", "dice"])
def test_results_repeat_exactly(three_threads, activation):
    layer, arguments = TargetAttention(17, (20, 9), activation), history("packed", MIXED, 17, 2)
    first = step(layer, **arguments)
    for _ in range(3):
        assert all(map(torch.equal, first, step(layer, **arguments)))


@pytest.mark.parametrize("activation", ["prelu", "sigmoid", "silu"])
@pytest.mark.parametrize("length", [2, 30])
def test_nan_stays_in_its_own_sequence(activation, length):
    layer, arguments = TargetAttention(17, (20, 9), activation), history("full", [length] * 300, 17, 1)
    clean = step(layer, **arguments)
    arguments["keys"][5, 1] = torch.nan
    others = torch.arange(300) != 5
    for expected, found in zip(clean[:3], step(layer, **arguments), strict=False):
        assert found[5].isnan().any()
        assert torch.equal(found[others], expected[others])


def test_relayed_keys_leave_other_gradients_alone():
    layer, query = TargetAttention(17, (20, 9), "dice"), torch.randn(3, 17)
    keys, direct = torch.randn(3, 20, 17, requires_grad=True), torch.randn(3, 20, 17)
    out, d_out, untouched = layer(query, keys), torch.ones(3, 17), direct.clone()
    (alone,) = torch.autograd.grad(out, keys, d_out, retain_graph=True)
    (both,) = torch.autograd.grad([out, keys.view_as(keys)], keys, [d_out, direct])
    assert torch.equal(direct, untouched)
    torch.testing.assert_close(both, alone + direct)


def test_sigmoid_from_end_to_end_of_its_range():
    z = torch.cat([torch.linspace(-80, 80, 4001), torch.tensor([-torch.inf, -1e30, 1e30, torch.inf, torch.nan])])
    found, _ = target.act_linear(z[:, None], Dense(Activation("sigmoid"), torch.ones(1, 1), torch.zeros(1)), False)
    # Rounding z / ln 2 is like an error of one unit in the last place of z.
    allowed = 4e-7 + 1.2e-7 * (-z[:4001]).clamp(min=0)
    assert ((found[:4001, 0] / z[:4001].double().sigmoid() - 1).abs() < allowed).all()
    assert found[4001:4005, 0].tolist() == [0, 0, 1, 1]
    assert found[4005].isnan()


def test_statistics_of_millions_of_rows_far_from_zero():
    layer = Dense(Activation("leaky"), torch.eye(2), torch.tensor([1000.0, 0.0]))
    out, (mean, variance) = target.act_linear(torch.rand(3_000_000, 2), layer, True)
    np.testing.assert_allclose(mean, out.double().mean(0), rtol=2e-7)
    np.testing.assert_allclose(variance, out.double().var(0, correction=0), rtol=1e-6)


def test_gradients_summed_over_millions_of_rows():
    z, d_out = torch.rand(3_000_000, 2), torch.rand(3_000_000, 2)
    layer = Dense(Activation("leaky"), torch.eye(2), torch.zeros(2))
    _, found = target.act_linear_backward(z, layer, d_out, None)
    np.testing.assert_allclose(found.weight, d_out.double().T @ z.double(), rtol=1e-6)
    np.testing.assert_allclose(found.bias, d_out.double().sum(0), rtol=1e-6)


@pytest.mark.parametrize("softmax", [True, False])
def test_pooling_millions_of_rows(softmax):
    x, scores = torch.rand(1, 3_000_000, 2), 500 + torch.rand(1, 3_000_000)
    weights = scores.double().softmax(1) if softmax else scores.double()
    np.testing.assert_allclose(F.weighted_pooling(x, scores, softmax=softmax), weights @ x[0].double(), rtol=1e-6)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64") or LANES <= 8, reason="needs wider vectors than AVX2")
def test_avx2():
    script = """
        import test_target_blocks as tests
        for activation in "prelu", "dice":
            layer = tests.TargetAttention(17, (44, 9), activation)
            tests.NUMBA.check(layer, **tests.history("packed", tests.MIXED, 17, 2))
        print(tests.LANES)
    """
    done = run_python(script, os.path.dirname(__file__), NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma")
    assert int(done.stdout) == 8
