import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastrec
from fastrec.nn import AttentionPooling
from tests.support.sites import DTYPES, FORMS, INTERPRETED, any_lengths, quick, sequences

LENGTHS = [0, 1, 150, 3, 0, 0, 70, *[2] * 20, 0]


@pytest.mark.parametrize("form", FORMS)
def test_every_form(site, form):
    site.check(
        AttentionPooling(17, 9), **sequences(form, LENGTHS[:7] if form == "full" else LENGTHS, 17), need_weights=True
    )


@pytest.mark.parametrize(("dim", "hidden"), [(400, 200), (300, 17), (1, 1), (5, 300)])
def test_sizes(site, dim, hidden):
    site.check(AttentionPooling(dim, hidden), **sequences("masked", [40, 0, 31], dim))


@pytest.mark.parametrize("dtype", DTYPES)
def test_half_precision(kernel_site, dtype):
    kernel_site.check(AttentionPooling(400, 200), dtype, **sequences("masked", LENGTHS, 400))


@quick
@given(form=st.sampled_from(FORMS), lengths=any_lengths, dim=st.sampled_from([3, 17]))
def test_any_lengths(site, form, lengths, dim):
    torch.manual_seed(0)
    site.check(AttentionPooling(dim, 9), **sequences(form, lengths, dim))


@pytest.mark.parametrize("lengths", [[], [0, 0]])
@pytest.mark.parametrize("form", FORMS)
def test_nothing_to_pool(site, form, lengths):
    site.check(AttentionPooling(17, 9), **sequences(form, lengths, 17), need_weights=True)


def test_one_very_long_sequence(kernel_site):
    kernel_site.check(AttentionPooling(17, 9), **sequences("packed", [2, 1500 if INTERPRETED else 100_000, 1], 17))


def test_scores_far_apart(site):
    layer = AttentionPooling(17, 9)
    layer.query.data *= 800  # exp overflows on such scores
    site.check(layer, **sequences("packed", [150, 3, 70], 17))


def test_tiny_weights(site):
    layer = AttentionPooling(17, 9)
    layer.proj = torch.nn.Linear(17, 9, bias=False)  # a bias would drown the products
    layer.proj.weight.data *= 1e-4
    site.check(layer, **sequences("packed", [150, 3, 70], 17))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_row_stays_in_its_sequence(site, poison):
    layer, x = AttentionPooling(17, 9).to(site.device), torch.randn(4, 5, 17, device=site.device)
    with fastrec.backend(site.backend), torch.no_grad():
        clean = layer(x)
        x[1, 2, 3] = poison
        found = layer(x)
    assert not found[1].isfinite().all()
    assert torch.equal(found[[0, 2, 3]], clean[[0, 2, 3]])
