import csv
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from fastrec.data.events import DAY, EventLog
from fastrec.training import Run
from fastrec.training.din import DEFAULT_SETTINGS, Recommender
from tests.support.cli import fastrec
from tests.support.din_logs import START, random_events
from tests.support.ranks import assert_same_run, torchrun

SMALL_MODEL = "--item-dim", 5, "--category-dim", 3, "--hidden", "12,6", "--head", 10, "--epochs", 2
COLUMNS = "--user", "who", "--item", "what", "--time", "when", "--category", "kind"
EVENTS = random_events(200)
LATER = str(np.datetime64(START + 50 * DAY, "us").astype("datetime64[s]"))


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def succeed(*arguments):
    result = fastrec(*arguments)
    assert result.code == 0, result.err
    return result


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """A row is clicked exactly when its slot is `top`."""
    slots = np.random.default_rng(0).choice(["top", "side"], len(EVENTS))
    rows = [
        (user, item, np.datetime64(time, "us"), category, slot, int(slot == "top"))
        for (user, item, time, category), slot in zip(EVENTS, slots, strict=True)
    ]
    header = "who", "what", "when", "kind", "slot", "click"
    return write_csv(tmp_path_factory.mktemp("log") / "log.csv", [header, *rows])


@pytest.fixture(scope="module")
def run(log):
    succeed("train", "dinmp", "--data", log, *COLUMNS, *SMALL_MODEL, "--batch-size", 32, "--out", log.parent / "run")
    return log.parent / "run"


def test_evaluate_remembers_the_columns_and_the_periods(run, log, tmp_path):
    def metrics(data, *extra):
        return json.loads(succeed("evaluate", run, "--data", data, "--json", *extra).out)

    assert metrics(log).keys() == {"auc", "user_auc", "log_loss", "samples"}
    assert metrics(log, "--period", "validation")["auc"] == max(record["auc"] for record in Run.open(run).history)
    assert metrics(log, "--period", "all")["samples"] == len(EVENTS)
    succeed("prepare", log, *COLUMNS, "--out", tmp_path / "store")
    renamed = write_csv(tmp_path / "renamed.csv", [["user", *read_csv(log)[0][1:]], *read_csv(log)[:0:-1]])
    assert metrics(log) == metrics(tmp_path / "store") == metrics(renamed, "--user", "user")


