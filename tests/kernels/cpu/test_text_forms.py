"""The forms among which the CPU's text kernels choose, and how they divide the work."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrec.checking.accuracy import Call, results
from fastrec.nn import AttentionPooling, TextCNN, TextEncoder
from fastrec_kernels.rows.cpu import group
from tests.support.sites import FORMS, Site, sequences

pytestmark = [pytest.mark.usefixtures("three_threads"), pytest.mark.filterwarnings("ignore:Using padding='same'")]
NUMBA = Site("numba", "cpu")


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
