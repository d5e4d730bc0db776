"""Two real processes on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fastrec.training import Run, Settings, train
from tests.support.cli import fastrec
from tests.support.mind import SMALL_MODEL, write_mind
from tests.support.toy_task import ToyTask

ROOT = Path(__file__).parents[3]
# 33 samples in steps of 8 end each epoch with one sample, so one rank has none.
SETTINGS = {"epochs": 3, "batch_size": 4, "learning_rate": 0.05, "checkpoint_every": 3}


def torchrun(*arguments):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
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


def test_two_ranks_match_one_with_twice_the_batch_and_resume_after_a_kill(tmp_path):
    def job(name, dropout, **extra):
        return {"out": str(tmp_path / name), "dropout": dropout, "settings": SETTINGS, **extra}

    jobs = [job("two", 0.0), job("parts", 0.0, in_parts=True), job("whole", 0.3), job("killed", 0.3, die_at_batch=8)]
    first = torchrun("tests.support.toy_task", json.dumps(jobs))
    assert first.returncode != 0
    assert [record["step"] for record in Run.open(tmp_path / "killed").history] == [5], first.stderr

    train(ToyTask(), tmp_path / "one", Settings(**SETTINGS | {"batch_size": 8}))
    assert_same_run(tmp_path / "two", tmp_path / "one", 1e-5)
    assert_same_run(tmp_path / "parts", tmp_path / "one", 1e-5)
    assert Run.open(tmp_path / "two").history[-1]["count"] == 33

    second = torchrun("tests.support.toy_task", json.dumps([job("killed", 0.3)]))
    assert second.returncode == 0, second.stderr
    assert second.stderr.count("Resuming at step 6 of 15") == 1
    assert_same_run(tmp_path / "killed", tmp_path / "whole", 0)


def test_naml_on_two_ranks_matches_one(tmp_path):
    command = "train", "naml", "--data", write_mind(tmp_path / "mind"), *SMALL_MODEL, "--dropout", 0, "--epochs", 1
    assert fastrec(*command, "--batch-size", 30, "--out", tmp_path / "one").code == 0
    result = torchrun("fastrec", *command, "--batch-size", 15, "--out", tmp_path / "two")
    assert result.returncode == 0, result.stderr
    assert_same_run(tmp_path / "two", tmp_path / "one", 2e-3)
