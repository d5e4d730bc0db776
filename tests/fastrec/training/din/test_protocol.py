import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from fastrec.data.events import DAY, EventLog, synthetic_log
from fastrec.models.din import DinOptions
from fastrec.training import Runtime, Settings, Stepper, train
from fastrec.training.din import DinTask, Recommender, chunks, evaluate, recommender, train_din
from fastrec.training.din.metrics import click_metrics
from fastrec.training.din.periods import Periods
from fastrec.training.step import Parts
from tests.support.din_logs import SMALL, START, log_of, random_events

EVENTS = random_events(150, items=25)
LOG = log_of(EVENTS)
QUICK = settings(derandomize=True, deadline=None, max_examples=25)
CANDIDATES = [f"i{number}" for number in range(25)] + ["new", "never"]


@pytest.fixture(scope="module", params=["din", "edin", "dinmp"])
def run(request, tmp_path_factory):
    options = DinOptions.of(request.param, **SMALL)
    return train_din(
        LOG, tmp_path_factory.mktemp("din") / "run", options, Settings(epochs=3, batch_size=16, learning_rate=0.02)
    )


later_events = st.tuples(
    st.sampled_from(["u0", "u1", "stranger"]),
    st.sampled_from(CANDIDATES[:-1]),
    st.sampled_from([0, 0, 1, DAY]),
    st.sampled_from(["a", "b", "novel", "unknown"]),
)


@QUICK
@given(half_days=st.integers(1, 80), added=st.lists(later_events, max_size=8), keep_every=st.sampled_from([1, 2, 999]))
def test_no_event_at_or_after_a_time_changes_a_prediction_at_it(run, half_days, added, keep_every):
    time = START + half_days * DAY // 2
    past, future = [event for event in EVENTS if event[2] < time], [event for event in EVENTS if event[2] >= time]
    changed = past + future[::keep_every] + [(user, item, time + wait, kind) for user, item, wait, kind in added]
    before, after = (Recommender.open(run, log) for log in (LOG, log_of(changed)))
    for user, categories in ("u0", None), ("stranger", None), ("u1", ["a", "novel", "d"] * 9):
        scores = (each.score(user, CANDIDATES, time, categories) for each in (before, after))
        np.testing.assert_allclose(*scores, atol=1e-6)


def test_an_event_a_microsecond_earlier_does_change_it(run):
    time = START + 20 * DAY
    logs = LOG, log_of([*EVENTS, ("u0", "i3", time - 1, "d")])
    before, after = (Recommender.open(run, log).score("u0", CANDIDATES, time) for log in logs)
    assert np.abs(before - after).max() > 1e-4


def test_one_users_candidates_score_as_rows_do(run, monkeypatch):
    served, time, count = Recommender.open(run, LOG), START + 30 * DAY, len(CANDIDATES)
    rows = served.score_rows(["u1"] * count, CANDIDATES, [time] * count)
    assert len(set(rows)) > 20
    np.testing.assert_allclose(served.score("u1", CANDIDATES, np.datetime64(time, "us")), rows, atol=1e-6)
    monkeypatch.setattr(recommender, "CANDIDATES_PER_CALL", 4)
    np.testing.assert_allclose(served.score("u1", CANDIDATES, time), rows, atol=1e-6)
    assert served.score("u1", [], time).shape == served.score_rows([], [], []).shape == (0,)
    with pytest.raises(ValueError, match="users has 1 values"):
        served.score_rows(["u1"], CANDIDATES, [time] * count)
    with pytest.raises(ValueError, match="features"):
        served.score("u1", CANDIDATES, time, features={"shop": 1})


def test_periods_follow_time_and_keep_equal_times_together():
    periods, times = Periods.fit(LOG), LOG.samples.time
    train, validation, test = (times[periods.rows(LOG, name)] for name in ("train", "validation", "test"))
    assert train.max() < validation.min() <= validation.max() < test.min()
    assert len(train) + len(validation) + len(test) == len(periods.rows(LOG, "all")) == len(LOG)
    assert (len(train) / len(LOG), len(test) / len(LOG)) == pytest.approx((0.8, 0.1), abs=0.03)
    with pytest.raises(ValueError, match="none to train on"):
        Periods.fit(log_of([("u", f"i{number}", START, "a") for number in range(5)]))


