"""The comparison of an accelerated layer with its stock twin."""

import copy

import pytest
import torch
from torch import nn

from fastrec.benchmarks.peers import LIBRARIES, accelerated, is_installed


def peer(library, *values):
    """A test parameter that needs this library."""
    absent = pytest.mark.skipif(not is_installed(library), reason=f"{LIBRARIES[library][1]} is not installed")
    return pytest.param(library, *values, marks=absent, id="-".join([library, *map(str, values)]))


def accelerated_twin(stock):
    return accelerated(copy.deepcopy(stock))


def ran_kernels(output):
    """Whether one of fastrec's operations made this tensor. Without it, a fallback would pass every comparison."""
    nodes, seen = [output.grad_fn], set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                return True
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return False


def observe(layer, arguments, dtype=torch.float32):
    """A call's output, gradients and buffers."""
    arguments = [each.to(dtype, copy=True) if is_vectors(each) else each for each in arguments]
    sources = {f"input {i}": each.requires_grad_() for i, each in enumerate(arguments) if is_vectors(each)}
    sources |= {name: each for name, each in layer.named_parameters() if each.requires_grad}
    output = layer(*arguments)
    seed = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    gradients = torch.autograd.grad(output, list(sources.values()), seed)
    return output, dict(zip(sources, gradients, strict=True)), dict(layer.named_buffers())


def is_vectors(argument):
    """Floats that are not a mask."""
    return argument is not None and argument.is_floating_point() and bool((argument != argument.round()).any())


def assert_near(found, expected, tolerance=5e-5):
    """By relative norm. Some gradients are zero in theory, so each may also err by a share of the largest one."""
    assert found.keys() == expected.keys()
    floor = 0.02 * max((each.detach().double().norm() for each in expected.values()), default=0)
    for name, wanted in expected.items():
        assert found[name].shape == wanted.shape, name
        error = (found[name].cpu().double() - wanted.cpu().double()).norm()
        assert error <= tolerance * (wanted.double().norm().cpu() + float(floor)), name


def assert_same_results(stock, *arguments, fast=None, fused=True):
    """The accelerated layer in fp32 against the stock one in fp64, in training and then in evaluation."""
    exact = copy.deepcopy(stock).double()
    fast = accelerated_twin(stock) if fast is None else fast
    for training in True, False:
        output, gradients, buffers = observe(fast.train(training), arguments)
        expected = observe(exact.train(training), arguments, torch.float64)
        assert ran_kernels(output) == fused
        assert output.dtype == torch.float32
        assert_near({"output": output}, {"output": expected[0]})
        assert_near(gradients, expected[1])
        assert_near(buffers, expected[2])


def redrawn(layer):
    """Hosts start some weights at or near zero, where a wrong formula would give the right answer."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.normal_(std=max(parameter.shape[1:].numel(), 4) ** -0.5)
        for norm in layer.modules():
            if isinstance(norm, nn.BatchNorm1d) and norm.affine:
                norm.weight.uniform_(0.5, 1.5)  # near zero, a second norm after it leaves fp32 no digits
    return layer


def right_padded(*lengths, size=9):
    return torch.arange(size) < torch.tensor(lengths)[:, None]
