"""Two real processes on loopback."""

import json

from fastrec.training import Run, Settings, train
from tests.support.cli import fastrec
from tests.support.mind import SMALL_MODEL, write_mind
from tests.support.ranks import assert_same_run, torchrun
from tests.support.toy_task import ToyTask

# 33 samples in steps of 8 end each epoch with one sample, so one rank has none.
SETTINGS = {"epochs": 3, "batch_size": 4, "learning_rate": 0.05, "checkpoint_every": 3}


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

    naml = "train", "naml", "--data", write_mind(tmp_path / "mind"), *SMALL_MODEL, "--dropout", 0, "--epochs", 1
    assert fastrec(*naml, "--batch-size", 30, "--out", tmp_path / "naml-one").code == 0
    naml_on_two = *naml, "--batch-size", 15, "--out", tmp_path / "naml-two"
    second = torchrun("tests.support.toy_task", json.dumps([job("killed", 0.3)]), *naml_on_two)
    assert second.returncode == 0, second.stderr
    assert second.stderr.count("Resuming at step 6 of 15") == 1
    assert_same_run(tmp_path / "killed", tmp_path / "whole", 0)
    assert_same_run(tmp_path / "naml-two", tmp_path / "naml-one", 2e-3)
