"""Faults that Triton kernels are known for. Those that a compiler or a mock can show need no GPU."""

import re
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import fastrec
from fastrec.checking.accuracy import errors, results
from fastrec.checking.examples import DEFAULT, SMALL, examples
from fastrec.nn import AttentionPooling, PartitionedAttention, Rows, TargetAttention, TextCNN, TextEncoder
from tests.support.processes import run_python
from tests.support.sites import INTERPRETED

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(INTERPRETED, reason="needs Triton's compiler")


def launches(dtype, *shape):
    from fastrec.checking.ahead_of_time import rehearse

    found = []
    rehearse("sm_90", SMALL, dtype, lambda *launch, **constants: found.append((launch, constants)), *shape)
    return found


def variant(launch, constants):
    """What Triton compiles a launch by, from Triton's own binder."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    kernel, _, *args = launch
    binder = create_function_from_signature(kernel.signature, kernel.params, make_backend(GPUTarget("cuda", 90, 32)))
    return kernel.__name__, str(binder(*args, **constants)[1:])


def test_batch_size_and_length_compile_no_new_variant():
    first, *others = (
        {variant(*each) for each in launches(torch.bfloat16, *shape)}
        for shape in [(5, 9), (16, 64), (17, 33), (64, 301)]
    )
    assert all(other == first for other in others)


def test_a_kernels_cache_key_does_not_depend_on_what_ran_before():
    script = """
        import os
        from fastrec_kernels.conv import gpu_taps
        from fastrec_kernels.target import gpu_folded, gpu_fused, gpu_layers

        kernels = [gpu_taps.gather_taps, gpu_taps.tap_matmul, gpu_fused._mlp_score, gpu_layers._activate]
        kernels.append(gpu_folded._folded_linear)
        if os.fork():
            os.wait()
            kernels.reverse()
        print(sorted(kernel.cache_key for kernel in kernels), flush=True)
    """
    forwards, backwards = run_python(script).stdout.splitlines()
    assert forwards == backwards


def test_no_row_is_multiplied_by_a_width_in_32_bits():
    """Such a product wraps past 2**31 elements. `load_tile` and `store_tile` address all large tensors."""
    from fastrec_kernels.gpu.offline import compile_launch

    wanted = {"tap_sum", "gather_taps", "relu_backward", "_scatter_sum"}
    for launch, constants in launches(torch.bfloat16, 4, 9):
        if launch[0].__name__ in wanted:
            wanted.remove(launch[0].__name__)
            code = compile_launch("sm_90", *launch, **constants).asm["ttir"]
            assert re.search(r"arith\.muli.*tensor<\d+x1xi64>", code)
            assert not re.search(r"arith\.muli.*tensor<\d+x1xi32>", code)
    assert not wanted


@contextmanager
def matmul_precision(name):
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous)


@pytest.mark.parametrize(("setting", "expected"), [("highest", "tf32x3"), ("high", "tf32")])
def test_products_follow_torchs_tf32_setting(setting, expected):
    with matmul_precision(setting):
        found = launches(torch.float32, 4, 9)
    named = [dict(zip(kernel.arg_names, args, strict=False)) | constants for (kernel, _, *args), constants in found]
    assert {each["PRECISION"] for each in named if "PRECISION" in each} == {expected}


def test_launches_go_to_the_tensors_device(monkeypatch):
    from fastrec_kernels.gpu.launch import launch

    current, seen = [0], []

    @contextmanager
    def switch(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "device", switch)
    for index in 1, 0:
        launch({(1,): lambda _: seen.append(current[-1])}, (1,), SimpleNamespace(device=torch.device("cuda", index)))
    assert (seen, current) == ([1, 0], [0])


def packed_step():
    """Every layer, forward and backward, on packed input."""
    offsets, tokens = torch.tensor([0, 40, 40, 300]).cuda(), torch.randint(30, (300,)).cuda()
    x, query = torch.randn(300, 17).cuda().requires_grad_(), torch.randn(3, 17).cuda()
    layers = AttentionPooling(17, 9), TextCNN(17, 9, 3, "max"), TextEncoder(30, 17, 9, 3, 5, dropout=0)
    layers += TargetAttention(17, (20, 9), "dice"), PartitionedAttention(17, 30, (20, 9))
    pool, cnn, encoder, dice, partitioned = (layer.cuda() for layer in layers)
    leaves = [x, *(parameter for layer in layers for parameter in layer.parameters())]

    def step():
        outputs = [pool(x, offsets=offsets), cnn(x, offsets=offsets), encoder(tokens, offsets=offsets)]
        outputs += [dice(query, x, offsets=offsets), *partitioned(query, Rows(x, tokens, offsets), tokens)]
        return torch.autograd.grad(sum(out.square().sum() for out in outputs), leaves)

    return step


@pytest.mark.gpu
def test_packed_input_never_waits_and_stays_on_the_current_stream():
    """A CUDA graph can hold neither a synchronisation nor a launch on another stream."""
    step, stream, graph = packed_step(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = step()
    with torch.cuda.graph(graph, stream=stream):
        found = step()
    for tensor in found:
        tensor.fill_(torch.nan)
    graph.replay()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["pool", "cnn", "target"])
def test_past_two_billion_elements(name):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GB of free memory")
    layer = {"pool": AttentionPooling(64, 64), "cnn": TextCNN(64, 64), "target": TargetAttention(64)}[name]
    layer.cuda().bfloat16().requires_grad_(False)
    x = torch.empty(2**31 // 64 // 1000 + 9, 1000, 64, device="cuda", dtype=torch.bfloat16)
    mask = torch.zeros(x.shape[:2], device="cuda", dtype=torch.bool)
    x[-2:], mask[-2:] = torch.randn(2, 1000, 64), True

    def run(x, mask):
        out = layer(*([x[:, 0]] if name == "target" else []), x.requires_grad_(), mask)
        return out[-2:].clone(), torch.autograd.grad(out, x, out.detach())[0][-2:].clone()

    for found, expected in zip(run(x.detach(), mask), run(x[-2:].clone(), mask[-2:]), strict=True):
        assert (found - expected).float().norm() < 0.01 * expected.float().norm()


@pytest.mark.gpu
@pytest.mark.parametrize("name", examples(SMALL, 2, 4))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_many_spans_at_the_default_sizes(name, dtype):
    judged = errors(examples(DEFAULT, 300, 200)[name], "triton", "cuda", dtype)
    assert {key: error for key, error in judged.items() if not error.passes} == {}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("TextEncoder(9, 4, 4).cuda()(torch.tensor([[1, 9]]).cuda())", "token ids out of range"),
        (
            "AttentionPooling(4).cuda()(torch.ones(3, 4).cuda(), offsets=torch.tensor([0, 4]).cuda())",
            "offsets must rise",
        ),
    ],
    ids=["id", "offsets"],
)
def test_bad_values_are_named_by_a_device_assertion(call, message):
    script = f"import sys; sys.path[:0] = {sys.path!r}; import torch; from fastrec.nn import *; {call}.cpu()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode != 0
    assert message in done.stdout + done.stderr


@pytest.mark.gpu
def test_the_numba_backend_refuses_tensors_on_a_card():
    with fastrec.backend("numba"), pytest.raises(ValueError, match="needs tensors on the CPU"):
        results(examples(SMALL, 2, 4)["TextCNN"].to("cuda", torch.float32))
