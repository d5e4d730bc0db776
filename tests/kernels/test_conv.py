import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastrec
from fastrec.checking.accuracy import Call, results
from fastrec.nn import TextCNN, TextEncoder
from fastrec_kernels.conv.dropout import kept
from tests.support import oracles
from tests.support.sites import DTYPES, FORMS, INTERPRETED, any_lengths, quick, sequences

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
LENGTHS = [0, 1, 90, 3, 0, 2, 40]


def some_tokens(lengths, words):
    mask = sequences("masked", lengths, 1)["mask"]
    return torch.randint(1, words, mask.shape) * mask


@pytest.mark.parametrize("form", FORMS)
def test_every_form(site, form):
    site.check(TextCNN(17, 9), **sequences(form, LENGTHS, 17))


@pytest.mark.parametrize("form", ["masked", "gathered"])
@pytest.mark.parametrize("windows", [1, (2, 5), 12])
def test_windows(site, windows, form):
    site.check(TextCNN(17, 9, windows), **sequences(form, [0, 1, 20, 3], 17))


@pytest.mark.parametrize("form", ["masked", "packed"])
def test_max_over_time(site, form):
    site.check(TextCNN(17, 9, (3, 4), "max"), **sequences(form, LENGTHS, 17))


@pytest.mark.parametrize("form", ["masked", "gathered"])
@pytest.mark.parametrize(("dim", "filters"), [(300, 400), (1, 1)])
def test_sizes(site, dim, filters, form):
    site.check(TextCNN(dim, filters), **sequences(form, [20, 0, 31], dim))


@pytest.mark.parametrize("form", ["masked", "gathered"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_half_precision(kernel_site, dtype, form):
    kernel_site.check(TextCNN(300, 400), dtype, **sequences(form, LENGTHS, 300))


@quick
@given(form=st.sampled_from(FORMS), lengths=any_lengths, window=st.sampled_from([3, 4]))
def test_any_lengths(site, form, lengths, window):
    torch.manual_seed(0)
    site.check(TextCNN(17, 9, window), **sequences(form, lengths, 17))


@pytest.mark.parametrize("pool", [None, "max"])
@pytest.mark.parametrize(("form", "lengths"), [("masked", []), ("full", [0, 0]), ("gathered", [0, 0])])
def test_nothing_to_convolve(site, form, lengths, pool):
    site.check(TextCNN(17, 9, 3, pool), **sequences(form, lengths, 17))


def test_one_very_long_sequence(kernel_site):
    kernel_site.check(TextCNN(17, 9, 3, "max"), **sequences("packed", [2, 700 if INTERPRETED else 100_000, 1], 17))


@pytest.mark.parametrize("words", [6, 2000], ids=["repeated", "rare"])
@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
def test_encoder(site, words, packed):
    layer, tokens = TextEncoder(words, 17, 9, 3, 5, dropout=0), some_tokens([0, 1, 40, 3, 22], words)
    layer.embedding.weight.data[0] = torch.nan
    offsets = torch.arange(len(tokens) + 1) * tokens.shape[1] if packed else None
    site.check(layer, tokens=tokens.flatten() if packed else tokens, offsets=offsets, need_weights=True)


def test_dropout_is_the_documented_mask_in_both_passes(kernel_site, monkeypatch):
    seeds, tokens = torch.tensor([2**31 - 5, 77], device=kernel_site.device), some_tokens([30, 0, 50, 7], 20)
    monkeypatch.setattr(torch, "randint", lambda *args, **options: seeds)

    def oracle(layer, tokens):
        def drop(x, seed):
            factor = torch.zeros_like(x)
            factor[tokens != 0] = kept(seed, 0.3, 87, x.shape[-1]).to(x.dtype) / 0.7
            return x * factor

        features = oracles.text_cnn(layer.cnn, drop(layer.embedding(tokens), seeds[0]), tokens != 0)
        return oracles.attention_pooling(layer.pool, drop(features, seeds[1]), tokens != 0)

    kernel_site.check(TextEncoder(20, 17, 9, 3, 5, dropout=0.3), oracle=oracle, tokens=tokens)


def test_dropout_follows_the_seed(site):
    call = Call(TextEncoder(20, 17, 9, 3, 5), {"tokens": some_tokens([30, 7], 20)}).to(site.device, torch.float32)

    def run(seed):
        torch.manual_seed(seed)
        with fastrec.backend(site.backend):
            return results(call)["output 0"]

    assert torch.equal(run(1), run(1))
    assert not torch.equal(run(1), run(2))


def test_the_mask_looks_independent():
    mask, other = (kept(torch.tensor(seed), 0.2, 2000, 400).float() - 0.8 for seed in (3, 4))
    assert abs(mask.mean()) < 0.002
    assert mask.mean(0).abs().max() < 0.04
    for a, b in (mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1]), (mask, other):
        assert abs((a * b).mean()) < 0.001
