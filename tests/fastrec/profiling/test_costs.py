from functools import partial

import numpy as np
import pytest
import torch

from fastrec import profile
from fastrec.benchmarks.memory import peak_bytes
from fastrec.data.events import EventLog, synthetic_log
from fastrec.models.din import DinOptions
from fastrec.profiling import meter, room
from fastrec.profiling.contenders import make_contenders, typical_batches
from fastrec.profiling.costs import FASTREC_DIN, FASTREC_DINMP, NAMES, PADDED_DIN
from fastrec.profiling.padded import PaddedDIN
from fastrec.profiling.sampling import Drawn
from fastrec.profiling.stages import STAGES, staged_step
from fastrec.training import Runtime

BRIEFLY = {"seconds": 0, "batch_size": 16, "device": "cpu"}
ROWS = np.arange(0, 480, 15)


@pytest.fixture(scope="module")
def log():
    return synthetic_log(users=20, items=200, categories=20, mean_history=40)


def contenders_of(log, last=None):
    drawn = Drawn.of(log, np.random.default_rng(0))
    return [each.reading(last) for each in make_contenders(log, drawn, DinOptions.of("dinmp"), Runtime(), 0)]


def with_labels_and_a_feature(log):
    rows = log.samples
    features = {"shop": rows.item % 3}
    return EventLog.from_arrays(rows.user, rows.item, rows.time, label=rows.item % 4 > 0, features=features)


@pytest.mark.parametrize(("last", "change"), [(20, None), (None, None), (None, with_labels_and_a_feature)])
def test_the_baseline_is_the_same_model(log, last, change):
    results = []
    for contender in contenders_of(change(log) if change else log, last)[:2]:
        logits = contender.model(contender.batch(ROWS))
        logits.square().sum().backward()
        gradients = {name: value.grad.to_dense() for name, value in contender.model.named_parameters()}
        results.append({"logits": logits, **gradients})
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


def test_a_staged_step_gives_the_optimiser_the_same_gradients(log, monkeypatch):
    for whole, staged in zip(contenders_of(log), contenders_of(log), strict=True):
        for contender in whole, staged:
            monkeypatch.setattr(contender.stepper.optimizer, "step", lambda: None)
        whole.step(ROWS)
        assert tuple(staged_step(staged, ROWS)) == STAGES
        gradients = ([value.grad.to_dense() for value in each.model.parameters()] for each in (whole, staged))
        torch.testing.assert_close(*gradients)


def test_the_whole_history_is_every_event_for_din_and_every_item_for_dinmp(log):
    padded, din, dinmp = (contender.batch(ROWS) for contender in contenders_of(log))
    start, stop = log.cuts(log.samples.user[ROWS], log.samples.time[ROWS])
    assert padded.mask.sum(1).tolist() == din.offsets.diff().tolist() == (stop - start).tolist()
    assert dinmp.offsets.diff().tolist() == [len(set(log.item[a:b])) for a, b in zip(start, stop, strict=True)]


def test_the_memory_estimate_is_above_the_baselines_peak_and_near_it(log):
    padded = contenders_of(log)[0]
    row = ROWS[padded.keys(ROWS).argmax()]
    padded.step(ROWS), padded.score(row, np.arange(50))  # the first calls load kernels and make the moments
    step = peak_bytes(partial(padded.step, ROWS), torch.device("cpu"))
    request = peak_bytes(partial(padded.score, row, np.arange(50)), torch.device("cpu"))
    assert step < padded.bytes_needed(padded.positions(ROWS), 2, training=True) < 2 * step
    assert request < padded.bytes_needed(padded.positions(np.array([row])), 50, training=False) < 2 * request


def test_typical_batches_differ_and_have_the_logs_mean_length():
    lengths = np.sort(np.random.default_rng(0).lognormal(5, 1, 100_000))
    batches = typical_batches(np.arange(len(lengths)), 256, np.random.default_rng(0))
    assert len(np.unique(batches)) == 256 * len(batches)
    assert [lengths[rows].mean() for rows in batches] == pytest.approx([lengths.mean()] * len(batches), rel=0.02)


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", "fp32"), ("cpu", "bf16"), pytest.param("cuda", "bf16", marks=pytest.mark.gpu)]
)
def test_every_model_is_measured_at_every_length(log, device, dtype):
    state = torch.get_rng_state()
    with torch.no_grad():
        measured = profile(log, **BRIEFLY | {"device": device}, dtype=dtype).costs
    assert torch.equal(torch.get_rng_state(), state)
    assert measured.mismatch is None
    assert [(cost.last, cost.model) for cost in measured.points] == [(n, m) for n in (20, 50, None) for m in NAMES]
    for cost in measured.points:
        assert cost.samples_per_second == pytest.approx(16 / cost.step_seconds)
        assert cost.requests == 4 and 0 < cost.latency_median_seconds <= cost.latency_p99_seconds
    assert [(cost.last, cost.batch_size) for cost in measured.as_trained] == [(50, 32), (50, 32), (None, 32)]
    peaks = [measured.of(*point).peak_bytes for point in ((PADDED_DIN, 20), (PADDED_DIN, None), (FASTREC_DIN, None))]
    assert peaks[0] < peaks[1] > peaks[2] > 0
    assert tuple(measured.of(FASTREC_DINMP, None).stage_seconds) == STAGES


def test_a_baseline_that_would_not_fit_is_reported_and_never_run(log, monkeypatch, tmp_path):
    widths, lookup = [], PaddedDIN.lookup
    monkeypatch.setattr(PaddedDIN, "lookup", lambda self, batch: widths.append(batch.mask.shape) or lookup(self, batch))
    found = profile(log, **BRIEFLY, memory_gb=0.003)
    assert max(width for samples, width in widths if samples > 1) == 20
    refused = found.costs.of(PADDED_DIN, None)
    assert refused.training_not_run.startswith("would not fit") and refused.samples_per_second is None
    assert found.costs.of(FASTREC_DINMP, None).samples_per_second > 0
    found.write_html(tmp_path / "page.html")
    assert "would not fit" in str(found) and "would not fit" in (tmp_path / "page.html").read_text("utf-8")


def test_long_histories_get_smaller_batches_and_slow_steps_are_not_run(log, monkeypatch):
    monkeypatch.setitem(meter.MOST_KEYS, "cpu", 16 * 4)
    monkeypatch.setattr(meter, "PATIENCE", 1e-12)
    measured = profile(log, **BRIEFLY).costs
    first, last = measured.of(PADDED_DIN, 20), measured.of(PADDED_DIN, None)
    assert (first.training_not_run, first.requests, first.latency_p99_seconds) == (None, 1, None)
    assert last.batch_size <= 4 and last.training_not_run.startswith("too slow")


def test_a_baseline_that_disagrees_is_reported(log, monkeypatch):
    monkeypatch.setattr(PaddedDIN, "combine", lambda self, pooled, lse: (pooled + 1, lse))
    assert "fastrec and PyTorch disagree" in str(profile(log, **BRIEFLY, memory_gb=1e-9))


@pytest.mark.parametrize(("limit", "in_container"), [("5000", True), ("max", False)])
def test_a_containers_limit_bounds_the_free_memory(limit, in_container, tmp_path, monkeypatch):
    for name, text in {"max": limit, "current": "3000", "stat": "anon 2300\ninactive_file 700"}.items():
        (tmp_path / f"memory.{name}").write_text(text + "\n")
    monkeypatch.setattr(room, "CGROUPS", tmp_path)
    free = room.free_bytes(torch.device("cpu"))
    assert (free == 2700) if in_container else (free > 10**6)