def test_training_sees_no_later_item_and_does_not_reject_negatives_from_the_history():
    late = [("u0", f"late{number}", START + 50 * DAY + number, "late") for number in range(20)]
    task = DinTask(log_of(EVENTS + late), DinOptions.of("edin"))
    assert task.tables.items.encode(["late0"]) == task.tables.categories.encode(["late"]) == -1
    first, again, other = (task.batch(np.arange(task.samples), seed) for seed in (1, 1, 2))
    assert first.labels.tolist() == [[1, 0]] * task.samples
    assert first.item_rows.min() > 0
    assert first.item_rows.equal(again.item_rows)
    assert not first.item_rows.equal(other.item_rows)
    assert (first.same_item % 2).sum() > task.samples / 5


@QUICK
@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans(), st.integers(0, 3)), min_size=1, max_size=40))
def test_metrics_agree_with_scikit_learn(rows):
    logits, labels, users = map(np.array, zip(*rows, strict=True))
    mixed = [users == user for user in set(users) if len(set(labels[users == user])) == 2]
    aucs = [roc_auc_score(labels[own], logits[own]) for own in mixed]
    expected = {
        "auc": roc_auc_score(labels, logits) if len(set(labels)) == 2 else np.nan,
        "user_auc": np.average(aucs, weights=[own.sum() for own in mixed]) if mixed else np.nan,
        "log_loss": log_loss(labels, 1 / (1 + np.exp(-logits)), labels=[False, True]),
    }
    assert click_metrics(logits.astype(np.float32), labels, users) == pytest.approx(expected, nan_ok=True)


def test_a_batch_in_parts_has_the_whole_batchs_gradient():
    task = DinTask(LOG, DinOptions.of("dinmp", **SMALL))

    def gradients(kind):
        torch.manual_seed(0)
        stepper, batch = Stepper(task.build_model(), task.loss, 0.01), task.batch(np.arange(50), 0)
        assert isinstance(batch, kind)
        stepper(batch)
        return {name: moments[0] for name, moments in stepper.optimizer.moments.items()}

    whole = gradients(tuple)
    task.key_budget = 100
    torch.testing.assert_close(gradients(Parts), whole, rtol=1e-3, atol=1e-8)


def test_the_budget_shrinks_wherever_hidden_layers_are_stored(monkeypatch):
    def budget(dtype=torch.float32, **options):
        return chunks.key_budget(DinOptions.of("dinmp", **options), 2, Runtime(dtype=dtype))

    fused, stored = budget(), budget(activation="dice")
    assert stored < fused / 5 and budget(hidden=(300,)) < stored
    monkeypatch.setattr(chunks, "choose", lambda device, dtype: "triton")
    assert (budget(torch.bfloat16), budget(torch.float32)) == (fused, stored)


def test_opening_a_run_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    Recommender.open(Path(__file__).with_name("run_format_1"), LOG)
    assert torch.equal(torch.get_rng_state(), before)


def test_chunks_respect_both_limits_and_keep_a_long_history_whole():
    found = chunks.chunks(np.array([4, 4, 4, 50, 0, 0, 0, 0, 1]), 10, 3)
    assert [(part.start, part.stop) for part in found] == [(0, 2), (2, 3), (3, 4), (4, 7), (7, 9)]


def test_one_history_of_a_million_events_trains_and_predicts(tmp_path):
    item = np.random.default_rng(0).integers(0, 30_000, 10**6)
    log = EventLog.from_arrays(np.zeros_like(item), item, START + np.arange(10**6) * 10**7, item % 20)
    task = DinTask(log, DinOptions.of("dinmp", **SMALL), validation_samples=2)
    assert isinstance(task.batch(np.arange(512) + 500_000, 0), Parts)
    run = train(task, tmp_path / "run", Settings(batch_size=2, max_steps=2))
    scores = Recommender.open(run, log).score(0, [1, 2], START + 200 * DAY)
    assert 0 < scores.min() < scores.max() < 1


@pytest.mark.parametrize("labelled", [False, True])
def test_dinmp_learns_the_synthetic_logs_signal(tmp_path, labelled):
    log = synthetic_log(users=150, items=600, categories=20, mean_history=30, labelled=labelled)
    run = train_din(
        log, tmp_path / "run", DinOptions.of("dinmp", hidden=(12, 6)), Settings(batch_size=64, learning_rate=3e-3)
    )
    assert evaluate(run, log)["auc"] > 0.7


def test_a_run_of_format_1_gives_the_scores_that_it_gave_then():
    """Never regenerate it: it holds the buckets, the order of the pools and the files to what users have stored."""
    folder = Path(__file__).parent / "run_format_1"
    then = json.loads((folder / "scores.json").read_text())
    scores = Recommender.open(folder, log_of(then["events"])).score(*then["sample"])
    assert scores.tolist() == pytest.approx(then["scores"], abs=1e-5)
