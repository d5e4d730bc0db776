import os
import subprocess
import sys

import pytest

from bench import stages
from bench.stages import ROOT
from bench.workers import Outcome
from fastrec.benchmarks.case import Setup
from fastrec.benchmarks.cases import select
from fastrec.benchmarks.machine import describe
from fastrec.benchmarks.options import make_setup
from fastrec.benchmarks.results import Report
from fastrec.benchmarks.runner import Effort
from tests.support.results import measured, report, result


def run_python(*arguments, cwd):
    environment = os.environ | {"FASTREC_BACKEND": "reference", "PYTHONPATH": ""}
    run = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True, timeout=900
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_the_gpu_script_rehearses_on_a_cpu_and_can_update_a_file(tmp_path):
    earlier = describe(make_setup("cpu", "bf16"), True) | {"threads": 1, "checks": {"tests": "passed"}}
    kept, replaced = result(measured("fastrec", 7.0), name="cnn-train-real"), result(error="from before")
    report(kept, replaced, **earlier).write(tmp_path / "gpu.json")
    options = "pooling-train-real --device cpu --threads 1 --tiny --stages time --seconds 0 --update --out gpu.json"
    run_python(ROOT / "bench" / "gpu.py", *options.split(), cwd=tmp_path)
    updated = Report.read(tmp_path / "gpu.json")
    first, second = updated.results
    assert updated.environment["checks"] == {"tests": "passed"}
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


@pytest.mark.parametrize(
    ("code", "seconds", "ending"),
    [
        ("pass", 600, "passed"),
        ("raise SystemExit(5)", 600, "failed with status 5"),
        ("import signal; signal.pause()", 0.1, "out of time"),
    ],
)
def test_a_stages_command_reports_how_it_ended(code, seconds, ending):
    with stages.running_python(["-c", code]) as finish:
        assert finish(seconds) == ending
