import json
import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from fastrec.training import Run, Settings, train
from tests.support.toy_task import ToyModel, ToyTask

SETTINGS = Settings(epochs=3, batch_size=8, learning_rate=0.05, checkpoint_every=2)  # five steps an epoch


def weights(folder):
    return load_file(folder / "model.safetensors")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_each_epoch_visits_every_sample_once_in_a_new_order(tmp_path):
    task = ToyTask()
    run = train(task, tmp_path, SETTINGS)
    epochs = [[sample for batch in task.seen[start : start + 5] for sample in batch] for start in (0, 5, 10)]
    assert all(sorted(epoch) == list(range(33)) for epoch in epochs)
    assert epochs[0] != epochs[1]
    assert [record["step"] for record in run.history] == [5, 10, 15]
    assert run.history[-1]["loss"] < run.history[0]["loss"] / 2


@pytest.mark.parametrize("die_at_batch", [1, 4, 6, 14])
def test_an_interrupted_run_resumes_to_the_same_result(tmp_path, die_at_batch):
    whole = train(ToyTask(dropout=0.3), tmp_path / "whole", SETTINGS)
    with pytest.raises(KeyboardInterrupt):
        train(ToyTask(dropout=0.3, die_at_batch=die_at_batch), tmp_path / "cut", SETTINGS)
    assert (tmp_path / "cut").exists() == (die_at_batch > 2)  # only a run that has saved something stays
    if die_at_batch > 2:
        (tmp_path / "cut" / ".checkpoint.safetensors.1234abcd.partial").mkdir()
    task = ToyTask(dropout=0.3)
    resumed = train(task, tmp_path / "cut", SETTINGS, resume=True)
    assert 0 <= len(task.seen) - (16 - die_at_batch) <= 1
    assert contents(resumed.path) == contents(whole.path)


def test_a_finished_run_can_be_extended(tmp_path):
    train(ToyTask(dropout=0.3), tmp_path / "whole", SETTINGS)
    train(ToyTask(dropout=0.3), tmp_path / "parts", replace(SETTINGS, max_steps=7))
    train(ToyTask(dropout=0.3), tmp_path / "parts", SETTINGS, resume=True)
    torch.testing.assert_close(weights(tmp_path / "parts"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_a_batch_in_parts_gives_the_same_step(tmp_path):
    train(ToyTask(), tmp_path / "whole", SETTINGS)
    train(ToyTask(in_parts=True), tmp_path / "parts", SETTINGS)
    torch.testing.assert_close(weights(tmp_path / "parts"), weights(tmp_path / "whole"))


def test_the_learning_rate_falls_over_the_last_planned_steps(tmp_path, monkeypatch):
    rates = []
    monkeypatch.setattr("fastrec.training.adam.Adam.step", lambda adam: rates.append(adam.learning_rate))
    train(ToyTask(), tmp_path, replace(SETTINGS, epochs=2, max_steps=9, decay=0.4, learning_rate=1.0))
    assert rates == [1] * 7 + [0.75, 0.5]


def test_a_run_is_neither_overwritten_nor_resumed_with_other_options(tmp_path):
    train(ToyTask(), tmp_path, SETTINGS)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="--resume"):
        train(ToyTask(), tmp_path, SETTINGS)
    with pytest.raises(ValueError, match=r"dropout was 0\.0, and is now 0\.5; seed was 0, and is now 1"):
        train(ToyTask(dropout=0.5), tmp_path, replace(SETTINGS, seed=1), resume=True)
    assert contents(tmp_path) == before


def test_a_run_without_its_checkpoint_is_not_restarted_over_its_weights(tmp_path):
    train(ToyTask(), tmp_path, SETTINGS)
    (tmp_path / "checkpoint.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="cannot be resumed"):
        train(ToyTask(), tmp_path, SETTINGS, resume=True)


def test_the_monitored_metric_chooses_the_weights(tmp_path):
    task, scores = ToyTask(), iter([0.5, 0.9, 0.7])
    task.monitor, task.validate = "auc", lambda model, runtime: {"auc": next(scores)}
    train(task, tmp_path / "best", SETTINGS)
    train(ToyTask(), tmp_path / "two", replace(SETTINGS, epochs=2))
    torch.testing.assert_close(weights(tmp_path / "best"), weights(tmp_path / "two"), rtol=0, atol=0)


def test_a_diverged_run_stops_and_keeps_its_last_checkpoint(tmp_path):
    train(ToyTask(), tmp_path, replace(SETTINGS, epochs=1))
    before, task = contents(tmp_path), ToyTask()
    task.targets[:] = torch.nan
    with pytest.raises(ValueError, match="loss is nan"):
        train(task, tmp_path, SETTINGS, resume=True)
    assert contents(tmp_path) == before


def test_weights_spoiled_by_a_gradient_are_not_saved_although_the_loss_was_finite(tmp_path):
    train(ToyTask(), tmp_path, replace(SETTINGS, epochs=1))
    before, task = contents(tmp_path), ToyTask()
    task.loss = lambda model, batch: (0 * model(batch[0])).sqrt().mean()
    with pytest.raises(ValueError, match="a weight is nan by step 6"):
        train(task, tmp_path, SETTINGS, resume=True)
    assert contents(tmp_path) == before


def test_an_undefined_metric_is_null_in_the_history(tmp_path):
    task = ToyTask()
    task.validate = lambda model, runtime: {"auc": math.nan}
    assert math.isnan(train(task, tmp_path, replace(SETTINGS, max_steps=1)).history[0]["auc"])
    assert json.loads((tmp_path / "history.json").read_text())[0]["auc"] is None


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("run.json", lambda data: data[:20], "damaged"),
        ("run.json", lambda data: b"[]", "does not describe"),
        ("run.json", lambda data: json.dumps(json.loads(data) | {"version": 99}).encode(), "upgrade fastrec"),
        ("model.safetensors", lambda data: data[:-10], "damaged"),
    ],
)
def test_a_damaged_or_newer_run_is_named(tmp_path, name, damage, message):
    train(ToyTask(), tmp_path, replace(SETTINGS, max_steps=1))
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        Run.open(tmp_path).load_weights(ToyModel(0.0))
