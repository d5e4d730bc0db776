"""Starts two real processes on loopback, and compares run folders."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from fastrec.training import Run
from tests.support.processes import ROOT

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def torchrun(*arguments):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = {
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",  # each rank would want a card of its own
    }
    return subprocess.run(
        [sys.executable, *launcher, *rendezvous, "-m", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=900,
    )


def assert_same_run(left, right, tolerance):
    weights = (load_file(folder / "model.safetensors") for folder in (left, right))
    torch.testing.assert_close(*weights, rtol=tolerance, atol=tolerance)
    assert Run.open(left).history == [pytest.approx(record, abs=tolerance) for record in Run.open(right).history]
