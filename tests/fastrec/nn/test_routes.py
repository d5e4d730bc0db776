"""The routes that the automatic choice takes on the CPU where the kernels would lose."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fastrec
from fastrec.adapters.sizing import is_faster_in_host, sizes_of
from fastrec.benchmarks.peers.naml import TextEncoder as HostEncoder
from fastrec.benchmarks.peers.news import YflylAttention
from fastrec.checking.accuracy import Call, results
from fastrec.nn import AttentionPooling, PartitionedAttention, TargetAttention, TextCNN, TextEncoder, costs
from fastrec.nn.scorer import ACTIVATIONS
from fastrec_kernels.operation import Operation
from tests.support.oracles import oracle
from tests.support.sites import Site, quick, sequences

AUTOMATIC = Site("auto", "cpu")
forms = st.sampled_from(["masked", "full"])
small_lengths = st.lists(st.sampled_from([0, 1, 2, 3, 7]), max_size=3).map(lambda lengths: [6, *lengths])


@pytest.fixture(autouse=True)
def on_kernels(monkeypatch):
    """Leaves the choice automatic, and collects the kernels that it runs."""
    calls, run = [], Operation.__call__
    monkeypatch.setattr(Operation, "__call__", lambda self, *args: calls.append(self) or run(self, *args))
    return calls


@pytest.fixture
def check(on_kernels):
    def dense_is_right(layer, dtype=torch.float32, **arguments):
        AUTOMATIC.check(layer, dtype, **arguments)
        assert not on_kernels

    return dense_is_right


def calls(lengths=(0, 5, 2)):
    keys = {"query": torch.randn(len(lengths), 6), **sequences("masked", lengths, 6, "keys")}
    tokens = torch.randint(1, 9, keys["mask"].shape) * keys["mask"]
    return [
        Call(AttentionPooling(6, 5), sequences("masked", lengths, 6)),
        Call(TextCNN(6, 5, (2, 3)), sequences("masked", lengths, 6)),
        Call(TextEncoder(9, 6, 5, 3, 4, dropout=0), {"tokens": tokens}),
        Call(TargetAttention(6, (5, 4), "dice"), keys),
        Call(PartitionedAttention(6, 9, (5,)), keys | {"partition": tokens}),
    ]


@quick
@given(form=forms, lengths=small_lengths)
def test_attention_pooling(check, form, lengths):
    torch.manual_seed(0)
    check(AttentionPooling(17, 9), **sequences(form, lengths, 17))


@quick
@given(
    form=forms, lengths=small_lengths, windows=st.sampled_from([1, 2, 5, (3, 4)]), pool=st.sampled_from([None, "max"])
)
def test_text_cnn(check, form, lengths, windows, pool):
    torch.manual_seed(0)
    check(TextCNN(7, 9, windows, pool), **sequences(form, lengths, 7))


@quick
@given(lengths=small_lengths, window=st.integers(1, 4))
def test_text_encoder(check, lengths, window):
    torch.manual_seed(0)
    mask = sequences("masked", lengths, 1)["mask"]
    layer = TextEncoder(20, 7, 9, window, 5, dropout=0)
    layer.embedding.weight.data[0] = torch.nan
    check(layer, tokens=torch.randint(1, 20, mask.shape) * mask)


@pytest.mark.parametrize("partitions", [0, 4])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("softmax", [True, False])
@pytest.mark.parametrize(
    ("form", "candidates", "training"), [("masked", (), True), ("masked", (2,), False), ("full", (3,), True)]
)
def test_target_attention(check, partitions, activation, softmax, form, candidates, training):
    arguments = {"query": torch.randn(4, *candidates, 6), **sequences(form, [3, 0, 7, 1], 6, "keys")}
    layer = TargetAttention(6, (9, 5), activation, softmax)
    if partitions:
        layer = PartitionedAttention(6, partitions, (9, 5), activation, softmax)
        ids = torch.randint(partitions, arguments["keys"].shape[:2])
        arguments["partition"] = ids.masked_fill(~arguments["mask"], -1) if form == "masked" else ids[..., None]
    check(layer.train(training), **arguments)


@pytest.mark.parametrize("padding", [torch.nan, -torch.inf, 3e38, 1e30, 1e7, 1.0])
@pytest.mark.parametrize("lengths", [(3, 5, 2), (0, 5, 2)], ids=["all valid somewhere", "one empty"])
def test_what_lies_under_the_mask_changes_nothing(on_kernels, padding, lengths):
    unnormalised = Call(TargetAttention(6, (5,), "silu", softmax=False), calls(lengths)[3].arguments)
    for layer, arguments in [*calls(lengths), unnormalised]:
        if "mask" in arguments:
            name, under = "x" if "x" in arguments else "keys", ~arguments["mask"][..., None]
            found, expected = (
                results(
                    Call(layer, arguments | {name: arguments[name].masked_fill(under, value)}).to("cpu", torch.float32)
                )
                for value in (padding, torch.nan)
            )
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
            assert not found[f"gradient of {name}"].masked_select(under).any()
    assert not on_kernels


@pytest.mark.parametrize("window", [1, 2, 3, (1, 4, 5)], ids=str)
@pytest.mark.parametrize("lengths", [[1, 1, 1], [2, 2], [9], [9, 9]])
def test_each_dense_form_of_the_convolution(check, monkeypatch, window, lengths):
    monkeypatch.setattr("fastrec.nn.dense.UNFOLDED_FLOATS", 0)
    check(TextCNN(7, 9, window), **sequences("full", lengths, 7))


def test_inference_gives_what_training_does(on_kernels):
    for layer, arguments in [*calls(), Call(TextCNN(6, 5, 4, "max"), sequences("masked", [5], 6))]:
        expected = layer(**arguments)
        with torch.inference_mode():
            torch.testing.assert_close(layer(**arguments), expected)
    assert not on_kernels


@pytest.mark.parametrize("backend", ["auto", "numba"])
def test_modules_without_a_bias(backend):
    for layer, arguments in calls()[:2] + calls()[3:]:
        for part in layer.modules():
            if isinstance(part, nn.Linear | nn.Conv1d):
                part.bias = None
        Site(backend, "cpu").check(layer, **arguments)


@pytest.mark.parametrize("backend", ["auto", "numba"])
def test_an_activation_with_its_own_forward_is_refused(backend):
    class Clipped(nn.ReLU):
        def forward(self, z):
            return z.clamp(0, 1)

    layer, arguments = calls()[3]
    layer.mlp[1] = Clipped()
    with fastrec.backend(backend), pytest.raises(TypeError, match="no Clipped activation"):
        layer(**arguments)


@pytest.mark.parametrize("kind", [each for each in vars(costs).values() if isinstance(each, costs.Costs)])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("avx512", [False, True])
def test_in_float32_the_kernels_get_every_large_job_and_no_tiny_one(kind, training, avx512, monkeypatch):
    monkeypatch.setattr(costs, "CPU_HAS_AVX512", avx512)
    for width, out in product([8, 64, 1024, 4096], repeat=2):
        balance = costs.balance.__wrapped__(kind, (torch.Size([out, 4 * width]),), training, False, 1)
        assert balance.favours_kernels(10**6, 10**6, 10**4)
        assert width * out > 512 or not balance.favours_kernels(4, 4, 2)


@pytest.mark.parametrize("lengths", [[], [0, 0], [1]])
def test_next_to_nothing(lengths):
    for call in calls(lengths):
        with fastrec.backend("numba"):
            expected = results(call.to("cpu", torch.float32))
        torch.testing.assert_close(results(call.to("cpu", torch.float32)), expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(("window", "pool"), [(3, None), (4, "max")])
def test_large_jobs_in_bfloat16(check, window, pool, monkeypatch):
    monkeypatch.setattr("fastrec.nn.costs.CPU_HAS_BFLOAT16", True)
    check(TextCNN(260, 171, window, pool), torch.bfloat16, **sequences("full", [130, 120], 260))
    check(AttentionPooling(900, 900), torch.bfloat16, **sequences("full", [70, 60], 900))


def test_autocast_gives_the_dtypes_of_the_kernels(monkeypatch):
    monkeypatch.setattr("fastrec.nn.costs.CPU_HAS_BFLOAT16", True)
    for call in calls():
        with torch.autocast("cpu", torch.bfloat16):
            found = results(call.to("cpu", torch.float32))
            with fastrec.backend("numba"):
                expected = results(call.to("cpu", torch.float32))
        assert {key: each.dtype for key, each in found.items()} == {key: each.dtype for key, each in expected.items()}
        torch.testing.assert_close(found["output 0"], expected["output 0"], rtol=0.05, atol=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("narrow_input", [False, True])
def test_autocast_that_the_cpu_would_emulate_runs_in_float32(on_kernels, monkeypatch, dtype, narrow_input):
    monkeypatch.setattr("fastrec.nn.costs.CPU_HAS_BFLOAT16", False)

    def forward(layer, **arguments):
        with torch.autocast("cpu", dtype):
            return layer(**arguments)

    for call in calls():
        arguments = call.to("cpu", dtype if narrow_input else torch.float32).arguments
        on_kernels.clear()
        found = results(Call(call.to("cpu", torch.float32).layer, arguments), forward)
        assert not on_kernels
        with fastrec.backend("numba"):
            expected = results(Call(call.to("cpu", torch.float32).layer, arguments), forward)
        torch.testing.assert_close(found, expected, rtol=2e-2, atol=1e-3)


def test_dropout_is_drawn_in_training_alone():
    layer, tokens = TextEncoder(9, 6, 50, 3, 4, dropout=0.5), torch.tensor([[3]])
    assert not torch.equal(layer(tokens), layer(tokens))
    torch.testing.assert_close(layer.eval()(tokens), oracle(layer, tokens=tokens))


def test_a_named_backend_and_a_large_job_get_the_kernels(on_kernels):
    for name, lengths in ("numba", [0, 5, 2]), ("auto", [3000] * 20):
        for layer, arguments in calls(lengths):
            on_kernels.clear()
            with fastrec.backend(name):
                layer(**arguments)
            assert on_kernels


def test_hooks_on_submodules_stay_silent():
    for layer, arguments in calls():
        for part in list(layer.modules())[1:]:
            part.register_forward_hook(lambda *_: pytest.fail("a hook fired"))
        layer(**arguments)


class HostAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.query = nn.Linear(8, 6), nn.Parameter(torch.randn(6))

    def forward(self, x):
        return ((self.linear(x).tanh() @ self.query).softmax(1)[..., None] * x).sum(1)


@pytest.mark.parametrize(("name", "batch", "fused"), [("auto", 2, False), ("numba", 2, True), ("auto", 5000, True)])
def test_an_accelerated_layer_leaves_small_jobs_to_its_own_code(on_kernels, name, batch, fused):
    layer, x = HostAttention(), torch.randn(batch, 10, 8)
    expected = layer(x)
    assert fastrec.accelerate(layer).swapped
    with fastrec.backend(name):
        torch.testing.assert_close(layer(x), expected)
    assert bool(on_kernels) == fused


@pytest.mark.parametrize(
    ("name", "batch", "own"), [("auto", 1760, True), ("triton", 1760, False), ("auto", 28_000, False)]
)
def test_on_a_gpu_too_a_small_job_is_left_to_the_host(name, batch, own):
    x = torch.empty(batch, 50, 400, device="meta")
    with fastrec.backend(name):
        assert is_faster_in_host(costs.HOST_POOLING, sizes_of(YflylAttention(400, 200)), True, [x]) == own


@pytest.mark.parametrize(("valid", "fused"), [(200, False), (10, True)])
def test_in_bfloat16_a_wide_accelerated_layer_goes_by_its_mask(on_kernels, monkeypatch, valid, fused):
    monkeypatch.setattr("fastrec.nn.costs.CPU_HAS_BFLOAT16", True)
    layer = YflylAttention(1024, 1024)
    assert fastrec.accelerate(layer).swapped
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        layer(torch.randn(2, 200, 1024), (torch.arange(200) < valid).expand(2, -1))
    assert bool(on_kernels) == fused


@pytest.mark.parametrize(("batch", "valid"), [(150, 20), (1500, 2)], ids=["all positions", "without blanks"])
def test_an_accelerated_encoder_on_the_automatic_route(on_kernels, batch, valid):
    layer = HostEncoder(nn.Embedding(50, 16), 32, 8, 0.0)
    tokens = torch.randint(1, 50, (batch, 20)) * (torch.arange(20) < valid)
    expected = layer(tokens)
    assert fastrec.accelerate(layer).swapped
    torch.testing.assert_close(layer(tokens), expected)
    assert on_kernels
