"""Additive attention and text encoders, on stand-ins."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastrec import accelerate
from fastrec.benchmarks.peers.naml import AdditiveAttention, Naml, TextEncoder
from fastrec.benchmarks.peers.news import LegommendersAttention, NewsRecLibAttention, NewsRecLibEncoder, YflylAttention
from tests.support.hosts import (
    accelerated_twin,
    assert_near,
    assert_same_results,
    observe,
    ran_kernels,
    redrawn,
    right_padded,
)

WORDS = 12


def encoder(kind=TextEncoder, dropout=0.0, window=3, **options):
    return redrawn(kind(nn.Embedding(WORDS, 5, **{"padding_idx": 0} | options), 8, 6, dropout, window))


def texts():
    return torch.randint(1, WORDS, (6, 9)) * right_padded(9, 0, 3, 0, 7, 1)


@pytest.mark.parametrize("kind", [AdditiveAttention, NewsRecLibAttention, LegommendersAttention, YflylAttention])
def test_attention_without_a_mask(kind):
    assert_same_results(redrawn(kind(10, 7)), torch.randn(4, 10, 9).mT)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
@pytest.mark.parametrize("kind", [LegommendersAttention, YflylAttention])
def test_attention_with_a_mask(kind, dtype):
    assert_same_results(redrawn(kind(10, 7)), torch.randn(4, 9, 10), right_padded(9, 0, 3, 1).flip(1).to(dtype))


def test_a_sum_near_epsilon_shrinks_the_output_as_in_the_host():
    stock = redrawn(YflylAttention(10, 7))
    nn.init.constant_(stock.att_fc2.bias, -20)
    assert_same_results(stock, torch.randn(4, 9, 10), right_padded(9, 0, 3, 1))


def test_a_mask_of_weights_and_other_shapes_run_the_hosts_code():
    assert_same_results(YflylAttention(10, 7), torch.randn(4, 9, 10), torch.randint(4, (4, 9)), fused=False)
    assert_same_results(YflylAttention(10, 7), torch.randn(4, 2, 9, 10), fused=False)


@pytest.mark.parametrize("kind", [TextEncoder, NewsRecLibEncoder])
@pytest.mark.parametrize(
    "options", [{}, {"window": 1}, {"window": 5}, {"padding_idx": None}, {"padding_idx": 3}, {"max_norm": 0.5}], ids=str
)
def test_text_encoders_attend_over_padding(kind, options):
    assert_same_results(encoder(kind, **options), texts())


@pytest.fixture(scope="module")
def twins():
    torch.manual_seed(0)
    return [(stock, accelerated_twin(stock)) for stock in (encoder(), encoder(window=5))]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(data=st.data(), length=st.integers(1, 14))
def test_any_pattern_of_padding_and_repeats(twins, data, length):
    rows = st.lists(st.sampled_from([0, 0, 0, 0, 1, 2]), min_size=length, max_size=length)
    tokens = torch.tensor(data.draw(st.lists(rows, min_size=1, max_size=5)))
    stock, fast = data.draw(st.sampled_from(twins))
    assert_same_results(stock, tokens, fast=fast)


@pytest.mark.gpu
def test_on_a_gpu():
    states = torch.cuda.get_rng_state()
    stock, attention, tokens = encoder().cuda(), redrawn(YflylAttention(10, 7)).cuda(), texts().cuda()
    assert_same_results(stock, tokens)
    assert_same_results(attention, torch.randn(6, 9, 10).cuda(), tokens != 0)
    assert torch.equal(states, torch.cuda.get_rng_state())


def test_an_even_window_is_kept():
    report = accelerate(encoder(window=4))
    assert "window is even" in report.kept[0].detail
    assert [entry.path for entry in report.swapped] == ["additive_attention"]


def test_an_unknown_token_is_an_index_error():
    with pytest.raises(IndexError, match=r"\[0, 12\), got 12"):
        accelerated_twin(encoder())(torch.tensor([[1, WORDS]]))


@pytest.mark.parametrize("kind", [TextEncoder, NewsRecLibEncoder])
def test_dropout_has_the_hosts_distribution(kind):
    stock, draws = encoder(kind, 0.3), 4000
    tokens = torch.tensor([[4, 4, 4, 7, 0, 0, 0, 0, 0]]).repeat(draws, 1)
    found, expected = accelerated_twin(stock)(tokens), stock(tokens)
    assert ran_kernels(found)
    for power in 1, 2:
        error = ((found**power).var(0) + (expected**power).var(0)).div(draws).sqrt()
        assert ((found**power).mean(0) - (expected**power).mean(0)).abs().le(4.5 * error).all()


def test_the_path_with_dropout_has_the_hosts_gradients():
    assert_same_results(encoder(dropout=1e-12), texts())


def test_a_whole_naml_trains_to_the_same_model():
    stock = Naml(WORDS, 4, dim=8, hidden=6, dropout=0.0)
    fast, start = accelerated_twin(stock), copy.deepcopy(stock.state_dict())
    labels = torch.randint(4, (7, 2, 6))
    slots = [{"title": texts(), "abstract": texts(), "category": a, "subcategory": b} for a, b in labels]
    for model in stock, fast:
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            optimiser.zero_grad()
            model(slots[:3], slots[3:]).log_softmax(1)[:, 0].neg().mean().backward()
            optimiser.step()
    assert_near(*({name: each - start[name] for name, each in m.named_parameters()} for m in (fast, stock)), 1e-3)


def twice(layer, a, b):
    loss = layer(a).sum() + layer(b).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()


def interleaved(layer, a, b):
    first, second = layer(a).sum(), layer(b).square().sum()
    second.backward()
    third = layer(b).sum()
    (first + third).backward()


def after_a_failed_pass(layer, a, b):
    first = layer(a)
    failing = first.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (first.sum() + layer(b).sum()).backward(retain_graph=True)
    failing.remove()
    layer.zero_grad()
    first.sum().backward()


def checkpointed(layer, a, b):
    scale = torch.ones((), requires_grad=True)
    inner = checkpoint(lambda scale: scale * layer(a), scale, use_reentrant=True)
    (inner.sum() + layer(b).sum() + checkpoint(layer, a, use_reentrant=False).square().sum()).backward()


def beside_a_plain_look_up(layer, a, b):
    (layer(a).sum() + layer.word_embedding(b).square().sum()).backward()


@pytest.mark.parametrize("use", [twice, interleaved, after_a_failed_pass, checkpointed, beside_a_plain_look_up])
def test_look_ups_share_one_gradient_however_backward_is_called(use):
    stock, a, b = encoder(), texts(), texts()
    fast = accelerated_twin(stock)
    for layer in stock, fast:
        use(layer, a, b)
    assert_near(*({name: each.grad for name, each in layer.named_parameters()} for layer in (fast, stock)))


def test_frozen_and_sparse_embeddings():
    frozen = encoder()
    frozen.word_embedding.requires_grad_(False)
    assert_same_results(frozen, texts())
    stock, tokens = encoder(sparse=True), texts()
    found, expected = (
        observe(layer, [tokens])[1]["word_embedding.weight"] for layer in (accelerated_twin(stock), stock)
    )
    assert found.is_sparse
    assert_near({"words": found.to_dense()}, {"words": expected.to_dense()})


def test_inference_mode_autocast_and_compile():
    stock, tokens = encoder().eval(), texts()
    fast, (expected, gradients, _) = accelerated_twin(stock), observe(stock, [tokens])
    with torch.inference_mode():
        assert_near({"output": fast(tokens)}, {"output": expected})
    with torch.autocast("cpu", torch.bfloat16):
        output = fast(tokens)
        assert output.dtype == stock(tokens).dtype
    output.sum().backward()
    assert_near({"output": output}, {"output": expected}, 2e-2)
    fast.compile(backend="aot_eager", fullgraph=True)
    assert_near(observe(fast, [tokens])[1], gradients)
