"""The forms among which the CPU's text kernels choose, and how they divide the work."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrec.checking.accuracy import Call, results
from fastrec.nn import AttentionPooling, Rows, TextCNN, TextEncoder
from fastrec_kernels.conv import cpu_backward, cpu_forward, cpu_pairs
from fastrec_kernels.rows.cpu import group, pack, zero_under_mask
from tests.support.sites import FORMS, Site, any_lengths, quick, sequences

pytestmark = [pytest.mark.usefixtures("three_threads"), pytest.mark.filterwarnings("ignore:Using padding='same'")]
NUMBA = Site("numba", "cpu")
WIDTHS = st.sampled_from([1, 7, 16, 50])


def zipf_tokens(words, *shape):
    return (words ** torch.rand(shape)).long() * (torch.rand(shape) < 0.8)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("lengths", [[1], [0, 2, 0], [3, 700, 0, 130, 5]])
def test_sequences_cross_tasks_and_blocks(form, lengths):
    NUMBA.check(AttentionPooling(17, 9), **sequences(form, lengths, 17))
    NUMBA.check(TextCNN(17, 9, (2, 5)), **sequences(form, lengths, 17))


@pytest.mark.parametrize("form", FORMS)
def test_few_rows_and_large_weights(form):
    NUMBA.check(AttentionPooling(530, 131), **sequences(form, [9, 0, 4], 530))
    NUMBA.check(TextCNN(130, 171, 4), **sequences(form, [9, 0, 4], 130))


@pytest.mark.parametrize(("words", "window"), [(3, 3), (3000, 2), (3000, 5)])
@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
def test_word_table_with_repeated_and_single_words(words, window, packed):
    layer, tokens = TextEncoder(words, 50, 33, window, 5, dropout=0), zipf_tokens(words, 40, 100)
    offsets = torch.arange(41) * 100 if packed else None
    NUMBA.check(layer, tokens=tokens.flatten() if packed else tokens, offsets=offsets)


@pytest.fixture
def paired(monkeypatch):
    """Every convolution goes by pairs of rows, or fails."""
    monkeypatch.setattr(cpu_pairs, "START", -1e15)
    monkeypatch.setattr(cpu_forward, "conv", None)
    monkeypatch.setattr(cpu_backward, "conv_backward", None)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("lengths", [[1], [0, 2, 0], [3, 901, 0, 130, 1, 5]])
def test_pairs_of_rows(paired, form, lengths):
    NUMBA.check(TextCNN(17, 9, (2, 3, 4, 5, 7)), **sequences(form, lengths, 17))


@quick
@given(form=st.sampled_from(FORMS), lengths=any_lengths, window=st.integers(2, 9), sizes=st.tuples(WIDTHS, WIDTHS))
def test_pairs_of_any_size(paired, form, lengths, window, sizes):
    torch.manual_seed(0)
    NUMBA.check(TextCNN(*sizes, window), **sequences(form, lengths, sizes[0]))


@pytest.mark.parametrize("frozen", ["embedding", "cnn"])
def test_pairs_among_packed_padding_with_a_frozen_part(paired, frozen):
    layer, tokens = TextEncoder(90, 17, 9, 3, 5, dropout=0), zipf_tokens(90, 600)
    layer.embedding.weight.data[0] = torch.nan
    getattr(layer, frozen).requires_grad_(False)
    NUMBA.check(layer, tokens=tokens, offsets=torch.tensor([0, 7, 7, 600]))


@pytest.mark.parametrize("window", [2, 3, 4, 5])
@pytest.mark.parametrize("row", [6, 7])
def test_a_nan_reaches_only_the_windows_that_hold_it(paired, window, row):
    layer, x = TextCNN(5, 4, window), torch.randn(2, 15, 5)
    x[0, row, 2] = torch.nan
    assert torch.equal(layer(x).isnan(), layer.convs[0](x.mT).mT.isnan())


def test_pairs_draw_the_same_dropout_as_single_rows(request):
    call = Call(TextEncoder(30, 17, 9, 3, 5), {"tokens": zipf_tokens(30, 9, 40)})
    torch.manual_seed(0)
    single = results(call)
    request.getfixturevalue("paired")
    torch.manual_seed(0)
    torch.testing.assert_close(results(call), single)


def test_large_jobs_go_by_pairs_unless_words_repeat_or_rows_stand_alone(monkeypatch):
    taken, real = [], cpu_pairs.conv
    monkeypatch.setattr(cpu_pairs, "conv", lambda *given: taken.append(real(*given)))
    layer, x = TextCNN(300, 400), torch.randn(2000, 300)
    layer(x[:, None])
    layer(Rows(x, torch.randint(500, (2000,)), torch.tensor([0, 2000])))
    assert not taken
    NUMBA.check(layer, x=x.view(40, 50, 300))
    assert taken


def test_few_rows_draw_the_same_dropout_as_many(monkeypatch):
    call = Call(TextEncoder(30, 130, 171, 3, 5), {"tokens": zipf_tokens(30, 3, 9)})
    torch.manual_seed(0)
    few = results(call)
    monkeypatch.setattr("fastrec_kernels.conv.cpu_few_rows.suits", lambda rows, weight: False)
    torch.manual_seed(0)
    torch.testing.assert_close(few, results(call))


def test_runs_are_identical():
    call = Call(TextEncoder(500, 50, 33, dropout=0), {"tokens": zipf_tokens(500, 60, 40)})
    torch.testing.assert_close(results(call), results(call), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["masked", "packed", "gathered", "full"])
def test_backward_from_the_peaks_alone(form, monkeypatch):
    monkeypatch.setattr("fastrec_kernels.conv.op.MAX_OVER_TIME", None)
    NUMBA.check(TextCNN(37, 21, (1, 4, 5), "max"), **sequences(form, [0, 300, 1, 2, 90, 0], 37))


@settings(derandomize=True, deadline=None)
@given(ids=st.lists(st.integers(0, 20) | st.integers(0, 2**40), max_size=60))
def test_rows_are_grouped_by_source(ids):
    groups = group(np.array(ids, np.int64), max(ids, default=0) + 1)
    assert groups.sources.tolist() == list(dict.fromkeys(ids))
    assert groups.sources[groups.of_row].tolist() == ids
    for source, start, stop in zip(groups.sources, groups.offsets, groups.offsets[1:], strict=False):
        assert groups.members[start:stop].tolist() == [row for row, value in enumerate(ids) if value == source]


@quick
@given(mask=st.lists(st.booleans(), min_size=1, max_size=40), width=WIDTHS)
def test_only_the_rows_under_a_mask_are_zeroed(mask, width, monkeypatch):
    monkeypatch.setattr("fastrec_kernels.rows.cpu.MIN_GAP_FLOATS", 0)
    values, mask = torch.ones(len(mask), width), torch.tensor(mask)
    zero_under_mask(Rows(values, *pack(mask[None]), masked=True))
    assert torch.equal(values, mask[:, None].expand_as(values).float())
