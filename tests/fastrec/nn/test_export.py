"""Graphs recorded from one input must be right for inputs of other shapes."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from fastrec.checking.examples import randomised
from fastrec.nn import AttentionPooling, PartitionedAttention, TargetAttention, TextCNN, TextEncoder

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.cnn, self.max = AttentionPooling(6, 5), TextCNN(6, 4, (2, 3)), TextCNN(6, 4, 3, "max")
        self.encoder = TextEncoder(4, 6, 7, 3, 5)
        self.target, self.parts = TargetAttention(6, (5, 3), "dice"), PartitionedAttention(6, 4, (5,))

    def forward(self, query, x, ids, mask):
        text = self.pool(x, mask), self.cnn(x, mask), self.max(x, mask), self.encoder(ids)
        return *text, self.target(query, x, mask), *self.parts(query, x, ids, mask)


def inputs(batch, length):
    mask = torch.rand(batch, length) < torch.linspace(0, 1, batch)[:, None]
    return torch.randn(batch, 6), torch.randn(batch, length, 6), torch.randint(4, (batch, length)), mask


SHAPES = ({0: Dim.DYNAMIC}, *[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] * 3)


@pytest.fixture
def model():
    return randomised(Everything()).eval()


def assert_right(model, recorded):
    for shape in (3, 9), (8, 21):
        given = inputs(*shape)
        with torch.no_grad():
            torch.testing.assert_close(tuple(recorded(*given)), model(*given), rtol=1e-4, atol=1e-5)


def test_tracing(model):
    assert_right(model, torch.jit.trace(model, inputs(3, 9)))


def test_export(model):
    program = torch.export.export(model, inputs(3, 9), dynamic_shapes=SHAPES)
    assert not any("fastrec" in str(node.target) for node in program.graph.nodes)
    assert_right(model, program.module())


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(model, tmp_path, dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    names, path = ["query", "x", "ids", "mask"], str(tmp_path / "model.onnx")
    axes = {
        name: {axis: ("batch", "length")[axis] for axis in shape} for name, shape in zip(names, SHAPES, strict=True)
    }
    dynamic = {"dynamic_shapes": SHAPES} if dynamo else {"dynamic_axes": axes}
    torch.onnx.export(model, inputs(3, 9), path, input_names=names, dynamo=dynamo, opset_version=18, **dynamic)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*given):
        return map(torch.from_numpy, session.run(None, {n: t.numpy() for n, t in zip(names, given, strict=True)}))

    assert_right(model, run)