def test_predict_keeps_the_rows_and_scores_unseen_ids(run, log, tmp_path):
    rows = [["u1", "i3", LATER, "007"], ["nobody", "i3", LATER, 'a "b", c'], ["u1", "-4x_Z", LATER, "-1e+5"]]
    rows += [["", "i3", LATER, "=1+1"], ["u0", "i3", LATER, "@SUM(A1)"]]
    samples = write_csv(tmp_path / "samples.csv", [["who", "what", "when", "note"], *rows])
    result = succeed("predict", run, "--data", log, "--samples", samples, "--out", tmp_path / "out.csv")
    assert "2 of users not in the log, 1 of items new" in result.err
    assert "as formulas: 2." in result.err
    header, *written = read_csv(tmp_path / "out.csv")
    assert header == ["who", "what", "when", "note", "score"]
    assert [row[:4] for row in written] == rows[:3] + [[*row[:3], f"'{row[3]}"] for row in rows[3:]]
    served = Recommender.open(run, EventLog.read(log, "who", "what", "when", "kind"))
    expected = [served.score(user, [item], np.datetime64(LATER))[0] for user, item, _, _ in rows]
    assert [float(row[4]) for row in written] == pytest.approx(expected, abs=1e-6)
    succeed("predict", run, "--data", log, "--samples", samples, "--out", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["note"].to_pylist() == [row[3] for row in rows]


def test_labels_and_features_reach_the_model(log, tmp_path):
    out, store, columns = tmp_path / "run", tmp_path / "store", (*COLUMNS, "--label", "click", "--feature", "slot")
    succeed("prepare", log, *columns, "--out", store)
    succeed("train", "edin", "--data", store, *SMALL_MODEL, "--batch-size", 8, "--lr", 0.02, "--out", out)
    assert json.loads(succeed("evaluate", out, "--data", log, "--label", "click", "--json").out)["auc"] == 1
    assert "give --label" in fastrec("evaluate", out, "--data", log).err
    rows = [["who", "what", "when", "slot"]] + [["u0", "i1", LATER, slot] for slot in ("top", "side", "new")]
    samples = write_csv(tmp_path / "samples.csv", rows)
    succeed("predict", out, "--data", store, "--samples", samples, "--out", tmp_path / "out.csv")
    top, side, new = (float(row[-1]) for row in read_csv(tmp_path / "out.csv")[1:])
    assert top > new > side


def test_model_options_and_an_items_file_reach_the_run(log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv(tmp_path / "items.csv", [["what", "shelf"], *([f"i{n}", f"s{n % 3}"] for n in range(12))])
    (tmp_path / "groups.json").write_text('{"cold": ["s0", "s2"]}')
    data = "--data", log, *COLUMNS[:6], "--items", "items.csv", "--category", "shelf"
    model = "--preset", "paper", "--mass", "--time-edges", "12h, 1.5w", "--category-groups", "groups.json"
    succeed("train", "dinmp", *data, *model, "--combine", "attention", "--activation", "dice", "--out", "run")
    options = Run.open("run").config["options"]
    assert (options["match"], options["mass"], options["combine"]) == (False, True, "attention")
    assert (options["time_edges"], options["category_groups"]) == ([DAY // 2, DAY * 21 // 2], [["s0", "s2"]])
    monkeypatch.chdir(log.parent)
    succeed("evaluate", tmp_path / "run", "--data", log)


def test_without_data_the_log_is_synthetic_and_says_so(tmp_path):
    out = tmp_path / "run"
    assert "synthetic" in succeed("train", "din", "--last", 2, "--max-steps", 1, "--out", out).err
    assert "synthetic" in succeed("predict", out, "--out", tmp_path / "out.csv").err
    assert f"{len(read_csv(tmp_path / 'out.csv')) - 1}\n" in succeed("evaluate", out).out
    training = Run.open(out).training
    defaults = DEFAULT_SETTINGS.batch_size, DEFAULT_SETTINGS.learning_rate, DEFAULT_SETTINGS.decay
    assert (training["total_batch_size"], training["learning_rate"], training["decay"]) == defaults


def test_a_stopped_run_resumes_exactly_and_refuses_other_data(run, log, tmp_path):
    command = "train", "dinmp", *COLUMNS, *SMALL_MODEL, "--batch-size", 32, "--out", tmp_path / "run"
    succeed(*command, "--data", log, "--max-steps", 5)
    other = write_csv(tmp_path / "other.csv", read_csv(log)[:-1])
    assert "cannot resume" in fastrec(*command, "--data", other, "--resume").err
    succeed(*command, "--data", log, "--resume")
    assert_same_run(tmp_path / "run", run, 0)


def test_two_ranks_match_one(run, log, tmp_path):
    command = "train", "dinmp", "--data", log, *COLUMNS, *SMALL_MODEL, "--batch-size", 16
    result = torchrun("fastrec", *command, "--out", tmp_path / "two")
    assert result.returncode == 0, result.stderr
    assert_same_run(tmp_path / "two", run, 1e-4)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train din --data {log} --out {new}", "user"),
        ("train din --user who --out {new}", "need --data"),
        ("train din --windows nested --out {new}", "dinmp only"),
        ("train dinmp --hidden 80x40 --out {new}", "such as 80,40"),
        ("train dinmp --category-groups {log} --out {new}", "must hold JSON"),
        ("train dinmp --out {run}", "--resume"),
        ("evaluate {run}", "give --data"),
        ("evaluate {run} --data {log} --period dev", "unknown period"),
        ("evaluate {run} --data {early}", "--period all"),
        ("evaluate {broken} --data {log}", "tables.arrow"),
        ("predict {run} --data {log} --out {new}.csv", "give --samples"),
        ("predict {run} --data {log} --samples {early} --out {new}.csv", "named 'score'"),
        ("predict {run} --data {log} --samples {log} --out {new}.xlsx", "must end in one of .csv"),
        ("predict {run} --data {log} --samples {log} --out -", "must end in one of .csv"),
        ("predict {run} --data {early} --samples {log} --out {early} --overwrite", "the log itself"),
        ("train din --out {run} --resume", "as din: it holds a dinmp model"),
        ("train din --data {run} --out {new}", ".safetensors files are not read"),
        ("train din --data {early} --user 0 --item 1 --time 2 --out {new}", "all names with --columns"),
        ("train dinmp --category-groups a,b --out {new}", "a number or a JSON file"),
    ],
)
def test_a_mistake_gets_a_message_and_writes_nothing(run, log, tmp_path, command, message):
    rows = [["who", "what", "when", "kind", "score"], ["u0", "i1", "2001-02-03", "a", 1]]
    early, broken = write_csv(tmp_path / "early.csv", rows), shutil.copytree(run, tmp_path / "broken")
    (broken / "tables.arrow").unlink()
    paths = {"run": run, "log": log, "new": tmp_path / "new", "early": early, "broken": broken}
    result = fastrec(*(word.format(**paths) for word in command.split()))
    assert result.code == 1
    assert message in result.err.rpartition("Error: ")[2]
    assert not list(tmp_path.glob("new*"))
