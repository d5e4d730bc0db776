import subprocess
import sys
from xml.etree import ElementTree

import pytest

from fastrec import backend
from fastrec.benchmarks.results import Report
from tests.support.cli import fastrec

QUICK = "--tiny", "--seconds", 0, "--rounds", 1, "--device", "cpu", "--default-allocator"


@pytest.fixture(autouse=True)
def without_kernels():
    with backend("reference"):
        yield


def test_a_run_prints_and_writes_every_baseline(tmp_path):
    files = "--json", tmp_path / "run.json", "--plot", tmp_path / "run.svg"
    run = fastrec("bench", "target-train-real-50", "--shape", "hidden=12,6", "--profile", *files, *QUICK)
    assert run.code == 0
    for expected in "hidden=12,6", "keys/s", "Baselines that ran: standard, tuned, reference.", "all operations":
        assert expected in run.out
    assert "torch.compile did not run" in run.out
    (result,) = Report.read(tmp_path / "run.json").results
    assert result.speedup("tuned") > 0 and result.memory_share("standard") > 0
    assert ElementTree.parse(tmp_path / "run.svg").getroot().tag.endswith("svg")


def test_a_failing_case_is_reported_and_the_others_are_kept(tmp_path):
    cases = "target-infer-real-50", "dinmp-serve", "--shape", "activation=bent"
    run = fastrec("bench", *cases, "--json", tmp_path / "run.json", *QUICK)
    assert run.code == 1 and "FAILED: ValueError: unknown activation 'bent'" in run.out
    assert [bool(result.failure) for result in Report.read(tmp_path / "run.json").results] == [True, False]


def test_the_list_shows_sizes():
    assert "batch=1760 length=50 dim=400 hidden=200" in fastrec("bench", "--list", "--device", "cpu").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["polling"], "no case matches 'polling'"),
        (["pooling", "--shape", "width=3"], "--shape takes NAME=VALUE with one of batch, dim"),
        (["pooling", "--shape", "batch=0"], "batch must be one whole number, at least 1"),
        (["pooling", "--shape", "hidden=8,4"], "in pooling-train-real, hidden must be one whole number"),
        (["pooling", "--shape", "fill=35"], "fill must be a number from 0 to 1"),
        (["pooling", "--shape", "training=maybe"], "training must be true or false"),
        (["--dtype", "int8"], "dtype must be fp32, bf16 or fp16"),
        (["--dtype", "fp32", "--autocast"], "--autocast needs"),
        (["--baselines", "eager"], "--baselines takes all, none"),
        (["--plot", "ratios.doc"], "must end in .svg, .png, .pdf"),
        (["--plot", f"{__file__}/ratios.svg"], "cannot be written"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(arguments, message):
    run = fastrec("bench", *arguments, *QUICK)
    assert (run.code, run.out) == (1, "")
    assert message in run.err


def test_json_replaces_nothing_but_earlier_results(tmp_path):
    (tmp_path / "mine.json").write_text('{"precious": true}')
    run = fastrec("bench", "pooling", "--json", tmp_path / "mine.json", *QUICK)
    assert (run.code, run.out) == (1, "") and "mine.json" in run.err
    assert (tmp_path / "mine.json").read_text() == '{"precious": true}'


def test_it_runs_without_the_libraries_that_read_files_and_draw():
    script = (
        f"import sys; sys.path[:] = {sys.path!r}; sys.modules.update(duckdb=None, polars=None, matplotlib=None);"
        "from fastrec.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "bench", "aggregate-1024", *map(str, QUICK)]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "DuckDB did not run: ModuleNotFoundError" in run.stdout and "Baselines that ran: none." in run.stdout
