"""What PyTorch users expect of any layer."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastrec
from fastrec.checking.accuracy import Call, results
from fastrec.checking.examples import SMALL, examples
from fastrec.nn import Rows, TextEncoder
from tests.support.ranks import LOOPBACK

NAMES = list(examples(SMALL, 2, 4))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.fixture
def make(name, device):
    return lambda batch=5, length=20: examples(SMALL, batch, length)[name].to(device, torch.float32)


def assert_same(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def compiled_matches(make, backend, shapes):
    torch.compiler.reset()
    layer = make().layer
    twin, compiled = copy.deepcopy(layer), torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for shape in shapes:
        arguments = make(*shape).arguments
        if "tokens" in arguments:
            arguments["tokens"] %= layer.embedding.num_embeddings
        found = results(Call(layer, arguments), lambda _, **arguments: compiled(**arguments))
        assert_same(found, results(Call(twin, arguments)))


def test_compiles_whole_and_once_for_changing_shapes(make):
    with torch._dynamo.config.patch(recompile_limit=2):  # sizes that happen to be equal at first may cost one more
        compiled_matches(make, "aot_eager", [(7, 19), (3, 41), (9, 30), (11, 33)])


@pytest.mark.parametrize("name", ["AttentionPooling", "TargetAttention, Dice"])
def test_compiles_with_inductor(make):
    compiled_matches(make, "inductor", [(7, 19), (3, 41)])


@pytest.mark.parametrize("name", ["PartitionedAttention"])
def test_the_reference_compiles(make):
    with fastrec.backend("reference"):
        compiled_matches(make, "aot_eager", [(7, 19)])


def test_registered_operations_pass_opcheck(make):
    calls = {}

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation.namespace == "fastrec":
                calls.setdefault(operation, args)
            return operation(*args, **(kwargs or {}))

    call = make()
    with Record():
        results(call)
    assert len(calls) >= 3
    for operation, args in calls.items():
        learns = "backward" not in operation.name()
        args = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda t, learns=learns: t.detach().requires_grad_(learns and t.is_floating_point()), args
        )
        torch.library.opcheck(operation, args)


@pytest.mark.parametrize("inputs", [torch.float32, torch.bfloat16], ids=["fp32", "mixed"])
def test_autocast(make, device, inputs):
    expected, call = results(make(12, 90)), make(12, 90)
    with torch.autocast(device, torch.bfloat16):
        found = results(Call(call.layer, call.to(device, inputs).arguments))
    assert found["output 0"].dtype == torch.bfloat16
    assert all(found[f"gradient of {name}"].dtype == torch.float32 for name, _ in call.layer.named_parameters())
    largest = max(tensor.float().norm() for tensor in expected.values())
    for key, tensor in expected.items():
        assert (found[key] - tensor).float().norm() < 0.15 * tensor.float().norm() + 1e-3 * largest, key


def test_non_contiguous_inputs_and_gradients(make):
    def strided(value):
        if isinstance(value, Rows):
            return Rows(*map(strided, value))
        return torch.stack([value, value], -1)[..., 0] if isinstance(value, torch.Tensor) else value

    def forward(layer, **arguments):
        outputs = layer(**{name: strided(value) for name, value in arguments.items()})
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        for out in outputs:
            out.register_hook(strided)
        return outputs

    assert_same(results(make(), forward), results(make()))


def test_any_one_frozen_tensor_leaves_the_other_gradients(make):
    expected = results(make())
    for frozen in [key.removeprefix("gradient of ") for key in expected if key.startswith("gradient")]:
        call = make()
        tensor = call.arguments[frozen] if frozen in call.arguments else call.layer.get_parameter(frozen)
        (tensor.values if isinstance(tensor, Rows) else tensor).requires_grad_(False)
        found = results(call)
        assert_same(found, {key: expected[key] for key in found})


def test_inference_mode(make):
    expected, (layer, arguments) = results(make())["output 0"], make()
    with torch.inference_mode():
        found = layer(**arguments)
    assert_same(found[0] if isinstance(found, tuple) else found, expected)


def test_activation_checkpointing(make):
    expected = results(make())
    found = results(make(), lambda layer, **arguments: checkpoint(layer, **arguments, use_reentrant=False))
    buffers = dict(make().layer.named_buffers())  # as with nn.BatchNorm1d, running statistics take two steps
    assert_same(*({key: each[key] for key in each if key not in buffers} for each in (found, expected)))


def test_checkpointing_draws_the_same_dropout(device):
    call = Call(TextEncoder(20, 17, 24, 3, 10, 0.5), {"tokens": torch.randint(20, (4, 9))}).to(device, torch.float32)
    torch.manual_seed(1)
    expected = results(call)
    torch.manual_seed(1)
    assert_same(results(call, lambda layer, tokens: checkpoint(layer, tokens, use_reentrant=False)), expected)


def test_several_threads(make):
    calls, expected = [make(12, 90) for _ in range(8)], results(make(12, 90))
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(results, calls):
            assert_same(found, expected)


def test_deterministic_algorithms(make, monkeypatch):
    """This mode also fills new tensors with NaN, which shows anything left unwritten."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    expected = results(make(40, 90))
    torch.use_deterministic_algorithms(True)
    try:
        first, second = results(make(40, 90)), results(make(40, 90))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(first, second, 0)
    assert_same(first, expected, 1e-3)


def test_second_derivatives_raise_and_name_the_way_out(make):
    layer, arguments = make()

    def gradient():
        out = layer(**arguments)
        loss = (out[0] if isinstance(out, tuple) else out).sum()
        return torch.autograd.grad(loss, list(layer.parameters()), create_graph=True)

    with pytest.raises(RuntimeError, match=r'no second derivative.*backend\("reference"\)'):
        gradient()
    with fastrec.backend("reference"):
        assert all(each.isfinite().all() for each in gradient())


@pytest.mark.parametrize("name", ["AttentionPooling", "TargetAttention, Dice"])
def test_second_derivatives_of_the_reference(name):
    layer, arguments = examples(SMALL, 3, 2)[name].to("cpu", torch.float64)
    key = "x" if "x" in arguments else "query"
    assert torch.autograd.gradgradcheck(lambda x: layer(**arguments | {key: x}), arguments[key], fast_mode=True)


def test_torch_func(device):
    layer, arguments = call = examples(SMALL, 5, 20)["AttentionPooling"].to(device, torch.float32)
    found = torch.func.grad(lambda x: layer(x, arguments["mask"]).sum())(arguments["x"].detach())
    assert_same(found, torch.autograd.grad(layer(**call.arguments).sum(), arguments["x"])[0])


def test_pickling(make):
    file = io.BytesIO()
    torch.save(make().layer, file)
    file.seek(0)
    assert_same(results(Call(torch.load(file, weights_only=False), make().arguments)), results(make()))


def test_distributed_data_parallel(name, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    call, expected = (examples(SMALL, 5, 20)[name].to("cpu", torch.float32) for _ in range(2))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for model in torch.nn.parallel.DistributedDataParallel(call.layer), expected.layer:
            for _ in range(2):  # the second step fails if a parameter went without a gradient
                out = model(**call.arguments)
                (out[0] if isinstance(out, tuple) else out).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_same(*([parameter.grad for parameter in each.layer.parameters()] for each in (call, expected)))
