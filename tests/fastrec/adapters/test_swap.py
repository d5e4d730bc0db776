"""A swapped layer is still the user's module."""

import copy
import inspect
import io
import pickle
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import fastrec
from fastrec.adapters import Unsupported, accelerator, register
from fastrec.benchmarks.peers import load
from fastrec.benchmarks.peers.news import NewsRecLibEncoder, YflylAttention
from fastrec.nn import AttentionPooling
from fastrec.nn.functional import attention_pooling
from tests.support.hosts import accelerated_twin, assert_same_results, peer, ran_kernels, right_padded

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def stock():
    return YflylAttention(8, 5)


@pytest.fixture
def fast(stock):
    return accelerated_twin(stock)


@pytest.fixture
def x():
    return torch.randn(3, 9, 8)


def test_parameters_and_names_stay_and_restore_undoes_it(stock, x):
    model = nn.Sequential(stock)
    parameters, keys, text, expected = list(model.parameters()), list(model.state_dict()), repr(model), model(x)
    for _ in range(2):
        assert len(fastrec.accelerate(model).swapped) == 1
    assert ran_kernels(model(x)) and isinstance(stock, YflylAttention)
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert (list(model.state_dict()), repr(model)) == (keys, text)
    assert list(inspect.signature(stock.forward).parameters) == ["x", "attn_mask"]
    fastrec.restore(model)
    assert type(stock) is YflylAttention and torch.equal(model(x), expected)


def test_keywords_are_the_hosts(stock, fast, x):
    mask = right_padded(9, 2, 5)
    output = fast(attn_mask=mask, x=x)
    assert ran_kernels(output)
    torch.testing.assert_close(output, stock(x, mask))
    with pytest.raises(TypeError, match="unexpected keyword argument 'mask'"):
        fast(x, mask=mask)


def test_a_deep_copy_is_accelerated_and_independent(fast, x):
    twin = copy.deepcopy(nn.Sequential(fast, fast))
    assert twin[0] is twin[1] and twin[0].att_fc1.weight is not fast.att_fc1.weight
    assert ran_kernels(twin[0](x)) and torch.equal(twin[0](x), fast(x))


def test_a_saved_model_is_the_stock_one(stock, fast, x):
    for protocol in 2, pickle.HIGHEST_PROTOCOL:
        assert b"fastrec" not in pickle.dumps(nn.Sequential(fast), protocol).replace(b"fastrec.benchmarks", b"")
    torch.save(fast, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(loaded) is YflylAttention and torch.equal(loaded(x), stock(x))
    assert ran_kernels(fast(x))


def test_a_replica_uses_its_own_weights(stock, fast, x):
    """As `DataParallel` builds them, which needs several GPUs: its weights are plain tensors."""
    outputs = []
    for layer in fast, stock:
        replica = layer._replicate_for_data_parallel()
        for name, child in layer.named_children():
            replica._modules[name] = part = child._replicate_for_data_parallel()
            part.weight, part.bias = 2 * child.weight, 2 * child.bias
        outputs.append(replica(x))
    assert ran_kernels(outputs[0])
    torch.testing.assert_close(*outputs)


def test_to_another_dtype_and_back(stock, fast, x):
    assert torch.equal(fast.double()(x.double()), stock.double()(x.double()))
    output = fast.bfloat16()(x.bfloat16())
    assert ran_kernels(output) and output.dtype == torch.bfloat16
    torch.testing.assert_close(output.double(), stock(x.double()), atol=2e-2, rtol=2e-2)


def test_hooks_fire_on_the_layer_and_on_its_children(fast, x):
    calls = []
    fast.register_forward_hook(lambda *_: calls.append("layer"))
    assert ran_kernels(fast(x))
    with fast.att_fc1.register_forward_hook(lambda *_: calls.append("child")):
        assert not ran_kernels(fast(x))
        assert "att_fc1 has hooks" in str(fastrec.accelerate(fast))
    assert ran_kernels(fast(x))
    assert calls == ["layer", "child", "layer", "layer"]
    with nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module)):
        fast(x)
    assert fast.att_fc2 in calls


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer.att_fc1, "weight", 0.5),
        lambda layer: nn.utils.parametrizations.weight_norm(layer.att_fc1),
        lambda layer: setattr(layer, "att_fc1", nn.Sequential(layer.att_fc1, nn.ReLU())),
        lambda layer: setattr(layer.att_fc1, "forward", lambda x: x[..., :5]),
    ],
)
def test_a_later_change_to_a_child_is_respected(stock, fast, x, change):
    change(stock)
    change(fast)
    assert torch.equal(fast(x), stock(x))


