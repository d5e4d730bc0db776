import os
import subprocess
import sys

import pytest

from bench import publishing, shapes, stages, sweeping
from bench.stages import ROOT
from bench.workers import Outcome
from fastrec.benchmarks.case import Setup
from fastrec.benchmarks.cases import select
from fastrec.benchmarks.machine import describe
from fastrec.benchmarks.options import make_setup
from fastrec.benchmarks.results import Report, Target
from fastrec.benchmarks.runner import Effort
from tests.support.results import measured, report, result


def run_python(*arguments, cwd):
    environment = os.environ | {"FASTREC_BACKEND": "reference", "PYTHONPATH": ""}
    run = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_the_gpu_script_rehearses_on_a_cpu_and_can_update_a_file(tmp_path):
    earlier = describe(make_setup("cpu", "bf16"), True) | {"threads": 1}
    kept, replaced = result(measured("fastrec", 7.0), name="cnn-train-real"), result(error="from before")
    report(kept, replaced, **earlier).write(tmp_path / "gpu.json")
    options = "pooling-train-real --device cpu --threads 1 --tiny --stages time --seconds 0 --update --out gpu.json"
    run_python(ROOT / "bench" / "gpu.py", *options.split(), cwd=tmp_path)
    first, second = Report.read(tmp_path / "gpu.json").results
    assert first == kept and second.failure is None and second.speedup("standard") > 0


def test_the_pytest_benchmark_suite_runs():
    pytest.importorskip("pytest_benchmark")
    options = "--case pooling-train-real --device cpu --tiny --benchmark-max-time 0 -p no:cacheprovider"
    assert "3 passed, 1 skipped" in run_python("-m", "pytest", "bench", *options.split(), cwd=ROOT)


def test_a_graph_is_compiled_once_and_a_failure_leaves_out_only_that_baseline(monkeypatch):
    seen = []

    def run_here(jobs, *limits, **options):
        for job in jobs:
            seen.append(job)
            if isinstance(job, stages.TimingJob):
                yield Outcome(job, result(measured("fastrec", 1.0), measured("tuned compiled", None)))
            else:
                yield Outcome(job, error="out of time" if job.contender == "tuned compiled" else None)

    monkeypatch.setattr(stages, "run_jobs", run_here)
    cases = select(["target-train-*-50"], gpu=False)
    warmed = stages.warm(cases, Setup(), Effort(compile=True), False, 2, 60)
    assert [job.contender for job in seen] == ["standard compiled", "tuned compiled"]
    found = list(stages.time_cases(cases, Setup(), Effort(compile=True), None, warmed, 60))
    assert [job.effort.compile for job in seen[2:]] == [{"standard"}] * 2
    assert [each.measurements[1].error for each in found] == ["while compiling: out of time"] * 2


def test_a_stages_command_reports_how_it_ended():
    assert stages.run_python(["-c", "pass"], 600) == "passed"
    assert stages.run_python(["-c", "raise SystemExit(5)"], 600) == "failed with status 5"
    assert stages.run_python(["-c", "import signal; signal.pause()"], 0.1) == "out of time"


def test_the_sweeps_shapes_are_seeded_bounded_and_wide_ranging():
    templates = select(shapes.TEMPLATES[:5], gpu=False)
    draws = [shapes.draw(templates, 0, number) for number in range(300)]
    assert draws[17] == shapes.draw(templates, 0, 17) != shapes.draw(templates, 1, 17)
    sizes = [draw.case.shape for draw in draws]
    assert all(shape["batch"] * shape["length"] * shape["dim"] <= shapes.MAX_ELEMENTS for shape in sizes)
    for name, low, high in ("batch", 1, 6000), ("length", 1, 50_000), ("dim", 8, 900):
        assert min(shape[name] for shape in sizes) == low and max(shape[name] for shape in sizes) > high
    assert {shape["dim"] % 2 for shape in sizes} == {0, 1}
    assert {(draw.threads, draw.case.shape["training"]) for draw in draws} == {(t, m) for t in (1, 2) for m in (0, 1)}


def against(name, ours, theirs, **others):
    return result(measured("fastrec", ours), measured("standard", theirs), name=name, **others)


def test_the_sweep_lists_the_worst_gaps_first():
    results = [
        against("cnn-0", 1.0, 8.0),
        against("cnn-1", 40e-6, 10e-6),  # four times as slow, but within 50 µs
        against("cnn-2", 1.0, 0.5),
        against("pooling-3", 1.05, 1.0),
        against("pooling-4", 1.0, 9.0, error="wrong"),
        against("pooling-5", 1.0, None),
    ]
    names = [each.name for each in sweeping.worst_first(results)]
    assert names == ["pooling-4", "cnn-2", "cnn-1", "pooling-3", "cnn-0"]
    assert sweeping.by_layer(results)[:2] == [
        ["cnn", "3", "1.00×", "0.25×", "1", "0"],
        ["pooling", "2", "0.95×", "0.95×", "0", "1"],
    ]


def test_tables_and_plot_come_from_the_recorded_results(tmp_path):
    tie = against("cnn-train-full", 0.1, 0.104, targets=[Target("speed", 3)])
    tie.measurements.append(measured("standard compiled", 0.102))
    report(tie, result(error="a | b")).write(tmp_path / "cpu.json")
    report(against("cnn-0", 1.0, 8.0), seed=3).write(tmp_path / "sweep.json")
    page = tmp_path / "benchmarks.md"
    page.write_text(f"Before\n{publishing.START}\nstale\n{publishing.END}\nAfter\n")
    publishing.publish(tmp_path, tmp_path)
    text = page.read_text(encoding="utf-8")
    assert "| `cnn-train-full` | 100 ms ± 10% | 1.02× (c) | – | – | 3× standard: missed |" in text
    assert "failed: a \\| b" in text and "| all | 1 | 8.00× | 8.00× | 0 | 0 |" in text
    assert text.startswith("Before\n") and text.endswith("\nAfter\n") and "stale" not in text
    assert "1.02× (tie)" in (tmp_path / "ratios.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "fill"), [("benchmarks.md", publishing.with_tables), ("drop-in.md", publishing.with_gains)]
)
def test_the_docs_show_what_was_recorded(name, fill):
    page = (ROOT / "docs" / name).read_text(encoding="utf-8")
    assert page == fill(page, ROOT / "bench" / "results"), "run python bench/tables.py"
