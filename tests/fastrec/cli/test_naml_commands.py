import inspect
import json
import shutil
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from fastrec.cli.train_naml import train_naml
from fastrec.data.mind import News
from fastrec.training import Run
from fastrec.training.naml import NamlOptions, Recommender
from fastrec.training.naml.commands import DEFAULT_SETTINGS
from tests.support.cli import fastrec
from tests.support.mind import SMALL_MODEL, official_metrics, read_predictions, real_sample, write_mind

TRAIN = "train", "naml", *SMALL_MODEL


@pytest.fixture(scope="module")
def mind(tmp_path_factory):
    return write_mind(tmp_path_factory.mktemp("mind"))


@pytest.fixture(scope="module")
def run(mind, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    result = fastrec(*TRAIN, "--data", mind, "--out", folder, "--epochs", 8, "--history-length", 5)
    assert result.code == 0, result.err
    return folder


def impressions_of(folder):
    for line in (folder / "behaviors.tsv").read_text().splitlines():
        name, _, _, history, shown = line.split("\t")
        yield (
            name,
            history.split(),
            [entry[:-2] for entry in shown.split()],
            [int(entry[-1]) for entry in shown.split()],
        )


def test_training_learns_and_evaluate_agrees_with_the_official_scorer_on_the_predictions(run, mind, tmp_path):
    assert fastrec("predict", run, "--data", mind / "test", "--out", tmp_path / "prediction.txt").code == 0
    ranks = read_predictions(tmp_path / "prediction.txt")
    names, _, _, labels = zip(*impressions_of(mind / "dev"), strict=True)
    assert tuple(ranks) == names
    metrics = json.loads(fastrec("evaluate", run, "--data", mind / "dev", "--json").out)
    assert metrics == pytest.approx(official_metrics(labels, ranks.values()) | {"impressions": 30})
    assert metrics["auc"] == pytest.approx(Run.open(run).history[-1]["auc"], abs=1e-3)
    assert metrics["auc"] > 0.6
    assert f"{metrics['auc']:.4f}" in fastrec("evaluate", run, "--data", mind).out


def test_one_user_from_python_is_ranked_as_by_predict(run, mind, tmp_path):
    fastrec("predict", run, "--data", mind / "dev", "--out", tmp_path / "prediction.txt", "--device", "cpu")
    ranks, recommender = read_predictions(tmp_path / "prediction.txt"), Recommender(run, mind / "dev", device="cpu")
    for name, history, candidates, _ in impressions_of(mind / "dev"):
        assert (np.diff(recommender.score(history, candidates)[np.argsort(ranks[name])]) <= 1e-5).all()


def test_articles_that_training_never_saw(run):
    news = News(["a", "b", "c"], ["c1", "new", ""], ["", "", ""], ["w1 w2", "全新的标题", ""], ["", "w3", ""])
    recommender = Recommender(run, news)
    assert recommender.rank(["a"], ["c", "a"]) == [("a", recommender.score(["a"], ["a"])[0]), ("c", 0)]
    assert np.isfinite(recommender.score(["b"], ["a", "b"])).all()
    assert recommender.score([], ["a", "b"]).tolist() == [0, 0]
    with pytest.raises(ValueError, match="'z' is not among"):
        recommender.score(["z"], ["a"])


def test_a_stopped_run_resumes_to_the_same_weights(run, mind, tmp_path):
    command = *TRAIN, "--data", mind, "--out", tmp_path, "--epochs", 8, "--history-length", 5
    fastrec(*command, "--max-steps", 8)
    assert "Resuming at step 8" in fastrec(*command, "--resume").err
    assert (tmp_path / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()


def test_word_vectors_set_the_width_and_the_first_values(mind, tmp_path):
    (tmp_path / "glove.txt").write_text("w0 1 2 3\n")
    options = "--word-vectors", tmp_path / "glove.txt", "--max-steps", 1, "--per-position-dropout", "--body-length", 0
    assert fastrec(*TRAIN, "--data", mind / "train", "--out", tmp_path / "run", *options).code == 0
    row = 2 + json.loads((tmp_path / "run" / "lexicon.json").read_text())["words"].index("w0")
    assert load_file(tmp_path / "run" / "model.safetensors")["words.weight"][row] == pytest.approx([1, 2, 3], abs=0.03)


def test_with_no_data_it_is_synthetic_and_says_so(tmp_path):
    assert "synthetic" in fastrec(*TRAIN, "--out", tmp_path, "--max-steps", 1, "--dtype", "bf16").err
    result = fastrec("evaluate", tmp_path)
    assert "synthetic" in result.err
    assert "ndcg@10" in result.out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train naml --data {mind} --out {run}", "already holds a run"),
        ("train naml --data {mind} --out {mind} --resume", "is not a run"),
        ("train naml --data {mind} --out {run} --resume", "dim was 12, and is now 300"),
        ("train naml --data {new} --out {new}", "is not a folder"),
        ("train naml --data {run} --out {new}", "must hold train/ and dev/"),
        ("train naml --data {mind}/test --out {new}", "line 1: candidate"),
        ("train naml --out {new} --batch-size 0", "batch size must be positive"),
        ("train naml --out {new} --dropout 1", "dropout must be"),
        ("train naml --out {new} --filters 0", "filters must be"),
        ("train naml --out {new} --device tpu7", "unknown device"),
        ("train naml --out {new} --device cuda:99", "not available"),
        ("train naml --out {new} --dtype fp8", "fp32 or bf16"),
        ("train naml --out {new} --word-vectors {new}", "is not a file"),
        ("train naml --data {new} --out {run}/run.json/a/b", "run.json is not a folder"),
        ("predict {run} --data {new} --out {run}/run.json/a", "run.json is not a folder"),
        ("train naml --data {mind} --out {new} --min-count 9999", "lower --min-count"),
        ("train naml --data {mind} --out {new} --dim 12 --filters 17 --lr 1e30", "lower --lr"),
        ("predict {run} --data {mind} --out {new}.zip", "must end in .txt"),
        ("evaluate {new}", "no such folder"),
        ("evaluate {mind}", "is not a run"),
        ("evaluate {run}", "give --data"),
        ("evaluate {run} --data {mind}/test", "has no label"),
        ("predict {run} --data {mind} --out {mind}/dev/news.tsv", "already exists"),
        ("predict {run} --data {mind} --out {new} --samples x.csv", "--samples does not apply"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(run, mind, tmp_path, command, message):
    result = fastrec(*(word.format(run=run, mind=mind, new=tmp_path / "new") for word in command.split()))
    assert result.code == 1
    assert message in result.err.splitlines()[-1]
    assert not list(tmp_path.glob("new*"))


def test_running_out_of_memory_gets_one_line(mind, tmp_path, monkeypatch):
    monkeypatch.setattr(NamlOptions, "build_model", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    result = fastrec(*TRAIN, "--data", mind, "--out", tmp_path)
    assert result.code == 1
    assert result.err.splitlines()[-1].startswith("Error: out of memory")


def test_resuming_on_other_data_is_refused(run, mind, tmp_path):
    news = shutil.copytree(mind, tmp_path / "mind") / "train" / "news.tsv"
    news.write_text(news.read_text().replace("w0 ", "w1 ", 1))
    assert "data_checksum" in fastrec(*TRAIN, "--data", tmp_path / "mind", "--out", run, "--resume").err


def test_the_command_and_the_python_function_have_the_same_defaults():
    given = {name: parameter.default for name, parameter in inspect.signature(train_naml).parameters.items()}
    defaults = asdict(NamlOptions()) | asdict(DEFAULT_SETTINGS)
    assert defaults | given == given | defaults


def test_help_loads_nothing_heavy():
    script = "import sys, atexit, fastrec.cli as cli; atexit.register(lambda: print(*sys.modules)); cli.main(['-h'])"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "evaluate" in output
    assert not {"torch", "numba", "numpy", "pyarrow", "duckdb", "matplotlib"} & set(output.split())


def test_a_small_model_learns_from_the_real_sample(tmp_path):
    sizes = "--dim", 32, "--filters", 32, "--hidden", 16, "--lr", 0.002
    assert fastrec("train", "naml", "--data", real_sample(), "--out", tmp_path, "--epochs", 1, *sizes).code == 0
    assert Run.open(tmp_path).history[-1]["auc"] > 0.55
