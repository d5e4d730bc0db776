"""Edited copies of a known class stay as they are, and the probe leaves no trace."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

from fastrec import accelerate
from fastrec.benchmarks.peers.naml import AdditiveAttention
from fastrec.benchmarks.peers.news import NewsRecLibAttention, NewsRecLibEncoder
from tests.support.hosts import ran_kernels


class Tempered(NewsRecLibAttention):
    def scores(self, x):
        return super().scores(x) * 1.00001


class Clamped(NewsRecLibAttention):
    def scores(self, x):
        return super().scores(x).clamp(-10, 10)


class Detached(NewsRecLibAttention):
    def scores(self, x):
        return super().scores(x.detach())


class MasksZeros(NewsRecLibAttention):
    def scores(self, x):
        return super().scores(x).masked_fill((x == 0).all(2), -1e4)


class NewestHundred(NewsRecLibAttention):
    def forward(self, x):
        return super().forward(x[:, -100:])


class SharperInEvaluation(NewsRecLibAttention):
    def scores(self, x):
        return super().scores(x) * (1 if self.training else 2)


class WithDropout(NewsRecLibAttention):
    def scores(self, x):
        return nn.functional.dropout(super().scores(x), 0.01, self.training)


class Noisy(NewsRecLibAttention):
    def scores(self, x):
        return super().scores(x) * (1 + random.random() + np.random.rand() + torch.rand(()))


class WithZeroGain(NewsRecLibAttention):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.gain = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return super().forward(x) + self.gain * x.mean(1)


class KeepsScores(NewsRecLibAttention):
    def scores(self, x):
        self.latest = super().scores(x)
        return self.latest


class ReturnsScores(NewsRecLibAttention):
    def forward(self, x):
        return super().forward(x), self.scores(x)


class TakesMask(NewsRecLibAttention):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


class FixedLength(NewsRecLibAttention):
    def forward(self, x):
        return super().forward(x + torch.zeros(30, 1))


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Tempered, "its output differs"),
        (Clamped, "its output differs"),
        (Detached, "the gradient of input 1 differs"),
        (MasksZeros, "its output differs"),
        (NewestHundred, "its output differs"),
        (SharperInEvaluation, "in evaluation mode"),
        (WithDropout, "in training mode"),
        (Noisy, "its output differs"),
        (WithZeroGain, "its output differs"),
        (KeepsScores, "what it leaves in latest"),
        (ReturnsScores, "the form of its result"),
        (TakesMask, "its forward takes (x, mask=None)"),
        (FixedLength, "its own code fails"),
    ],
)
def test_an_edited_layer_is_kept(kind, reason):
    layer = kind(8, 50)
    nn.init.zeros_(layer.query)  # with these weights, most of the edits would change nothing
    report = accelerate(nn.ModuleDict({"pool": layer}))
    assert type(layer) is kind and not report.swapped
    assert report.kept[0].path == "pool" and reason in report.kept[0].detail


def test_an_encoder_that_lost_a_dropout_is_kept():
    class OneDropout(NewsRecLibEncoder):
        def forward(self, text):
            features = self.cnn(self.embedding_layer(text)[:, None])[..., 0].relu()
            return self.additive_attention(self.dropout(features).mT)

    assert "in training mode" in accelerate(OneDropout(nn.Embedding(9, 4), 5, 3, 0.2)).kept[0].detail


def test_a_layer_that_names_float32_is_probed_in_it():
    class Single(NewsRecLibAttention):
        def forward(self, x):
            return super().forward(x.float())

    assert accelerate(Single(8, 5)).swapped


def test_layers_that_cannot_be_probed_are_kept_with_the_reason():
    logging, locked, patched = AdditiveAttention(8, 5), AdditiveAttention(8, 5), AdditiveAttention(8, 5)
    logging.writer, locked.lock, patched.forward = threading.Lock(), threading.Lock(), torch.relu
    report = accelerate(nn.Sequential(logging, locked, patched, AdditiveAttention(8, 5).to("meta")))
    for entry, reason in zip(report.kept, ["writer", "cannot pickle", "on the instance", "meta"], strict=True):
        assert reason in entry.detail


def test_the_probe_leaves_no_trace():
    encoder = NewsRecLibEncoder(nn.Embedding(2000, 4, max_norm=0.1), 5, 3, 0.2)
    model = nn.Sequential(encoder, Noisy(8, 5), KeepsScores(8, 5))
    encoder.cnn.requires_grad_(False).eval()
    calls = []
    for module in model.modules():
        module.register_forward_hook(lambda *args: calls.append(args))
    encoder.embedding_layer.weight.register_hook(calls.append)

    def everything():
        return {
            "weights": {name: each.tolist() for name, each in model.state_dict().items()},
            "parameters": [(id(each), each.requires_grad, each.grad, each._version) for each in model.parameters()],
            "modules": [(each.training, sorted(vars(each))) for each in model.modules()],
            "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
            "position in NumPy's": np.random.get_state()[2],
        }

    before = copy.deepcopy(everything())
    assert len(accelerate(model).swapped) == 2
    assert everything() == before and not calls


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes_do_not_blind_the_probe(mode):
    model = nn.Sequential(NewsRecLibAttention(8, 5), Detached(8, 5))
    with mode():
        report = accelerate(model)
    assert [entry.path for entry in report.swapped] == ["0"] and "gradient" in report.kept[0].detail
    assert ran_kernels(model[0](torch.randn(2, 3, 8)))
