"""What the layers accept, and how they refuse the rest."""

import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, ones, tensor

import fastrec
from fastrec.nn import AttentionPooling, Dice, PartitionedAttention, Rows, TargetAttention, TextCNN, TextEncoder
from fastrec_kernels.backends import choose
from tests.support.oracles import run_mlp

torch.manual_seed(0)
pool, cnn, encoder = AttentionPooling(4, 3), TextCNN(4, 3), TextEncoder(9, 4, 3, 3, 2)
target, parts = TargetAttention(4, (3,)), PartitionedAttention(4, 2, (3,))
X, PACKED, QUERY, IDS = ones(2, 3, 4), ones(5, 4), ones(2, 4), torch.zeros(2, 3, dtype=torch.int64)

MISTAKES = {
    r"shape \[\.\.\., L, 4\], got \[2, 3, 5\]": lambda: pool(ones(2, 3, 5)),
    r"shape \[\.\.\., L, 4\], got \[4\]": lambda: cnn(ones(4)),
    r"\[N, 4\] when packed": lambda: pool(X, offsets=tensor([0, 2])),
    r"mask must have shape \[2, 3\], got \[2, 4\]": lambda: pool(X, ones(2, 4)),
    "mask is on meta": lambda: pool(X, ones(2, 3, device="meta")),
    "mask must be a tensor": lambda: pool(X, [[1] * 3] * 2),
    "must be a tensor or Rows, got ndarray": lambda: pool(X.numpy()),
    "floating-point tensor, got torch.int64": lambda: pool(X.long()),
    "weight is torch.float32 but the input is torch.float16": lambda: pool(X.half()),
    "weight is on cpu but the input is on meta": lambda: pool(X.to("meta")),
    "from 0 to the number of rows, 5, but run from 0 to 6": lambda: pool(PACKED, offsets=tensor([0, 6])),
    "run from 1 to 5": lambda: cnn(PACKED, offsets=tensor([1, 5])),
    r"offsets\[1:3\] is \[9, 2\]": lambda: pool(PACKED, offsets=tensor([0, 9, 2, 5])),
    "offsets must be an integer tensor": lambda: pool(PACKED, offsets=tensor([0.0, 5.0])),
    r"offsets must have shape \[B \+ 1\]": lambda: pool(PACKED, offsets=IDS),
    r"index must lie in \[0, 5\), got 5": lambda: pool(Rows(PACKED, tensor([0, 5]), tensor([0, 2]))),
    "neither mask nor offsets": lambda: pool(Rows(PACKED, None, tensor([0, 5])), ones(5)),
    r"token ids must lie in \[0, 9\), got 9": lambda: encoder(tensor([[1, 9]])),
    r"token ids must lie in \[0, 9\), got -1": lambda: encoder(tensor([1, -1]), offsets=tensor([0, 2])),
    "tokens must be an integer tensor": lambda: encoder(ones(2, 3)),
    r"query must have shape \[2, 4\], got \[3, 4\]": lambda: target(ones(3, 4), X),
    r"keys must have shape \[B, L, 4\]": lambda: target(QUERY, PACKED),
    r"bias must have shape \[2, 3, 1\]": lambda: target(QUERY, X, bias=ones(2, 3, 2)),
    r"partition ids must lie in \[0, 2\), got 2": lambda: parts(QUERY, X, IDS + 2),
    r"partition must have shape \[2, 3\]": lambda: parts(QUERY, X, IDS.T),
    "at most 2,147,418,112 positions": lambda: pool(ones(1, 1, 4).expand(2**16, 2**15, 4)),
    "unknown activation 'gelu'": lambda: TargetAttention(4, activation="gelu"),
    "windows must be at least 1": lambda: TextCNN(4, 3, (3, 0)),
    "pool must be None": lambda: TextCNN(4, 3, pool="mean"),
    "dropout must lie between": lambda: TextEncoder(9, dropout=1.5),
    "no sparse": lambda: TextEncoder(9, 4, embedding=nn.Embedding(9, 4, sparse=True))(IDS),
    "unknown backend 'cuda'": lambda: fastrec.backend("cuda").__enter__(),
}


