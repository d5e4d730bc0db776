"""The places where a kernel can run, and inputs for it."""

import os
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from fastrec.checking.accuracy import Call, errors
from fastrec.checking.examples import randomised
from fastrec.nn import Rows
from tests.support.oracles import oracle

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


class Site(NamedTuple):
    backend: str
    device: str

    def check(self, layer, dtype=torch.float32, oracle=oracle, **arguments):
        judged = errors(Call(randomised(layer), arguments), self.backend, self.device, dtype, oracle)
        wrong = {name: error for name, error in judged.items() if not error.passes}
        assert not wrong, wrong


# The interpreter must be switched on before Triton loads, so test_interpreter.py starts a process for it.
if INTERPRETED:
    KERNEL_SITES = SITES = [pytest.param(Site("triton", "cpu"), id="interpreter")]
else:
    KERNEL_SITES = [
        pytest.param(Site("numba", "cpu"), id="numba"),
        pytest.param(Site("triton", "cuda"), id="cuda", marks=pytest.mark.gpu),
    ]
    SITES = [pytest.param(Site("reference", "cpu"), id="reference"), *KERNEL_SITES]

FORMS = ["masked", "packed", "gathered", "full"]
DTYPES = [pytest.param(torch.float16, id="fp16"), pytest.param(torch.bfloat16, id="bf16")]

quick = settings(
    max_examples=8 if INTERPRETED or torch.cuda.is_available() else 25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
any_lengths = st.lists(st.sampled_from([0, 1, 2, 3, 7, 16, 33, 70]), max_size=5)


def sequences(form, lengths, dim, name="x"):
    """A layer's arguments. Masks have holes, and NaN lies under them."""
    lengths = torch.tensor(lengths, dtype=torch.int64)
    offsets, size = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]), int(lengths.sum())
    longest = max(lengths.tolist(), default=0)
    if form == "packed":
        return {name: torch.randn(size, dim), "offsets": offsets}
    if form == "gathered":
        values = torch.cat([torch.randn(5, dim), torch.full((1, dim), torch.nan)])
        return {name: Rows(values, torch.randint(5, (size,)), offsets)}
    if form == "full":
        return {name: torch.randn(len(lengths), longest, dim)}
    mask = torch.rand(len(lengths), longest + 3).argsort(1) < lengths[:, None]
    return {name: torch.randn(*mask.shape, dim).masked_fill(~mask[..., None], torch.nan), "mask": mask}


def positions(arguments, name="keys"):
    """The shape of what has one entry for each position."""
    x = arguments[name]
    return (x.size,) if isinstance(x, Rows) else tuple(x.shape[:-1])