def test_the_reference_backend_gives_second_derivatives(stock, fast, x):
    results = []
    for layer in fast, stock:
        with fastrec.backend("reference"):
            (slope,) = torch.autograd.grad(layer(x.requires_grad_()).square().sum(), x, create_graph=True)
        results += torch.autograd.grad(slope.square().sum(), x)
    assert torch.equal(*results)


@pytest.mark.filterwarnings("ignore")
def test_script_fx_and_onnx_see_the_stock_code(tmp_path):
    stock = nn.Sequential(NewsRecLibEncoder(nn.Embedding(9, 4), 5, 3, 0.2)).eval()
    example, tokens = torch.randint(9, (2, 3, 6))
    for capture in torch.jit.script, torch.fx.symbolic_trace:
        torch.testing.assert_close(capture(accelerated_twin(stock))(tokens), stock(tokens))
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.onnx.export(accelerated_twin(stock), (example,), tmp_path / "m.onnx", input_names=["text"], verbose=False)
    (output,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"text": tokens.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), stock(tokens))


def test_the_report(stock, caplog):
    edited = YflylAttention(8, 5)
    edited.att_fc2 = nn.Linear(5, 8)
    model = nn.ModuleDict({"a": stock, "b": edited, "c": nn.MultiheadAttention(4, 2), "d": AttentionPooling(4)})
    assert str(fastrec.accelerate(model)).splitlines() == [
        "fastrec swapped 1 layer and kept 2",
        "  swapped a (YflylAttention): yflyl613 additive attention",
        "  kept    b (YflylAttention): it has several attention heads",
        "  kept    c (MultiheadAttention): there is no adapter for it",
    ]
    assert not caplog.text
    fastrec.accelerate(nn.Linear(2, 2))
    assert "swapped no layer" in caplog.text
    with pytest.raises(TypeError, match="got dict: pass the model"):
        fastrec.accelerate({})


class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.vector = nn.Linear(8, 5), nn.Parameter(torch.randn(5))

    def forward(self, x):
        return ((self.hidden(x).tanh() @ self.vector).softmax(1)[:, :, None] * x).sum(1)


def test_a_registered_adapter_is_probed_like_any_other(x, monkeypatch):
    monkeypatch.setattr(accelerator, "_registered", {})

    def forward(layer, x):
        if len(x) == 1:
            raise Unsupported("one sample")
        return attention_pooling(x, layer.hidden.weight, layer.hidden.bias, layer.vector)

    register(Pool, lambda layer, x: x.mean(1), lambda layer: [(x,)])
    assert "differs" in fastrec.accelerate(Pool()).kept[0].detail
    for examples, reason in ([], "no examples"), ([x], "tuple"):
        register(Pool, forward, lambda layer, examples=examples: examples)
        assert reason in fastrec.accelerate(Pool()).kept[0].detail
    register(Pool, forward, lambda layer: [(x,)])
    assert_same_results(Pool(), x)
    assert_same_results(Pool(), x[:1], fused=False)
    with pytest.raises(TypeError, match="subclass"):
        register(Pool(), forward, list)


def run_example(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    printed = capsys.readouterr().out
    assert "swapped 1 layer and kept 0" in printed
    assert float(printed.split()[-1]) > 0.8, "it learnt nothing"


def test_the_plain_pytorch_example(capsys, monkeypatch):
    monkeypatch.setattr(accelerator, "_registered", {})
    run_example("accelerate_pytorch.py", capsys)


@pytest.mark.parametrize("library", [peer("deepctr")])
def test_the_deepctr_example(library, capsys):
    load(library, "models")
    run_example("accelerate_deepctr.py", capsys)
