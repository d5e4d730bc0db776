"""format_1/run was written by fastrec 0.1.0. Every later release must read it, so it is never regenerated."""

import shutil
from pathlib import Path

import pytest

from fastrec.training import Run
from fastrec.training.naml import Recommender
from tests.support.cli import fastrec

STORED = Path(__file__).parent / "format_1"


def test_a_format_1_run_gives_the_scores_that_it_gave():
    scores = Recommender(STORED / "run", STORED / "data", device="cpu").score(["A", "B"], ["A", "B", "C"])
    assert scores == pytest.approx([0.1564829, 0.0007463, 0.1733193], abs=1e-6)


def test_a_format_1_run_resumes(tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    options = "--dim", 3, "--filters", 4, "--hidden", 2, "--lr", 0.03, "--epochs", 4, "--resume"
    assert fastrec("train", "naml", "--data", STORED / "data", "--out", run, *options).code == 0
    assert [record["step"] for record in Run.open(run).history] == [1, 2, 3, 4]