@pytest.mark.parametrize("backend", ["auto", "numba", "reference"])
@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message, backend, monkeypatch):
    monkeypatch.undo()  # of `on_kernels`, so that "auto" may take any route
    with fastrec.backend(backend), pytest.raises((ValueError, TypeError, IndexError), match=message):
        MISTAKES[message]()


def test_checks_survive_compilation():
    compiled = torch.compile(encoder, fullgraph=True, backend="aot_eager")
    with pytest.raises(IndexError, match="token ids"):
        compiled(tensor([[1, 9]]))


def test_any_nonzero_mask_value_is_valid():
    x, mask = torch.randn(2, 3, 4), tensor([[0, 2, -1], [0.5, 0, 0]])
    assert torch.equal(pool(x, mask), pool(x, mask != 0))
    assert torch.equal(pool(x, (2 * mask).int()), pool(x, mask != 0))


def test_leading_axes_and_none():
    x, mask = torch.randn(2, 3, 5, 4), torch.rand(2, 3, 5) < 0.7
    torch.testing.assert_close(pool(x, mask), pool(x.flatten(0, 1), mask.flatten(0, 1)).view(2, 3, 4))
    torch.testing.assert_close(cnn(x[1, 2], mask[1, 2]), cnn(x, mask)[1, 2])


def test_outputs_can_be_changed_in_place():
    x = torch.randn(2, 3, 4, requires_grad=True)
    for layer, arguments in (pool, [x]), (target, [QUERY, x]):
        expected = torch.autograd.grad((layer(*arguments) * 2).sum(), x)
        torch.testing.assert_close(torch.autograd.grad(layer(*arguments).mul_(2).sum(), x), expected)


def test_partition_weights_give_the_pooled_keys():
    keys, partition = torch.randn(2, 3, 4), tensor([[0, 1, 0], [1, 1, 1]])
    pooled, _, weights = parts(QUERY, keys, partition, need_weights=True)
    torch.testing.assert_close(pooled, (weights[..., None] * nn.functional.one_hot(partition)).mT @ keys)


def test_the_log_sum_exp_of_attention_pooling():
    x, weights = torch.randn(2, 3, 5, 4), (pool.proj.weight, pool.proj.bias, pool.query)
    _, lse = fastrec.nn.functional.attention_pooling(x, *weights, log_sum_exp=True)
    torch.testing.assert_close(lse, (pool.proj(x).tanh() @ pool.query).logsumexp(2))


def test_dice_alone_is_batch_norm_and_a_gate():
    ours, theirs, z = Dice(4), Dice(4), torch.randn(9, 4)
    torch.testing.assert_close(ours(z), run_mlp([theirs], z))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_dice_in_bfloat16_gives_the_layer_before_it_the_bias_gradient_of_float32():
    z, d_output = torch.randn(2, 200_000, 4, generator=torch.Generator().manual_seed(0)).bfloat16()

    def summed_gradient(z):
        return torch.autograd.grad(Dice(4)(z.requires_grad_()), z, d_output.to(z.dtype))[0].float().sum(0)

    found, exact = summed_gradient(z.clone()), summed_gradient(z.float())
    assert (found - exact).norm() < 0.01 * exact.norm()


def test_the_backend_belongs_to_a_thread():
    def chosen():
        return choose(torch.device("cpu"), torch.float32)

    with fastrec.backend("reference"), ThreadPoolExecutor(1) as other:
        assert (chosen(), other.submit(chosen).result()) == ("reference", "numba")
    assert chosen() == "numba"


def test_a_fall_back_is_logged_once(caplog, monkeypatch):
    monkeypatch.setattr("fastrec_kernels.backends._logged", set())
    layer = AttentionPooling(4).double()
    with caplog.at_level(logging.WARNING, "fastrec"):
        layer(X.double()), layer(X.double())
    assert [record.message for record in caplog.records] == [
        "fastrec uses its plain PyTorch backend: the kernels do not take torch.float64"
    ]


def test_the_layers_import_nothing_heavy_and_need_no_triton():
    script = f"""
import sys
sys.path[:0] = {sys.path!r}
sys.modules["triton"] = None
import torch, fastrec.nn
heavy = {{"numba", "duckdb", "pyarrow", "matplotlib", "torch._dynamo"}} & set(sys.modules)
assert not heavy, heavy
assert fastrec.nn.AttentionPooling(4)(torch.ones(2, 3, 4)).allclose(torch.ones(2, 4))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
