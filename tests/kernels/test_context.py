import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrec
from fastrec_kernels.context.op import context_score


def arguments(keys, dim, terms, with_category):
    torch.manual_seed(keys)
    ids = torch.randint(9, (keys,)), torch.randint(7, (terms, keys), dtype=torch.uint8), torch.randint(4, (9,))
    shapes = [(9, dim), (3, dim), (3,), (7, 3), (4, 3)][: 4 + with_category]
    return ids, [torch.randn(shape, requires_grad=True) for shape in shapes]


def plain(values, index, buckets, category, weight, bias, by_bucket, by_category):
    context = by_bucket[buckets.long()].sum(0) + (0 if by_category is None else by_category[category[index]])
    return ((values[index] @ weight.T + bias) * context).sum(1)


def results(function, ids, tensors):
    scores = function(tensors[0], *ids, *[*tensors[1:], None][:4])
    return scores, *torch.autograd.grad(scores, tensors, torch.arange(len(scores)).cos().to(scores.dtype))


@pytest.mark.parametrize("backend", ["numba", "reference"])
@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.sampled_from([0, 1, 30, 20_000]), st.integers(1, 40), st.integers(1, 2), st.booleans())
def test_scores_and_gradients_follow_the_formula(backend, keys, dim, terms, with_category):
    ids, tensors = arguments(keys, dim, terms, with_category)
    expected = results(plain, ids, [tensor.double() for tensor in tensors])
    with fastrec.backend(backend):
        found = results(context_score, ids, tensors)
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() <= 5e-5 * max(other.norm(), 1)  # a single sum of terms near 1 may cancel


@pytest.mark.parametrize("which", range(3))
def test_an_id_out_of_range_never_reaches_the_kernel(which):
    ids, tensors = arguments(5, 4, 2, True)
    ids[which].view(-1)[0] = 9
    with fastrec.backend("numba"), pytest.raises(IndexError):
        results(context_score, ids, tensors)
