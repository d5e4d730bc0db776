import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fastrec
from fastrec.nn import PartitionedAttention, TargetAttention
from fastrec.nn import functional as F
from fastrec.nn.dice import normalised_gate
from fastrec.nn.target import ACTIVATIONS
from tests.support import oracles
from tests.support.sites import DTYPES, FORMS, INTERPRETED, any_lengths, positions, quick, sequences

LENGTHS = [0, 1, 90, 3, 0, 40]


def history(form, lengths, dim, *candidates):
    return {"query": torch.randn(len(lengths), *candidates, dim)} | sequences(form, lengths, dim, "keys")


@pytest.mark.parametrize("activation", ["prelu", "dice"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form(site, form, activation):
    site.check(TargetAttention(17, (20, 9), activation), **history(form, LENGTHS, 17), need_weights=True)


@pytest.mark.parametrize("hidden", [(20,), (20, 9), (20, 9, 5)], ids=len)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(site, activation, hidden):
    layer = TargetAttention(17, hidden, activation, softmax=False).eval()
    site.check(layer, **history("packed", [40, 0, 3], 17))


def test_one_slope_for_all_units(site):
    layer = TargetAttention(17, (20, 9))
    layer.mlp[1] = nn.PReLU()
    site.check(layer, **history("packed", [40, 0, 3], 17))


@pytest.mark.parametrize(("dim", "hidden"), [(64, (80, 40)), (1, (1, 1)), (17, ()), (130, (300, 17))], ids=str)
def test_sizes(site, dim, hidden):
    site.check(TargetAttention(dim, hidden), **history("masked", [40, 0, 31], dim))


@pytest.mark.parametrize("activation", ["prelu", "dice"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_half_precision(kernel_site, dtype, activation):
    kernel_site.check(TargetAttention(64, (80, 40), activation), dtype, **history("masked", [0, 1, 90, 60, 50, 70], 64))


@pytest.mark.parametrize("activation", ["prelu", "dice"])
@pytest.mark.parametrize("per_candidate", [(), (5,)], ids=["per key", "per pair"])
def test_candidates_and_added_scores(site, per_candidate, activation):
    arguments = history("masked", [0, 35, 3], 17, 5)
    bias = torch.randn(*positions(arguments), *per_candidate)
    bias[~arguments["mask"]] = torch.nan
    site.check(TargetAttention(17, (20, 9), activation), **arguments, bias=bias)


@pytest.mark.parametrize("softmax", [True, False])
@pytest.mark.parametrize(("form", "axes", "candidates"), [("masked", (), ()), ("gathered", (8, 32), (2,))])
def test_partitions(site, form, axes, candidates, softmax):
    arguments = history(form, LENGTHS, 17, *candidates)
    if axes:
        shape = positions(arguments)
        partition = torch.stack([torch.randint(axes[0], shape), axes[0] + torch.randint(axes[1], shape)], -1)
    else:
        partition = torch.randint(4, positions(arguments)).masked_fill(~arguments["mask"], -7)
    site.check(PartitionedAttention(17, sum(axes) or 4, (20, 9), softmax=softmax), **arguments, partition=partition)


@quick
@given(form=st.sampled_from(FORMS), lengths=any_lengths, candidates=st.integers(1, 3))
def test_any_lengths(site, form, lengths, candidates):
    torch.manual_seed(0)
    site.check(TargetAttention(17, (20, 9)), **history(form, lengths, 17, candidates))


@pytest.mark.parametrize(("form", "lengths"), [("masked", []), ("full", [0, 0]), ("gathered", [0, 0])])
def test_nothing_to_attend_to(site, form, lengths):
    site.check(TargetAttention(17, (20, 9)), **history(form, lengths, 17))


def test_dice_learns_no_statistics_from_an_empty_batch(site):
    layer = TargetAttention(17, (20, 9), "dice").to(site.device)
    before = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    with fastrec.backend(site.backend):
        out = layer(torch.randn(2, 17, device=site.device), torch.randn(2, 0, 17, device=site.device))
        out.sum().backward()
    assert not out.any()
    assert all(not parameter.grad.any() for parameter in layer.parameters())
    assert all(torch.equal(buffer, before[name]) for name, buffer in layer.named_buffers())


@pytest.mark.parametrize("activation", ["silu", "dice"])
def test_one_very_long_history(kernel_site, activation):
    lengths = [2, 600 if INTERPRETED else 100_000, 1]
    kernel_site.check(TargetAttention(17, (20, 9), activation), **history("packed", lengths, 17))


def test_a_score_of_minus_infinity_is_a_mask(site):
    def oracle(layer, bias, **arguments):
        return oracles.target_attention(layer, **arguments, mask=bias.isfinite(), bias=bias)

    bias = torch.randn(3, 70).masked_fill(torch.rand(3, 70) < torch.tensor([[1.0], [0.9], [0.0]]), -torch.inf)
    site.check(TargetAttention(17, (20, 9)), oracle=oracle, **history("full", [70] * 3, 17), bias=bias)


class RowGated(nn.Module):
    """Scores and pooling apart, through batch norm and the row gate."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(68, 20), nn.BatchNorm1d(20), nn.Linear(20, 1)
        self.alpha = nn.Parameter(torch.zeros(1))

    def forward(self, query, keys):
        layer = F.Layer(normalised_gate("row_gate", self.alpha, self.norm), self.last.weight, self.last.bias)
        scores = F.target_scores(query, keys, F.Mlp(self.first.weight, self.first.bias, (layer,)))
        return F.weighted_pooling(keys, scores, softmax=False)

    def oracle(self, query, keys):
        q = query[:, None].expand_as(keys)
        z = self.norm(self.first(torch.cat([q, keys, q - keys, q * keys], -1)).flatten(0, 1))
        centred = z - z.mean(1, keepdim=True)
        gate = (centred / (centred**2 + 1e-3).sum(1, keepdim=True).sqrt()).sigmoid()
        return (self.last(gate * z + (1 - gate) * self.alpha * z).view(*keys.shape[:2], 1) * keys).sum(1)


def test_row_gate(site):
    site.check(RowGated(), oracle=RowGated.oracle, **history("full", [30] * 3, 17))
