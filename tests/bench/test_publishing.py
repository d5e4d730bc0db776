import json
import re

import pytest

from bench import publishing, tabulating
from fastrec.benchmarks.results import Measurement, Target
from tests.support.processes import ROOT
from tests.support.results import measured, report, result

RESULTS = ROOT / "bench" / "results"
CARD = {"device": "cuda", "hardware": "Some card", "dtype": "bfloat16"}


def against(name, ours, theirs, *more, **others):
    forms = measured("fastrec", ours), measured("standard", theirs), *more
    return result(*forms, name=name, compared_with="standard", **others)


def block(name, folder):
    return publishing.filled(f"<!-- {name} -->\n<!-- end -->\n", folder)


def plotted_texts(path):
    return sorted(re.findall(r"<!-- (.*?) -->", path.read_text(encoding="utf-8")))


@pytest.fixture
def results(tmp_path):
    tie = against("cnn-train-full", 0.1, 0.104, measured("standard compiled", 0.102), targets=[Target("speed", 3)])
    step = against("naml-step", 1.0, 12.0, measured("standard compiled", 10.0))
    report(tie, step, against("accelerate-some-train", 1.0, 0.5)).write(tmp_path / "cpu.json")
    uncompiled = measured("standard compiled", None, error="out of | time <!-- end -->")
    on_card = [
        against("naml-step", 1.0, 6.0, uncompiled, targets=[Target("speed", 5)]),
        against("naml-per-position", 1.0, 3.0, measured("standard compiled", None)),
        against("dinmp-step", 1.0, 9.0, measured("standard compiled", 8.0)),
        against("pooling-train-real", 1.0, 50.0, Measurement("reference", "reference", mismatch="output differs")),
    ]
    report(*on_card, **CARD, checks={"tests": "out of time"}).write(tmp_path / "gpu.json")
    return tmp_path


def test_a_block_replaces_only_itself(results):
    text = publishing.filled("Before\n<!-- gpu -->\nstale\n<!-- end -->\nAfter\n", results)
    assert text.startswith("Before\n") and text.endswith("\nAfter\n") and "stale" not in text
    assert publishing.filled(text, results) == text
    assert "No run is recorded." in block("avx2", results)


@pytest.mark.parametrize("page", ["<!-- cup -->\n<!-- end -->", "<!-- cpu -->\nProse\n<!-- gpu -->\n<!-- end -->"])
def test_a_wrong_marker_is_refused_and_swallows_no_prose(results, page):
    with pytest.raises(ValueError, match="must name one of"):
        publishing.filled(page, results)


def test_a_row_has_the_fastest_form_and_its_misses(results):
    text = block("cpu", results)
    assert "| `cnn-train-full` | 4 | 100 ms ± 10% | 1.02× (c) | – | – | **missed**: 3× standard |" in text
    assert "accelerate" not in text


def test_what_did_not_run_or_failed_is_shown(results):
    text = block("gpu", results)
    assert "| 6.00×† | – | – | **met in part**: 5× standard |" in text
    assert "- `naml-step`: Standard compiled did not run: `out of | time" in text
    assert "- `naml-per-position`: Standard compiled was not timed." in text
    assert "| `pooling-train-real` | 4 | **failed** |" in text and "50.0×" not in text
    assert "Its tests stage: out of time." in text


def test_the_headline_has_a_column_for_each_machine(results):
    text = block("headline", results)
    assert "| NAML training step | 10.0× | 6.00×† |" in text and "| DINMP training step | – | 8.00× |" in text
    assert "| 1.02× (`cnn-train-full`) | failed (`pooling-train-real`) |" in text
    assert "† Against eager PyTorch alone." in text


def test_a_gain_in_a_page_is_the_recorded_one_or_none(results):
    page = "| <!--some-train-->9.99×, at 50 | <!--other-train-->9.99× |"
    assert publishing.filled(page, results) == "| <!--some-train-->0.50×, at 50 | <!--other-train-->– |"


def test_the_plot_shows_both_machines_with_ties_gaps_and_failures(results):
    publishing.draw(results, results / "ratios.svg")
    texts = plotted_texts(results / "ratios.svg")
    assert {"Some card, bfloat16", "Some processor, AVX2, 2 threads, float32", "1.02× (tie)", "6.00×†"} <= set(texts)
    assert (texts.count("not measured"), texts.count("failed")) == (4, 1) and "50.0×" not in texts


def test_the_share_kept_under_avx2_compares_like_with_like(results):
    cases = against("naml-step", 2.0, 18.0), against("cnn-train-full", 0.4, 0.208), against("dinmp-step", 1.0, 2.0)
    report(*cases).write(results / "avx2.json")
    text = block("avx2", results)
    assert "| 9.00× | 12.0× | 75% |" in text  # not the 10× over the compiled form, which only one run timed
    assert "| 0.52× | 1.04× | 50% (**missed**) |" in text and "| 2.00× | – | – |" in text


def test_the_sweep_names_its_slow_cases(results):
    cases = against("cnn-0", 1.0, 8.0), against("cnn-1", 1.0, 0.5, note="its command")
    report(*cases, seed=3).write(results / "sweep.json")
    text = block("sweep", results)
    assert "| all | 2 | 2.00× | 0.50× | 1 | 0 |" in text and "- 0.50×: `its command`" in text


def test_commands_keep_their_units_and_verdicts(results):
    rows = [
        {"what": "a", "input": "x", "value": 0.31, "unit": "s", "peak_gigabytes": 3.1, "target": None, "met": None},
        {"what": "b", "input": "y", "value": 71.4, "unit": "%", "peak_gigabytes": None, "target": "80%", "met": False},
    ]
    (results / "commands.json").write_text(json.dumps({"machine": "Somewhere.", "rows": rows}))
    assert "| a | x | 310 ms | 3.10 GB |  |\n| b | y | 71.4% | – | **missed**: 80% |" in block("commands", results)


def test_a_cell_cannot_break_its_table():
    assert tabulating.table(["h"], [["a|b"]]) == "| h |\n| --- |\n| a\\|b |"


@pytest.mark.parametrize("page", publishing.pages(ROOT), ids=lambda page: page.name)
def test_the_pages_show_what_was_recorded(page):
    text = page.read_text(encoding="utf-8")
    assert text == publishing.filled(text, RESULTS), "run python bench/tables.py"


def test_the_plot_shows_what_was_recorded(tmp_path):
    publishing.draw(RESULTS, tmp_path / "ratios.svg")
    fresh = plotted_texts(tmp_path / "ratios.svg")
    assert fresh and fresh == plotted_texts(ROOT / "docs" / "ratios.svg"), "run python bench/tables.py"
